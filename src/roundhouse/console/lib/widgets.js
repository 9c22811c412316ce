// The small parts that every page shows.

import { h, patch } from "./dom.js";
import { count, size } from "./format.js";
import { icon } from "./icons.js";
import { onScreen } from "./wording.js";

const SHOWN = 20_000; // characters of an excerpt
const TONES = { ready: "good", succeeded: "good", loading: "busy", draining: "busy", running: "busy", failed: "bad" };

export const badge = (state, text = state) => h("span.badge", { class: TONES[state] }, text);
export const chip = (text) => text && h("span.chip", text);
export const hue = (index) => `var(--hue-${index % 6})`;
export const notice = (tone, ...content) => h(".notice", { class: tone, role: tone === "bad" && "alert" }, content);
export const failure = (error, form) => error && notice("bad", onScreen(error, form));
export const empty = (title, text, ...more) => h(".card.empty", h("h2", title), h("p", text), more);
export const stat = (label, value, unit) => h(".stat", h("small", label), h("b", value, unit && h("small", " ", unit)));
export const legend = (entries) =>
  h(".legend", entries.map(([text, colour]) => h("span", { style: { "--hue": colour } }, text)));

export const button = (look, onclick, ...content) => h("button", { type: "button", class: look, onclick }, content);
export const iconButton = (name, label, onclick, more) =>
  h("button.quiet", { type: "button", "aria-label": label, title: label, onclick, ...more }, icon(name));

/** Those without a value are left out. */
export function facts(values) {
  const shown = Object.entries(values).filter(([, value]) => value || value === 0);
  return h("dl.facts", shown.map(([term, value]) => [h("dt", term), h("dd", value)]));
}

/** A cell is a `td`, or what goes in one. */
export function table(label, heads, rows) {
  const cell = (content) => (content instanceof HTMLTableCellElement ? content : h("td.text", content));
  const head = h("thead", h("tr", heads.map((each) => h("th", { scope: "col" }, each))));
  const body = h("tbody", rows.map((row) => h("tr", row.map(cell))));
  return h(".scrolls", h("table", { "aria-label": label }, head, body));
}

export const tabs = (label, entries) =>
  h("nav.tabs", { "aria-label": label }, entries.map(([text, href, current]) =>
    h("a", { key: text, href, "aria-current": current ? "page" : null }, text)));

/** Without a share, it only shows that work goes on. */
export function bar(label, share, role = "progressbar") {
  const known = Number.isFinite(share);
  const values = { role, "aria-label": label, "aria-valuenow": known ? Math.round(100 * share) : null };
  return h(".bar", { class: !known && "unknown", ...values }, h("i", known && { style: { width: `${100 * share}%` } }));
}

export function progress({ task, done, total }) {
  const amount = total > 100_000 && h("small.number", `${size(done)} of ${size(total)}`);
  return h(".stack.tight", h(".row.apart", h("small", task), amount), bar(task, total > 1 ? done / total : null));
}

export function toast(text, tone) {
  const shelf = document.getElementById("toasts");
  const element = h(".toast", { class: tone }, h("span", text), iconButton("close", "Dismiss", () => element.remove()));
  shelf.append(element);
  if (shelf.children.length > 3) shelf.firstChild.remove();
  if (tone !== "bad") setTimeout(() => element.remove(), 5000);
}

export const complain = (error) => toast(onScreen(error), "bad");

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Only pages on HTTPS or loopback have that.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

export function copyButton(look, text) {
  const pressed = async ({ currentTarget }) => {
    const say = (word) => patch(currentTarget, icon("copy"), word);
    say(await copy(text()).then(() => "Copied", () => "Not allowed"));
    setTimeout(say, 1500, "Copy");
  };
  return button(look, pressed, icon("copy"), "Copy");
}

/** JSON or other text that may be too long to show. */
export const excerpt = (text) => [
  h("pre.wraps", { tabindex: 0 }, text.slice(0, SHOWN)),
  h(".row", copyButton("quiet", () => text),
    text.length > SHOWN && h("small", `Copy has the other ${count(text.length - SHOWN, "character")} too.`)),
];
