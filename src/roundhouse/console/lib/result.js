// The card beside a form that shows its request's result. It names the input, and says when the form has moved on.

import { wasStopped } from "./api.js";
import { h, patch } from "./dom.js";
import { duration } from "./format.js";
import { button, chip, notice, progress } from "./widgets.js";

/** All that is typed, chosen or dropped in it. */
const stateOf = (form) =>
  [...form.querySelectorAll("input:not([type=file]), select, textarea, .drop")].map((each) => each.file ?? each.value);

export function resultCard(label, hint) {
  const [head, body] = [h(".stack.tight"), h(".stack")];
  const element = h("section.card.stack", { "aria-label": label, "aria-live": "polite" }, head, body);
  const stop = button("", () => stopper.abort(), "Stop");
  let stopper, asked;

  function mark() {
    const now = asked && stateOf(asked.form);
    const isStale = asked && (now.length !== asked.state.length || now.some((each, at) => each !== asked.state[at]));
    body.classList.toggle("stale", Boolean(isStale));
    patch(head, asked && h("small.clip", `For ${asked.about}`),
      isStale && notice("warn", "The input has changed since."));
  }

  function rest() {
    [asked, stop.hidden] = [null, true];
    body.replaceChildren(h("p.hint", hint));
    mark();
  }

  /** `work(signal)` gives `{shown, response?}`. If it throws, the card is empty again. */
  async function run(form, about, work) {
    const began = performance.now();
    [asked, stopper, stop.hidden] = [{ form, about, state: stateOf(form) }, new AbortController(), false];
    for (const kind of ["input", "change"]) form.addEventListener(kind, mark);
    for (const { src } of body.querySelectorAll("[src^='blob:']")) URL.revokeObjectURL(src);
    body.replaceChildren(progress({ task: "Waiting for the answer" }));
    mark();
    try {
      const { shown, response } = await work(stopper.signal);
      const version = response?.headers.get("X-Roundhouse-Version");
      const took = `Answered in ${duration((performance.now() - began) / 1000)}${version ? " by" : ""}`;
      body.replaceChildren(h(".stack", shown, response && h(".row", h("small", took), chip(version))));
      stop.hidden = true;
    } catch (error) {
      rest();
      if (!wasStopped(error)) throw error;
    }
  }

  rest();
  return { element, stop, run };
}

/** A few words by which a request can be recognised. */
export function gist({ file, body = {} }) {
  const text = [body.query ?? body.prompt ?? body.input].flat()[0];
  return file?.name ?? (typeof text === "string" ? `“${text.slice(0, 200)}”` : JSON.stringify(body).slice(0, 200));
}
