// The frame of every task but chat: a form beside its result.

import { formOf, send } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { field, form, read } from "../lib/forms.js";
import { codeButton } from "../lib/snippets.js";
import { button, chip, progress } from "../lib/widgets.js";
import { picker } from "./picker.js";

/** `request(values)` gives a request as `snippets.js` has it, and `show(response, request)` its result.
 * `choose(model)` is told which model is chosen. */
export function trialPanel(task, { verb, hint, fields, request, show, choose }) {
  const model = picker(task);
  const result = h("section.card.stack", { "aria-label": "Result", "aria-live": "polite" });
  const rest = () => result.replaceChildren(h("p.hint", hint));
  const stop = button("", () => stopper.abort(), "Stop");
  const asked = () => request({ ...read(element), model: model.value });
  let stopper;

  async function submit() {
    const { path, body, file } = await asked();
    const began = performance.now();
    [stopper, stop.hidden] = [new AbortController(), false];
    for (const { src } of result.querySelectorAll("[src^='blob:']")) URL.revokeObjectURL(src);
    patch(result, progress({ task: `Waiting for ${model.value}` }));
    try {
      const response = await send("POST", path, file ? formOf({ ...body, file }) : body, { signal: stopper.signal });
      const shown = await show(response, body);
      const took = h("small", `Answered in ${duration((performance.now() - began) / 1000)} by`);
      result.replaceChildren(h(".stack", shown), h(".row", took, chip(response.headers.get("X-Roundhouse-Version"))));
    } catch (error) {
      rest();
      throw error;
    } finally {
      stop.hidden = true;
    }
  }

  const buttons = h(".row.apart", h(".row", h("button.primary", verb), stop), codeButton(asked));
  const element = form(submit, [field("Model", model), fields], buttons);
  const refresh = (chosen) => {
    model.refresh(chosen);
    choose?.(model.value);
  };
  model.onchange = () => refresh();
  stop.hidden = true;
  rest();
  return {
    element: h(".halves", h(".card", element), result),
    refresh: () => refresh(),
    open: (query) => refresh(query.get("model")),
  };
}
