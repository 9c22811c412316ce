// Trials of transcribing, speaking and drawing.

import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { area, dropZone, field, input, numeric, seed, whole } from "../lib/forms.js";
import { copyButton, notice, table } from "../lib/widgets.js";

const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
const player = (blob, more) => h("audio", { controls: true, src: URL.createObjectURL(blob), ...more });

export function transcribe() {
  const zone = dropZone("Drop or choose a recording", "Audio or video, up to 200 MiB");
  return {
    verb: "Transcribe",
    hint: "The words will appear here, with their times.",
    fields: [zone, field("Language", input("language", { placeholder: "Detected" }), "A code such as en or de.")],
    request(values) {
      if (!zone.file) throw new Error("Choose a recording first.");
      const body = { ...values, response_format: "verbose_json" };
      return { path: "/v1/audio/transcriptions", body, file: zone.file };
    },
    async show(response, _, file) {
      const { text, language, duration: seconds, segments, warning } = await response.json();
      const audio = player(file);
      const seek = (start) => h("button.quiet.number", { onclick: () => (audio.currentTime = start) }, clock(start));
      const rows = segments.map((each) => [h("td.number", seek(each.start)), h("td.spoken", each.text.trim())]);
      return [
        h(".row.apart", h("h2", `${duration(seconds)}, in ${language}`), copyButton("quiet", () => text)),
        audio,
        warning && notice("warn", warning),
        rows.length ? table("Transcript", ["From", "Words"], rows) : h("p.hint", "No speech was heard."),
      ];
    },
  };
}

export const speak = () => ({
  verb: "Speak",
  hint: "The speech will play here.",
  fields: [
    field("Text", area("input", 5, "The next train leaves from platform two.")),
    h(".fields",
      field("Voice", input("voice", { placeholder: "The model's own" })),
      field("Speed", numeric("speed", { min: 0.25, max: 4, placeholder: "1" }))),
  ],
  request: (body) => ({ path: "/v1/audio/speech", body, saveAs: "speech.mp3" }),
  async show(response) {
    const audio = player(await response.blob(), { autoplay: true });
    return [audio, h(".row", h("a", { href: audio.src, download: "speech.mp3" }, "Download"))];
  },
});

export const draw = () => ({
  verb: "Draw",
  hint: "The pictures will appear here.",
  fields: [
    field("Prompt", area("prompt", 3, "A steam engine at dawn, in watercolour")),
    field("Negative prompt", input("negative_prompt", { placeholder: "What to keep out" })),
    h(".fields",
      field("Size", input("size", { placeholder: "Such as 512x512" })),
      field("Pictures", whole("n", "1")),
      field("Steps", whole("steps", "Default")),
      field("Guidance", numeric("guidance_scale", { min: 0, placeholder: "Default" })),
      field("Seed", seed()),
      field("Adapter strength", numeric("lora_strength", { placeholder: "1" }))),
  ],
  request: (body) => ({ path: "/v1/images/generations", body }),
  async show(response, { prompt }) {
    const picture = ({ b64_json: data, seed }, index) => {
      const src = `data:image/png;base64,${data}`;
      const saving = h("a", { href: src, download: `picture-${seed ?? index + 1}.png` }, "Download");
      return h("figure", h("img", { src, alt: prompt }), h("small", seed !== undefined && `Seed ${seed} · `, saving));
    };
    const { data } = await response.json();
    return h(".pictures", { style: { "--least": data.length > 1 ? "200px" : "100%" } }, data.map(picture));
  },
});
