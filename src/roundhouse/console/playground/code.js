// The trial of a module, or of anything else that takes named values.

import { h } from "../lib/dom.js";
import { inputFields } from "../lib/schema_form.js";
import { find } from "../lib/server.js";
import { copyButton } from "../lib/widgets.js";

const SHOWN = 20_000; // characters

export function callCode() {
  const fields = inputFields("{}");
  return {
    verb: "Call",
    hint: "Its result will appear here. Once a module has been loaded, its arguments get a field each.",
    fields,
    choose: (model) => fields.show(find(model)?.input),
    request: ({ model }) => ({ path: `/modules/${model}`, body: fields.read() }),
    async show(response) {
      const answer = JSON.stringify(await response.json(), null, 2);
      return [
        h("pre.wraps", { tabindex: 0 }, answer.slice(0, SHOWN)),
        h(".row", copyButton("quiet", () => answer), answer.length > SHOWN && h("small", "Copy has all of it.")),
      ];
    },
  };
}
