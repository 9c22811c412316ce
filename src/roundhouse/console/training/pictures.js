// The form for a new job on pictures. Its fields have the names of kohya's keys.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/format.js";
import { field, form, input, numeric, parseObject, suggest, whole } from "../lib/forms.js";
import { modelsFor } from "../lib/server.js";

const STARTER = "stable-diffusion-v1-5/stable-diffusion-v1-5";
// As `roundhouse train BASE FOLDER` has them, since kohya's own defaults are not meant for a LoRA.
const USUAL = { max_train_epochs: 10, learning_rate: 0.0001, network_dim: 16, train_batch_size: 1 };
const SAMPLINGS = 5;

export function picturesPanel() {
  const bases = h("datalist", { id: "picture-bases" });
  const base = input("pretrained_model_name_or_path", { list: bases.id });

  async function submit({ more, ...given }) {
    const config = { [base.name]: base.placeholder, ...USUAL, ...given };
    Object.assign(config, { output_name: given.name.replace(/[/:]/g, "-"), network_alpha: config.network_dim / 2 });
    Object.assign(config, { enable_bucket: true, cache_latents: true });
    if (given.sample_prompts) {
      config.sample_at_first = true;
      config.sample_every_n_epochs = Math.ceil(config.max_train_epochs / SAMPLINGS);
    }
    Object.assign(config, more && parseObject("Other keys", more));
    const { id } = await call("POST", "/admin/jobs", { config });
    location.hash = link("training", { job: id });
  }

  const usual = (label, name) => field(label, whole(name, USUAL[name]));
  const prompts = h("textarea", { name: "sample_prompts", rows: 2, placeholder: "None" });
  const settings = form(submit, [
    field("Folder of pictures", input("train_data_dir", { required: true }),
      "On the server. A picture's caption is the .txt file of the same name."),
    h(".fields.wide",
      field("Base", base, "A served name, a Hugging Face id, or a folder or file on the server."),
      field("Name", input("name", { required: true, maxlength: 150 }), "The result is served under it.")),
    field("Sample prompts", prompts, "One on each line. They are drawn at the start, and as it learns."),
    h("details", h("summary", "More"), h(".stack",
      h(".fields",
        usual("Epochs", "max_train_epochs"),
        field("Learning rate", numeric("learning_rate", { min: 0, placeholder: USUAL.learning_rate })),
        usual("Rank", "network_dim"),
        usual("Batch size", "train_batch_size"),
        field("Resolution", whole("resolution", "The base's"))),
      field("Other keys, as JSON", input("more", { placeholder: 'Such as {"gradient_checkpointing": true}' })))),
    bases,
  ], h(".row.end", h("button.primary", "Start training")));

  function refresh() {
    const served = modelsFor("draw").filter((model) => !model.adapter).map((model) => model.name);
    base.placeholder = served[0] ?? STARTER;
    suggest(bases, [...served, STARTER]);
  }

  const intro = h("p.muted", "Teach Stable Diffusion a subject or a style. At full size, this needs a GPU.");
  return { element: h(".stack", intro, h("section.card", { "aria-label": "Settings" }, settings)), refresh };
}
