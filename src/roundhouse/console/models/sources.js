// The dialogs that bring models: adding or swapping one, and importing those of Ollama.

import { follow } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { check, dialog, field, form, input } from "../lib/forms.js";
import { changed, tasksOf } from "../lib/server.js";
import { button, complain, progress, table, toast } from "../lib/widgets.js";
import { onScreen } from "../lib/wording.js";
import { asSeen, cancel, dropsTrial, outcome, pathOf, shareField, shareOf } from "./changes.js";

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
  const anyway = check("Swap anyway", input("anyway", { type: "checkbox" }));
  const content = [
    field("Source", source, "A Hugging Face id, a folder or file on the server, or the URL of another server."),
    model ? shareField() : field("Name", name, "What requests will ask for."),
    h("details", h("summary", "More"), h(".stack",
      h(".fields",
        field("Adapter", input("adapter", { placeholder: "None" })),
        field("Strategy", input("strategy", { placeholder: model?.settings.strategy ?? "Such as cpu fp32i8" }))),
      check("Fetch the latest revision", input("refresh", { type: "checkbox" })))),
    dropsTrial(model),
    anyway,
    status,
  ];
  let running; // `{name}`, once the server has taken the change on

  async function submit({ name = model?.name ?? nameFor(source.value), split, anyway: isAnyKind, ...body }) {
    const tasks = model?.version && !isAnyKind ? (model.tasks?.slice(0, 1) ?? tasksOf(model)) : undefined;
    const show = (how) => patch(status, progress(how));
    const put = (expect) => follow("PUT", pathOf(name), { ...body, split: shareOf(split), tasks, expect }, show);
    [running, background.hidden] = [{ name }, false];
    show({ task: "Starting" });
    setTimeout(changed, 200);
    try {
      toast(outcome(model, await asSeen(name, model, put)));
      element.close();
    } catch (error) {
      if (error.code === "other_kind") {
        anyway.hidden = false;
        error.message += ` The clients of ${name} would fail. If that is meant, tick “Swap anyway”.`;
      }
      if (error.code === "cancelled") toast(`Cancelled. ${name} ${model ? "is as it was" : "was not added"}.`);
      else if (element.open) throw error;
      else complain(`${name}: ${onScreen(error)}`);
    } finally {
      [running, background.hidden] = [null, true];
      patch(status);
    }
  }

  function leave() {
    if (running) cancel(running);
    element.close();
  }

  const background = button("", () => element.close(), "Go on in the background");
  anyway.hidden = background.hidden = true;
  const buttons = h(".row.end", background, button("", leave, "Cancel"), h("button.primary", model ? "Swap" : "Add"));
  const element = dialog(model ? `Swap ${model.name}` : "Add a model", () => form(submit, content, buttons));
}

function importedTable({ imported, unchanged, left_out: leftOut }) {
  return table("Imported", ["Model", "Result"], [
    ...Object.entries(imported).map(([name, notes]) => [name, ["Imported.", ...notes].join(" ")]),
    ...Object.keys(unchanged).map((name) => [name, "It is here already."]),
    ...Object.entries(leftOut).map(([name, why]) => [name, h("td.worse", `Left out. ${onScreen(why)}`)]),
  ]);
}

export function openImport() {
  const result = h("div");

  async function submit(body) {
    const show = (how) => patch(result, progress(how));
    show({ task: "Looking for models" });
    try {
      patch(result, importedTable(await follow("POST", "/admin/import", body, show).finally(changed)));
    } catch (error) {
      patch(result);
      throw error;
    }
  }

  const content = [
    h("p", "Each model gets its Ollama name, system prompt and parameters. Nothing is downloaded, copied or changed."),
    field("Folder", input("folder", { placeholder: "Where Ollama keeps its models" }),
      "On the server: Ollama's models, or GGUF files such as LM Studio's."),
    result,
  ];
  dialog("Import from Ollama", (close) =>
    form(submit, content, h(".row.end", button("", close, "Close"), h("button.primary", "Import"))));
}
