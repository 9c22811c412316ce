// The changes that can be made to a name, and the dialogs that ask for them.

import { call, send, values } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { ago, link, percent, size } from "../lib/format.js";
import { check, confirm, dialog, field, form, input, numeric, offer } from "../lib/forms.js";
import { changed, find } from "../lib/server.js";
import { button, chip, progress, toast } from "../lib/widgets.js";

async function change(action, body, done) {
  const answer = call("POST", `/admin/${action}`, body);
  changed();
  await answer.finally(changed);
  toast(done);
}

const complain = (error) => toast(error.message, "bad");
export const load = ({ name }) => change("load", { name }, `Loaded ${name}.`).catch(complain);
export const unload = ({ name }) => change("unload", { name }, `Unloaded ${name}.`).catch(complain);

export function rollBack({ name, split, version, history: [earlier] }) {
  const text = split
    ? ["The version on trial is dropped, and ", chip(version), " gets every request again."]
    : [chip(earlier.version), ` from ${ago(earlier.created)} serves again, and `, chip(version), " is kept."];
  confirm(`Roll back ${name}?`, text, "Roll back", () => change("rollback", { name }, `Rolled back ${name}.`));
}

export function restore({ name }, { version }) {
  const act = () => change("rollback", { name, to: version }, `Restored a version of ${name}.`);
  confirm(`Restore this version of ${name}?`, [chip(version), " gets every request again."], "Restore", act);
}

export function remove({ name }) {
  const text = "The name and its history go, with the stored files that nothing else uses. Your own folders stay.";
  const act = async () => {
    const { freed } = await call("DELETE", `/admin/models/${name}`).finally(changed);
    toast(`Removed ${name}, which freed ${size(freed)}.`);
  };
  confirm(`Remove ${name}?`, text, "Remove", act, "danger");
}

/** For a name that has a version on trial. */
export function splitControls({ name, version, split }) {
  const move = (weight, done) => change("split", { name, weight }, done).catch(complain);
  const shares = [...new Set([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, split.weight])].sort((a, b) => a - b);
  const choose = ({ target }) => move(Number(target.value), `The trial gets ${percent(Number(target.value))}.`);
  const label = (share) => (share || split.shadow === null ? percent(share) : `copies of ${percent(split.shadow)}`);
  const option = (share) => h("option", { key: share, value: share, selected: share === split.weight }, label(share));
  const automate = ({ target: { checked } }) =>
    change("split", { name, auto: checked }, `The trial ends ${checked ? "by itself" : "when you say"}.`)
      .catch(complain);
  const auto = input("auto", { type: "checkbox", key: split.auto, checked: split.auto, onchange: automate });
  const both = link("playground", { model: `${name}@${version}`, beside: `${name}@${split.version}` });
  return h(".split",
    h(".row", chip(split.version), "is on trial with",
      h("select", { "aria-label": "Share of the requests", onchange: choose }, shares.map(option)), "of the requests"),
    h(".row",
      split.weight > 0 && check("End by itself", auto),
      h("a.button", { href: both }, "Compare"),
      button("", () => move(0, `Dropped the trial of ${name}.`), "Drop"),
      button("primary", () => move(1, `The new version of ${name} gets every request.`), "Promote")));
}

