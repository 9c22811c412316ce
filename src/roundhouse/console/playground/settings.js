// What a chat's requests say beside their messages.

import { h } from "../lib/dom.js";
import { check, field, input, numeric, offer, parseJson, read, seed, whole } from "../lib/forms.js";

const THINKING = [["", "Default"], ["none", "Off"], ["low"], ["medium"], ["high"]];

export function settingsForm(saved = {}) {
  const text = (name, placeholder, look) => h("textarea", { name, rows: 1, placeholder, class: look });
  const element = h("form.settings", { hidden: true, onsubmit: () => false },
    field("System prompt", text("system", "The model's own")),
    field("Tools", text("tools", '[{"name": …, "parameters": …}]', "mono")),
    field("Temperature", numeric("temperature", { min: 0, max: 2, placeholder: "Default" })),
    field("Most tokens", whole("max_tokens", "Default")),
    field("Seed", seed()),
    field("Thinking", offer(h("select", { name: "reasoning_effort" }), THINKING)),
    check("Record this chat, so that its answers can be rated and learned from", input("store", { type: "checkbox" })));
  for (const [name, value] of Object.entries(saved)) {
    Object.assign(element.elements.namedItem(name) ?? {}, value === true ? { checked: true } : { value });
  }
  return element;
}

/** A tool may be written with or without OpenAI's wrapping. */
export function bodyOf(settings, model, messages) {
  const { system, tools, ...options } = read(settings);
  const wrapped = (tool) => (tool?.function ? tool : { type: "function", function: tool });
  if (tools) options.tools = [parseJson("Tools", tools)].flat().map(wrapped);
  if (system) messages = [{ role: "system", content: system }, ...messages];
  return { model, messages, ...options, stream: true };
}
