// What a server with no models offers.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, count, number, size } from "../lib/format.js";
import { server } from "../lib/server.js";
import { button, notice, table } from "../lib/widgets.js";
import { openImport, openSource } from "./sources.js";

let found;

export async function loadSuggestions() {
  found = server.models.length ? null : (found ?? (await get("/admin/suggestions")));
}

const row = (model) => [
  h("td", h("b", model.purpose), h("div", h("small", model.source))),
  h("td.number", size(model.download)),
  h("td.number", size(model.memory)),
  h("td.number", model.tokens_per_second ? `about ${number(model.tokens_per_second)}` : NONE),
  h("td.number",
    h("button", { "aria-label": `Add ${model.name}`, onclick: () => openSource(null, model) }, "Add")),
];

export function welcome() {
  const { models = [], ollama } = found ?? {};
  const names = ollama?.models ?? [];
  return h("section.card.stack.welcome", { key: "welcome" },
    h("h2", "No models yet"),
    names.length > 0 && notice("good", h(".row.apart",
      `Ollama has ${count(names.length, "model")} here: ${names.slice(0, 5).join(", ")}${names[5] ? ", …" : "."}`,
      button("primary", openImport, "Import them"))),
    h("p.muted", "Add any model from Hugging Face or from a folder.", models.length > 0 && " These fit this machine:"),
    models.length > 0 && [
      table("Models that fit", ["Model", "Download", "Memory", "Tokens/s", ""], models.map(row)),
      h("small", "The speed is an estimate for one client on the processor, from how fast it reads memory."),
    ]);
}
