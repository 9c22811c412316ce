// The form that puts one request to a pipeline, beside its answer.

import { pretty, send, wasStopped } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { dropZone, form } from "../lib/forms.js";
import { gist, resultCard } from "../lib/result.js";
import { inputFields } from "../lib/schema_form.js";
import { codeButton } from "../lib/snippets.js";
import { excerpt, failure } from "../lib/widgets.js";

const FILE_BYTES = 200 * 2 ** 20;

/** `onRun` is given the id of each request, once it has ended. The result's `show` takes the input's schema. */
export function trialPanel(name, onRun) {
  const fields = inputFields('{"input": "Hello"}');
  const zone = dropZone("Or send a file", "It is sent in place of the input, as data and name");
  const result = resultCard("Answer", "The last op's values will appear here.");

  function request() {
    const [path, { file }] = [`/pipelines/${name}`, zone];
    if (file?.size > FILE_BYTES) throw new Error(`${file.name} is over the limit of 200 MiB.`);
    if (file) return { path: `${path}?${new URLSearchParams({ name: file.name })}`, file };
    return { path, body: fields.read() };
  }

  async function submit() {
    const { path, body, file } = request();
    const id = `console-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
    const headers = { "X-Request-Id": id, ...(file && { "Content-Type": "application/octet-stream" }) };
    await result.run(asking, gist({ body, file }), async (signal) => {
      try {
        const response = await send("POST", path, file ?? body, { headers, signal });
        return { response, shown: excerpt(pretty(await response.text())) };
      } catch (error) {
        if (wasStopped(error)) throw error;
        return { shown: [error.op && h("h2", `It failed at ${error.op}`), failure(error)] };
      }
    });
    onRun(id);
  }

  fields.oninput = () => zone.show((zone.file = null));
  zone.classList.add("slim");
  const buttons = h(".row.apart", h(".row", h("button.primary", "Run"), result.stop), codeButton(request));
  const asking = form(submit, [fields, zone], buttons);
  return Object.assign(h(".halves", h(".card", asking), result.element), { show: fields.show });
}
