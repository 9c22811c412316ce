// Fields, forms and dialogs.

import { parse, wasStopped } from "./api.js";
import { h, patch } from "./dom.js";
import { size } from "./format.js";
import { icon } from "./icons.js";
import { button, failure } from "./widgets.js";

let fields = 0;

export function field(label, control, hint) {
  control.id ||= `field-${++fields}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const help = hint && h("small", { id: `${control.id}-hint` }, hint);
  return h(".field", h("label", { for: control.id }, label), control, help);
}

export const input = (name, more) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...more });
export const numeric = (name, more) => input(name, { type: "number", step: "any", ...more });
export const seed = () => numeric("seed", { step: 1, max: Number.MAX_SAFE_INTEGER, placeholder: "Random" });
export const whole = (name, placeholder) => numeric(name, { min: 1, step: 1, placeholder });
export const area = (name, rows, text) => h("textarea", { name, rows, required: true }, text);
export const suggest = (list, names) => patch(list, names.map((value) => h("option", { value })));
export const check = (label, control) => h("label.check", control, label);

/** Gives a `select` these `[value, text]` pairs, and keeps its choice if that is among them. */
export function offer(select, choices, chosen = select.value) {
  if (!choices.some(([value]) => value === chosen)) chosen = choices[0]?.[0];
  patch(select, choices.map(([value, text = value]) => h("option", { value, selected: value === chosen }, text)));
  return select;
}

/** A form's filled fields by name, with numbers as numbers. */
export function read(form) {
  const values = {};
  for (const { name, type, value, valueAsNumber, checked, disabled } of form.elements) {
    if (!name || disabled || !(type === "checkbox" ? checked : value.trim())) continue;
    values[name] = { number: valueAsNumber, checkbox: true, textarea: value }[type] ?? value.trim();
  }
  return values;
}

export function parseJson(label, text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${label} is not valid JSON: ${error.message}.`);
  }
}

export function parseObject(label, text) {
  const value = parseJson(label, text);
  if (value?.constructor !== Object) throw new Error(`${label} must be a JSON object, in braces.`);
  return value;
}

/** Submits once at a time, also on Ctrl+Enter. A failure shows above the `buttons`, and what was typed stays. */
export function form(submit, content, buttons) {
  const problem = h("div");
  const element = h("form.stack", content, problem, buttons);
  element.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element.requestSubmit();
  };
  element.onsubmit = async (event) => {
    event.preventDefault();
    const sender = element.querySelector("button:not([type])");
    if (sender.ariaDisabled) return;
    sender.ariaDisabled = "true"; // a disabled button would lose the focus
    patch(problem);
    try {
      await submit(read(element));
    } catch (error) {
      if (wasStopped(error)) return;
      patch(problem, failure(error, element));
      if (error.param) element.elements.namedItem(error.param)?.focus();
    } finally {
      sender.ariaDisabled = null;
    }
  };
  return element;
}

/** `content` is given the function that closes it. */
export function dialog(title, content, look) {
  const element = h("dialog", { class: look, "aria-label": title, onclose: () => element.remove() });
  element.append(h(".stack", h("h2", title), content(() => element.close())));
  document.body.append(element);
  element.showModal();
  return element;
}

export function confirm(title, text, verb, act, look = "primary") {
  return ask(title, h("p", text), verb, act, look);
}

/** A form in a dialog, which closes once `submit` has succeeded. */
export function ask(title, content, verb, submit, look = "primary") {
  return dialog(title, (close) => {
    const buttons = h(".row.end", button("", close, "Cancel"), h("button", { class: look }, verb));
    return form((values) => Promise.resolve(submit(values)).then(close), content, buttons);
  });
}

/** Takes one file, dropped or chosen. */
export function dropZone(label, hint, onFile, accept) {
  const [title, detail] = [h("b", label), h("small", hint)];
  const picker = h("input.unseen", { type: "file", accept, "aria-label": label });
  const zone = h("label.drop", icon("upload"), title, detail, picker);
  zone.show = (name, bytes) => {
    zone.classList.toggle("filled", Boolean(name));
    patch(title, name ?? label);
    patch(detail, name ? `${size(bytes)} · drop or choose another` : hint);
  };
  const take = (file) => {
    if (!file) return;
    zone.show((zone.file = file).name, file.size);
    onFile?.(file);
    zone.dispatchEvent(new Event("change", { bubbles: true })); // also for a file that was dropped
    picker.value = ""; // so that the same file can be chosen again once it is mended
  };
  picker.onchange = () => take(picker.files[0]);
  zone.ondragover = zone.ondragleave = zone.ondrop = (event) => {
    event.preventDefault();
    zone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer.files[0]);
  };
  return zone;
}
