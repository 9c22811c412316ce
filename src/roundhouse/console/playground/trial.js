// The frame of every task but chat: a form beside its result.

import { formOf, send } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { field, form, read } from "../lib/forms.js";
import { gist, resultCard } from "../lib/result.js";
import { codeButton } from "../lib/snippets.js";
import { picker } from "./picker.js";

/**
 * `request(values)` gives a request as `snippets.js` has it, perhaps with what it is `about`. `show(response, body,
 * file)` gives its result, and `choose(model)` is told which model is chosen.
 */
export function trialPanel(task, { verb, hint, fields, request, show, choose }) {
  const [model, trouble, result] = [picker(task), h("div"), resultCard("Result", hint)];
  const asked = () => request({ ...read(element), model: model.value });

  async function submit() {
    const { path, body, file, about = gist({ body, file }) } = await asked();
    await result.run(element, about, async (signal) => {
      const response = await send("POST", path, file ? formOf({ ...body, file }) : body, { signal });
      return { response, shown: await show(response, body, file) };
    });
  }

  function refresh(chosen) {
    model.refresh(chosen);
    patch(trouble, model.trouble());
    choose?.(model.model());
  }

  const buttons = h(".row.apart", h(".row", h("button.primary", verb), result.stop), codeButton(asked));
  const element = form(submit, [field("Model", model), trouble, fields], buttons);
  return {
    element: h(".halves", h(".card", element), result.element),
    picker: model,
    refresh: () => refresh(),
    open: (query) => refresh(query.get("model")),
  };
}
