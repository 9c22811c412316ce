// What a name adds to its requests. Changing most of it makes a version.

import { h } from "../lib/dom.js";
import { ask, check, field, input, numeric, offer } from "../lib/forms.js";
import { serving } from "../lib/server.js";
import { toast } from "../lib/widgets.js";
import { configure, outcome, shareField, shareOf } from "./changes.js";

const THINKING = [["", "As the model does"], ["true", "On"], ["false", "Off"], ["low"], ["medium"], ["high"]];
const SAMPLING = {
  temperature: "Temperature", top_p: "Top p", top_k: "Top k", repetition_penalty: "Repetition penalty",
};

export function openBehaviour(model) {
  const { name, settings } = model;
  const text = (key, rows, value, placeholder) => h("textarea", { name: key, rows, placeholder }, value ?? "");
  const count = (key, placeholder) => numeric(key, { min: 1, step: 1, placeholder, value: settings[key] });
  const sampling = ([key, label]) =>
    field(label, numeric(key, { placeholder: "Default", value: settings.sampling[key] }));
  const thinking = String(settings.thinking ?? "");
  const choices = THINKING.some(([value]) => value === thinking) ? THINKING : [...THINKING, [thinking]];
  const stops = (settings.stop ?? []).map((stop) => stop.replaceAll("\n", "\\n")).join("\n");
  const content = [
    field("System prompt", text("system", 4, settings.system, "None"), "For a conversation that has none."),
    h(".fields",
      field("Most tokens", count("max_tokens", "No limit")),
      field("Context", count("context", "The model's")),
      field("Thinking", offer(h("select", { name: "thinking" }), choices, thinking)),
      Object.entries(SAMPLING).map(sampling)),
    field("Stops", text("stop", 2, stops, "None"), "One on each line. \\n is a line break."),
    check("Record its conversations", input("record", { type: "checkbox", checked: settings.record > 0 })),
    h("details", h("summary", "More"), h(".stack",
      field("Chat template", text("template", 4, settings.template, "The model's own"), "In Jinja."),
      shareField())),
  ];

  async function submit({ stop = "", thinking, split, record = false, ...given }) {
    const each = (keys) => Object.fromEntries(keys.map((key) => [key, given[key] ?? null]));
    const body = { ...each(["system", "max_tokens", "context", "template"]), sampling: each(Object.keys(SAMPLING)) };
    if (stop !== stops) body.stop = stop.split("\n").filter(Boolean).map((line) => line.replaceAll("\\n", "\n"));
    if (record !== settings.record > 0) body.record = record; // so that a share stays
    body.thinking = { true: true, false: false }[thinking] ?? thinking ?? null;
    const after = await configure(model, { ...body, split: shareOf(split) });
    toast(String(serving(after)) === String(serving(model)) ? `Changed ${name}.` : outcome(model, after));
  }

  ask(`Behaviour of ${name}`, content, "Save", submit);
}
