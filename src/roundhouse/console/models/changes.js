// The changes that can be made to a name, and the dialogs that ask for them.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, link, percent, size } from "../lib/format.js";
import { check, confirm, field, input, numeric } from "../lib/forms.js";
import { changed, find, refresh, serving } from "../lib/server.js";
import { button, chip, complain, toast } from "../lib/widgets.js";

export const pathOf = (name) => `/admin/models/${name.split("/").map(encodeURIComponent).join("/")}`;

/** `work(expect)` makes a change that was decided on while the name was as `seen`, and is refused if it is no more. */
export async function asSeen(name, seen, work) {
  try {
    return await work(serving(seen));
  } catch (error) {
    if (error.code !== "version_conflict") throw error;
    await refresh();
    const [present, trial] = serving(find(name));
    const now = present ? `It now serves ${present}${trial ? `, with ${trial} on trial` : ""}.` : "It is being added.";
    const message = seen?.version
      ? `Nothing was done, since ${name} has been changed meanwhile. ${now} Look at it again first.`
      : `There is already a model ${name}. ${now} Nothing was done.`;
    throw Object.assign(new Error(message), { param: "name" });
  } finally {
    changed();
  }
}

async function change(action, model, body, done) {
  const { name } = model;
  const answer = asSeen(name, model, (expect) => call("POST", `/admin/${action}`, { name, expect, ...body }));
  changed();
  await answer;
  toast(done);
}

export const configure = (model, body) =>
  asSeen(model.name, model, (expect) => call("PATCH", pathOf(model.name), { ...body, expect }));
export const load = (model) => change("load", model, {}, `Loaded ${model.name}.`).catch(complain);
export const unload = (model) => change("unload", model, {}, `Unloaded ${model.name}.`).catch(complain);
export const cancel = ({ name }) => call("POST", "/admin/cancel", { name }).catch(complain).finally(changed);

export function rollBack(model) {
  const { name, split, version, history: [earlier] } = model;
  const text = split
    ? [chip(split.version), ", which is on trial, is dropped, and ", chip(version), " gets every request again."]
    : [chip(earlier.version), ` from ${ago(earlier.created)} serves again, and `, chip(version), " is kept."];
  confirm(`Roll back ${name}?`, text, "Roll back", () => change("rollback", model, {}, `Rolled back ${name}.`));
}

export function restore(model, version) {
  const { name, split } = model;
  const text = [chip(version), " gets every request again.", split && ` The trial of ${split.version} ends.`];
  const act = () => change("rollback", model, { to: version }, `Restored a version of ${name}.`);
  confirm(`Restore this version of ${name}?`, text, "Restore", act);
}

export function remove(model) {
  const text = "The name and its history go, with the stored files that nothing else uses. Your own folders stay.";
  const act = async () => {
    const { freed } = await asSeen(model.name, model, (expect) => call("DELETE", pathOf(model.name), { expect }));
    toast(`Removed ${model.name}, which freed ${size(freed)}.`);
  };
  confirm(`Remove ${model.name}?`, text, "Remove", act, "danger");
}

/** The field by which a new version is put on trial. `shareOf` reads it. */
export const shareField = () =>
  field("Percent of the requests", numeric("split", { min: 0.1, max: 100, placeholder: "100" }),
    "Less than 100 puts it on trial beside the present version.");
export const shareOf = (split) => (split < 100 ? split / 100 : undefined);

/** A new version takes the place of the one on trial, so that must be agreed to. */
export const dropsTrial = (model) =>
  model?.split &&
  check(h("span", "Drop ", chip(model.split.version), ", which is on trial"),
    input("", { type: "checkbox", required: true }));

/** What became of a name that was `before` and is `after` a new version. */
export function outcome(before, after) {
  const { name, version, split } = after;
  const dropped = before?.split && !serving(after).includes(before.split.version);
  const note = dropped ? ` The trial of ${before.split.version} was dropped.` : "";
  if (!before?.version) return `${name} is ready.`;
  if (split) return `${split.version} is on trial with ${percent(split.weight)} of the requests to ${name}.${note}`;
  return `${name} ${version === before.version ? "still" : "now"} serves ${version}.${note}`;
}

/** For a name that has a version on trial. */
export function splitControls(model) {
  const { name, version, split } = model;
  const move = (body, done) => change("split", model, body, done).catch(complain);
  const shares = [...new Set([0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, split.weight])].sort((a, b) => a - b);
  const choose = ({ target: { value } }) =>
    move({ weight: Number(value) }, `The trial gets ${percent(Number(value))}.`);
  const label = (share) => (share || split.shadow === null ? percent(share) : `copies of ${percent(split.shadow)}`);
  const option = (share) => h("option", { value: share, selected: share === split.weight }, label(share));
  const automate = ({ target: { checked } }) =>
    move({ auto: checked }, `The trial ends ${checked ? "by itself" : "when you say"}.`);
  const auto = input("auto", { type: "checkbox", checked: split.auto, onchange: automate });
  const both = link("playground", { model: `${name}@${version}`, beside: `${name}@${split.version}` });
  return h(".split", { key: "split" },
    h(".row", chip(split.version), "is on trial with",
      h("select", { "aria-label": "Share of the requests", onchange: choose }, shares.map(option)), "of the requests"),
    h(".row",
      split.weight > 0 && check("End by itself", auto),
      h("a.button", { href: both }, "Compare"),
      button("", () => move({ weight: 0 }, `Dropped the trial of ${name}.`), "Drop"),
      button("primary", () => move({ weight: 1 }, `The new version of ${name} gets every request.`), "Promote")));
}
