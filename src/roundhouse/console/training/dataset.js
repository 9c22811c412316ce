// The file for a new job: its upload, the choice of its columns, and its preview.

import { call, send, upload, wasStopped } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { size } from "../lib/format.js";
import { dropZone, field, offer } from "../lib/forms.js";
import { failure, progress } from "../lib/widgets.js";
import { previewView } from "./preview.js";

const BYTES = 512 * 2 ** 20;
// A tab may end with no chance to delete its upload.
const EXPIRY = { "expires_after[anchor]": "created_at", "expires_after[seconds]": 7 * 86400 };
const CHOICES = {
  sheet: "Sheet",
  prompt_column: "Prompt column",
  answer_column: "Answer column",
  system_column: "System column",
  text_column: "Or plain text",
};

/** `context()` gives the `base` and `options` that bear on which examples fit. `onChange` follows each new report. */
export function datasetPanel(context, onChange) {
  const hint = "CSV, a spreadsheet, JSON, JSON lines, Parquet or text, up to 512 MiB";
  const zone = dropZone("Drop or choose a file of examples", hint, (file) => attempt((signal) => take(file, signal)));
  const chooser = ([name, label]) => field(label, h("select", { name, onchange: () => choose(name) }));
  const choosers = Object.entries(CHOICES).map(chooser);
  const selects = choosers.map((each) => each.querySelector("select"));
  const [choices, view] = [h(".fields", { hidden: true }, choosers), h(".stack.tight", { "aria-live": "polite" })];
  const element = h("section.card.stack", { "aria-label": "Data" }, zone, choices, view);
  const panel = { element, options, review, ready };
  let stopper, reading;

  function options() {
    return Object.fromEntries(selects.filter(({ value }) => value).map(({ name, value }) => [name, value]));
  }

  /** A job keeps its own copy, so an upload is of no use once the page has let go of it. */
  function discard() {
    if (panel.file) send("DELETE", `/v1/files/${panel.file.id}`, undefined, { keepalive: true }).catch(console.warn);
    panel.file = null;
  }

  /** Only the latest work is shown. Until it ends nothing moves, or a click on a button below would be lost. */
  function attempt(work) {
    stopper?.abort();
    const { signal } = (stopper = new AbortController());
    view.classList.add("stale");
    reading = work(signal).then((report) => show(report, previewView(report)), (error) => {
      if (!wasStopped(error)) show(null, failure(error));
    });
  }

  function show(report, content) {
    if ((panel.report = report)) offerChoices(report);
    view.classList.remove("stale");
    patch(view, content);
    onChange();
  }

  /** The report on the file as it is now chosen, once there is one. */
  async function ready() {
    for (let awaited; awaited !== reading; ) await (awaited = reading);
    return panel.report;
  }

  async function take(file, signal) {
    discard();
    show(null);
    choices.hidden = true;
    for (const select of selects) select.value = "";
    if (file.size > BYTES) throw new Error(`${file.name} has ${size(file.size)}, and the limit is ${size(BYTES)}.`);
    const sent = (done, total) => patch(view, progress({ task: "Uploading", done, total }));
    panel.file = await upload("/v1/files", { purpose: "fine-tune", ...EXPIRY, file }, sent, signal);
    patch(view, progress({ task: "Reading" }));
    return preview(signal);
  }

  function preview(signal) {
    const { options: more, ...rest } = context();
    const body = { file: panel.file.id, ...rest, options: { ...more, ...options() } };
    return call("POST", "/admin/datasets/preview", body, { signal });
  }

  function review() {
    if (panel.file) attempt(preview);
  }

  /** Another sheet has other columns, and plain text has no prompt or answer. */
  function choose(name) {
    const isText = (each) => each === "text_column";
    const clashes = (other) => other !== "sheet" && (name === "sheet" || isText(other) !== isText(name));
    for (const select of selects) if (clashes(select.name)) select.value = "";
    review();
  }

  function offerChoices({ columns, sheets, roles }) {
    const listed = (first, names) => [["", first], ...[...new Set(names)].map((name) => [name])];
    const [sheet, ...others] = selects;
    offer(sheet, listed("Find it", sheets));
    for (const select of others) {
      const found = !select.value && roles[select.name.replace("_column", "")];
      offer(select, listed(found ? `${found} (found)` : "None", columns));
    }
    choosers.forEach((each, index) => (each.hidden = (index ? columns : sheets).length < (index ? 1 : 2)));
    choices.hidden = choosers.every((each) => each.hidden);
  }

  addEventListener("pagehide", ({ persisted }) => persisted || discard());
  return panel;
}