/** What a name adds to its requests. Changing that makes a version. */
export function openBehaviour(model) {
  const { name, settings } = model;
  const text = (key, rows, value, placeholder) => h("textarea", { name: key, rows, placeholder }, value ?? "");
  const count = (key, placeholder) => numeric(key, { min: 1, step: 1, placeholder, value: settings[key] });
  const choices = [["", "As the model does"], ["true", "On"], ["false", "Off"], ["low"], ["medium"], ["high"]];
  const thinking = String(settings.thinking ?? "");
  if (!choices.some(([value]) => value === thinking)) choices.push([thinking]);
  const stops = (settings.stop ?? []).map((stop) => stop.replaceAll("\n", "\\n")).join("\n");
  const content = [
    field("System prompt", text("system", 4, settings.system, "None"), "For a conversation that has none."),
    h(".fields",
      field("Most tokens", count("max_tokens", "No limit")),
      field("Context", count("context", "The model's")),
      field("Thinking", offer(h("select", { name: "thinking" }), choices, thinking))),
    field("Stops", text("stop", 2, stops, "None"), "One on each line. \\n is a line break."),
    h("details", h("summary", "More"), h(".stack",
      field("Chat template", text("template", 4, settings.template, "The model's own"), "In Jinja."),
      field("Percent of the requests", numeric("split", { min: 0, max: 100, placeholder: "100" }),
        "Less than 100 puts it on trial beside the present version."))),
  ];

  async function submit({ stop = "", thinking, split, ...given }) {
    const body = { system: null, max_tokens: null, context: null, template: null, ...given };
    if (stop !== stops) body.stop = stop.split("\n").filter(Boolean).map((each) => each.replaceAll("\\n", "\n"));
    body.thinking = { true: true, false: false }[thinking] ?? thinking ?? null;
    await call("PATCH", `/admin/models/${name}`, { ...body, split: split && split / 100 }).finally(changed);
    element.close();
    toast(`Changed ${name}.`);
  }

  const buttons = h(".row.end", button("", () => element.close(), "Cancel"), h("button.primary", "Save"));
  const element = dialog(`Behaviour of ${name}`, () => form(submit, content, buttons));
}

/** What `roundhouse serve` would call it, within the grammar of names. */
function nameFor(source) {
  const stem = source.replace(/@.*/, "").split(/[/\\]/).findLast(Boolean) ?? "";
  return stem.replace(/\.(py|gguf|onnx|pth|safetensors)$/, "").replace(/[^\w.-]+/g, "-").replace(/^[\W_]+/, "");
}

/** Swaps `model`, or without one adds a name. */
export function openSource(model, suggested = {}) {
  const status = h("div");
  const source = input("source", { required: true, value: suggested.source, placeholder: "org/name" });
  const name = input("name", { value: suggested.name, maxlength: 200 });
  source.oninput = () => (name.placeholder = nameFor(source.value));
  const split = numeric("split", { min: 0, max: 100, placeholder: "100" });
  const content = [
    field("Source", source, "A Hugging Face id, a folder or file on the server, or the URL of another server."),
    model
      ? field("Percent of the requests", split, "Less than 100 puts it on trial beside the present version.")
      : field("Name", name, "What requests will ask for."),
    h("details", h("summary", "More"), h(".stack",
      h(".fields",
        field("Adapter", input("adapter", { placeholder: "None" })),
        field("Strategy", input("strategy", { placeholder: model?.settings.strategy ?? "Such as cpu fp32i8" }))),
      check("Fetch the latest revision", input("refresh", { type: "checkbox" })))),
    status,
  ];

  async function submit({ name = model?.name ?? nameFor(source.value), split, ...body }) {
    if (!model && find(name)?.version) {
      throw Object.assign(new Error(`There is already a model ${name}. Swap it, or pick another name.`), {
        param: "name",
      });
    }
    const path = `/admin/models/${name.split("/").map(encodeURIComponent).join("/")}`;
    const options = { headers: { Accept: "application/x-ndjson" } };
    patch(status, progress({ task: "Starting" }));
    patch(leave, "Go on in the background");
    try {
      const answer = await send("PUT", path, { ...body, split: split && split / 100 }, options);
      changed();
      for await (const line of values(answer)) if (!line.name) patch(status, progress(line.progress));
      element.close();
      toast(model ? `Swapped ${name}.` : `${name} is ready.`);
    } catch (error) {
      if (element.open) throw error;
      toast(`${name}: ${error.message}`, "bad");
    } finally {
      patch(status);
      patch(leave, "Cancel");
      changed();
    }
  }

  const leave = button("", () => element.close(), "Cancel");
  const buttons = h(".row.end", leave, h("button.primary", model ? "Swap" : "Add"));
  const element = dialog(model ? `Swap ${model.name}` : "Add a model", () => form(submit, content, buttons));
}
