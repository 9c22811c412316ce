// The form for a new job on text. It keeps its file, so that other settings can be tried on the same data.

import { call } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, link } from "../lib/format.js";
import { check, field, form, input, numeric, offer, parseObject, read, suggest, whole } from "../lib/forms.js";
import { find, server } from "../lib/server.js";
import { datasetPanel } from "./dataset.js";

const STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct";
const OUTCOMES = [["", "Serve it"], ["0.1", "Try it on 10% of the requests"], ["0.5", "Try it on 50% of the requests"]];
const isBase = (model) => model?.engine === "text";

export function textPanel() {
  const [bases, names] = [h("datalist", { id: "bases" }), h("datalist", { id: "names" })];
  const base = input("model", { list: bases.id });
  const name = input("name", { list: names.id, required: true, maxlength: 180, placeholder: "Such as support" });
  const outcome = offer(h("select", { name: "split" }), OUTCOMES);
  const [outcomeField, skipping] = [field("If it is better", outcome), h("span")];
  const skip = check(skipping, input("skip_invalid", { type: "checkbox" }));
  const verdict = h("small");
  const data = datasetPanel(context, refresh);

  const chosenBase = () => base.value.trim() || base.placeholder;

  /** Only a served base has a tokenizer at hand. For any other, the job finds the examples that are too long. */
  function context() {
    const { max_length, encoding } = read(settings);
    return { base: isBase(find(chosenBase())) ? chosenBase() : undefined, options: { max_length, encoding } };
  }

  async function submit({ model = chosenBase(), name, split, more, ...given }) {
    const [report, { file }] = [await data.ready(), data];
    if (!report?.usable) throw new Error(file ? "The file has not given any example yet." : "Choose a file first.");
    if (report.rejected && !given.skip_invalid) {
      const message = `Mend the file and drop it again, or leave out ${count(report.rejected, report.unit)}.`;
      throw Object.assign(new Error(message), { param: "skip_invalid" });
    }
    const options = { ...given, ...data.options(), split: split && Number(split) };
    Object.assign(options, more && parseObject("Other options", more));
    const { id } = await call("POST", "/v1/fine_tuning/jobs", { model, training_file: file.id, suffix: name, options });
    location.hash = link("training", { job: id });
  }

  const settings = form(submit, [
    h(".fields.wide",
      field("Base", base, "A served name, whose adapter is trained further; a Hugging Face id; or a folder."),
      h(".field", field("Name", name), verdict),
      outcomeField),
    h("details", h("summary", "More"), h(".stack",
      h(".fields",
        field("Epochs", whole("epochs", "Automatic")),
        field("Learning rate", numeric("learning_rate", { min: 0, placeholder: "Automatic" })),
        field("Rank", whole("rank", "16")),
        field("Batch size", whole("batch_size", "8")),
        field("Most tokens", whole("max_length", "4096")),
        field("General answers mixed in", numeric("mix", { min: 0, max: 10, placeholder: "Such as 0.25" })),
        field("Share held out", numeric("holdout", { min: 0, max: 0.5, placeholder: "0.1" }))),
      h(".fields.wide",
        field("The file's encoding", input("encoding", { placeholder: "Detected" })),
        field("Other options, as JSON", input("more", { placeholder: 'Such as {"load_in_4bit": true}' }))))),
    bases,
    names,
  ], h(".row.apart", h("div", skip), h("button.primary", "Start training")));
  settings.onchange = ({ target }) => void (["model", "max_length", "encoding"].includes(target.name) && data.review());
  name.oninput = refresh;

  function refresh() {
    const served = server.models.filter(isBase).map((model) => model.name);
    base.placeholder = served.find((each) => !find(each).adapter) ?? STARTER;
    suggest(bases, [...served, STARTER]);
    suggest(names, server.models.filter((model) => model.engine === "text").map((model) => model.name));
    const taken = find(name.value.trim())?.version;
    outcomeField.hidden = outcome.disabled = !taken;
    patch(verdict, taken ? "The result must beat this name's present version." : "The result is served under it.");
    const { usable, rejected, unit, tokens } = data.report ?? {};
    const unmeasured = usable > 0 && tokens === null;
    skip.hidden = skip.control.disabled = !(rejected || unmeasured);
    const which = rejected ? `the ${count(rejected, unit)} that cannot be used` : "any example that is too long";
    patch(skipping, `Leave out ${which}`);
  }

  const intro = h("p.muted",
    "Teach a model from a table of prompts and answers. The result is judged on rows that it has not seen, ",
    "and served only if it is better.");
  const element = h(".stack", intro, data.element, h("section.card", { "aria-label": "Settings" }, settings));
  return { element, refresh };
}
