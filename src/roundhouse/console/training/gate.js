// The gate's comparison of a job's result with what it would replace, and what can be done about it.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, link, number, percent, sentence } from "../lib/format.js";
import { ask } from "../lib/forms.js";
import { addressOf, find, refresh } from "../lib/server.js";
import { button, chip, notice, table, toast } from "../lib/widgets.js";
import { onScreen } from "../lib/wording.js";
import { asSeen, dropsTrial, outcome, rollBack, shareField, shareOf, splitControls } from "../models/changes.js";

/** Where the result is now: "serving", "trial", "kept" beside its name, or "replaced" since it was promoted. */
export function fate({ name, gate, promoted }) {
  const [model, version] = [find(name), gate?.candidate.version];
  if (version && model?.split?.version === version) return "trial";
  if (version && model?.version === version) return "serving";
  return promoted ? "replaced" : "kept";
}

export function promote({ id, name, gate }) {
  const model = find(name);
  const present = model?.version;

  async function submit({ split }) {
    await asSeen(name, model, (expect) => call("POST", `/admin/jobs/${id}/promote`, { split: shareOf(split), expect }));
    await refresh();
    toast(outcome(model, find(name)));
  }

  ask(`Promote to ${name}?`, [
    h("p", gate?.better === false && "The gate did not find it better. ",
      present ? ["You can roll back to ", chip(present), " afterwards."] : `Requests for ${name} will reach it.`),
    present && shareField(),
    dropsTrial(model),
  ], "Promote", submit);
}

function actions(job) {
  const { name, gate } = job;
  const [where, model] = [fate(job), find(name)];
  if (where === "trial") return splitControls(model);
  const [result, rival] = [gate.candidate, gate.incumbent].map(({ version }) => addressOf(version, name));
  const open = (look, query, text) => h("a.button", { class: look, href: link("playground", query) }, text);
  const words = {
    serving: ["It is served as ", h("b", name), "."],
    kept: result ? ["It is kept as ", h("b", result), "."] : "It has no name now.",
    replaced: ["It was promoted, but no longer serves ", h("b", name), "."],
  };
  const canRollBack = where === "serving" && !model.split && model.history.length > 0;
  return h(".row.apart", h("p", words[where]), h(".row",
    canRollBack && button("", () => rollBack(model), "Roll back"),
    result && rival && open("", { model: rival, beside: result }, "Compare"),
    result && open(where === "serving" && "primary", { model: result }, "Chat"),
    where !== "serving" && button(gate.better && "primary", () => promote(job), "Promote")));
}

/** `sign` is 1 if more is better, and -1 if less is. */
function measure(label, before, after, show, sign) {
  const tone = { 1: "better", "-1": "worse" }[Math.sign(sign * (after - before))];
  return h(".stat",
    h("small", label),
    h("b", h("span.muted", show(before), " → "), h("span", { class: tone }, show(after))));
}

export function gateCard(job) {
  const { candidate, incumbent, better, reason, compared, statistics = [] } = job.gate;
  return h("section.card.stack.gate", { "aria-label": "The gate" },
    h(".row.apart", h("h2", "The gate"), compared > 0 && h("small", `On ${count(compared, "held-out example")}`)),
    notice(better ? "good" : "warn", h("b", better ? "Passed. " : "Held back. "), `${sentence(onScreen(reason))}.`),
    compared > 0 && h(".row.measures",
      candidate.loss !== null && measure("Loss", incumbent.loss, candidate.loss, number, -1),
      candidate.exact_match !== null &&
        measure("Exact match", incumbent.exact_match, candidate.exact_match, percent, 1),
      "preference_accuracy" in candidate &&
        measure("Preference accuracy", incumbent.preference_accuracy, candidate.preference_accuracy, percent, 1)),
    statistics.map((line) => h("small", line)),
    job.status === "succeeded" && actions(job));
}

function samplesTable(label, heads, samples) {
  const cell = (text, look) => h("td", h(".excerpt.text", { class: look }, text));
  const answer = (text, expected) => cell(text, text?.trim() === expected.trim() && "better");
  const row = ({ prompt, expected, incumbent, candidate }) =>
    [cell(prompt), cell(expected), answer(incumbent, expected), answer(candidate, expected)];
  return table(label, heads, samples.map(row));
}

export function answersCard({ base, gate: { incumbent, candidate, samples } }) {
  const before = [incumbent.version === base ? "Base " : "Before ", chip(incumbent.version)];
  const heads = ["Held-out prompt", "Expected", before, ["Trained ", chip(candidate.version)]];
  return samples.length > 0 &&
    h("section.card.held", { "aria-label": "Answers" }, samplesTable("Held-out answers", heads, samples));
}

export function driftCard({ gate: { drift } }) {
  if (!drift) return null;
  const { on, before, after, worse, samples } = drift;
  const [title, rival] = on === "keep" ? ["Examples to keep", "Before"] : ["General questions", "Base"];
  const figures = `${number(before)} → ${number(after)} of ${number(drift.count)} right`;
  return h("section.card.held", { "aria-label": "Drift" },
    h(".row.apart", h("h2", title), h("b", { class: worse && "worse" }, figures)),
    samples.length > 0 && samplesTable(title, ["Prompt", "Expected", rival, "Trained"], samples));
}
