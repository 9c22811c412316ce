// The form that puts one request to a pipeline, beside its answer.

import { send, wasStopped } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";
import { dropZone, form } from "../lib/forms.js";
import { inputFields } from "../lib/schema_form.js";
import { codeButton } from "../lib/snippets.js";
import { button, chip, copyButton, failure, progress } from "../lib/widgets.js";

const FILE_BYTES = 200 * 2 ** 20;
const SHOWN = 20_000; // characters of an answer, which may hold a whole recording

/** `onRun` is given the id of each request, once it has ended. The result's `show` takes the input's schema. */
export function trialPanel(name, onRun) {
  const fields = inputFields('{"input": "Hello"}');
  const zone = dropZone("Or send a file", "It arrives as data and name", fields.clear);
  const result = h("section.card.stack.tight", { "aria-label": "Answer", "aria-live": "polite" });
  const stop = button("", () => stopper.abort(), "Stop");
  const rest = () => patch(result, h("p.hint", "The last op's values will appear here."));
  let stopper;

  function request() {
    const [path, { file }] = [`/pipelines/${name}`, zone];
    if (file?.size > FILE_BYTES) throw new Error(`${file.name} is over the limit of 200 MiB.`);
    if (file) return { path: `${path}?${new URLSearchParams({ name: file.name })}`, file };
    return { path, body: fields.read() };
  }

  async function submit() {
    const [{ path, body, file }, began] = [request(), performance.now()];
    const id = `console-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16)}`;
    const headers = { "X-Request-Id": id, ...(file && { "Content-Type": "application/octet-stream" }) };
    [stopper, stop.hidden] = [new AbortController(), false];
    patch(result, progress({ task: `Waiting for ${name}` }));
    try {
      const response = await send("POST", path, file ?? body, { headers, signal: stopper.signal });
      const answer = JSON.stringify(await response.json(), null, 2);
      const took = h("small", `Answered in ${duration((performance.now() - began) / 1000)} by`);
      patch(result,
        h("pre.wraps", { tabindex: 0 }, answer.slice(0, SHOWN)),
        answer.length > SHOWN && h("small", `Copy has the other ${count(answer.length - SHOWN, "character")} too.`),
        h(".row.apart",
          h(".row", took, chip(response.headers.get("X-Roundhouse-Version"))), copyButton("quiet", () => answer)));
    } catch (error) {
      if (wasStopped(error)) rest();
      else patch(result, error.op && h("h2", `It failed at ${error.op}`), failure(error));
    }
    stop.hidden = true;
    onRun(id);
  }

  fields.oninput = () => zone.show((zone.file = null));
  zone.classList.add("slim");
  stop.hidden = true;
  rest();
  const buttons = h(".row.apart", h(".row", h("button.primary", "Run"), stop), codeButton(request));
  const element = h(".halves", h(".card", form(submit, [fields, zone], buttons)), result);
  return Object.assign(element, { show: fields.show });
}
