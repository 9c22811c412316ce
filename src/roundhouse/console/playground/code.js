// The trial of a module, or of anything else that takes named values.

import { pretty } from "../lib/api.js";
import { inputFields } from "../lib/schema_form.js";
import { excerpt } from "../lib/widgets.js";

export function callCode() {
  const fields = inputFields("{}");
  return {
    verb: "Call",
    hint: "Its result will appear here. Once a module has been loaded, its arguments get a field each.",
    fields,
    choose: (model) => model && fields.show(model.input),
    request: ({ model }) => ({ path: `/modules/${model}`, body: fields.read() }),
    show: async (response) => excerpt(pretty(await response.text())),
  };
}
