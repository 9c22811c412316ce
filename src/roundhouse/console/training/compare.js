// Which of several models is better on a file of examples.

import { follow } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, duration, number, percent, sentence } from "../lib/format.js";
import { check, field, form, input, offer, read, whole } from "../lib/forms.js";
import { modelsFor } from "../lib/server.js";
import { button, notice, progress, table } from "../lib/widgets.js";
import { onScreen } from "../lib/wording.js";
import { datasetPanel } from "./dataset.js";

const MODEL = "model:";
const NAMES = { token_f1: "Shared words (F1)", valid_json: "Valid JSON", json_fields: "JSON fields", regex: "Pattern" };

function scoresTable(models) {
  const score = ({ scores, intervals }, name) =>
    name in scores && [h("b", percent(scores[name])), " ", h("small", intervals[name].map(percent).join(" to "))];
  const row = (label, show) => [label, ...models.map((model) => h("td.number", show(model)))];
  const trouble = (label, key) => (models.some((model) => model[key]) ? [row(label, (model) => model[key])] : []);
  return table("Scores", ["With its 95% interval", ...models.map(({ name }) => name)], [
    ...Object.keys(models[0].scores).map((name) =>
      row(NAMES[name] ?? sentence(name.replace("_", " ")), (model) => score(model, name))),
    row("Tokens a second", (model) => number(model.tokens_per_second)),
    row("Median time", (model) => duration(model.median_seconds)),
    ...trouble("Answers cut short", "cut"),
    ...trouble("Errors", "errors"),
  ]);
}

function confusionTable({ name, confusion }) {
  if (!confusion) return null;
  const rows = Object.entries(confusion).map(([label, counts]) => [label, new Map(Object.entries(counts))]);
  const said = [...new Set([...rows.map(([label]) => label), ...rows.flatMap(([, counts]) => [...counts.keys()])])];
  const cell = (label, counts) => (each) =>
    h("td.number", { class: each === label ? "better" : "worse" }, counts.get(each));
  const cells = rows.map(([label, counts]) => [label, ...said.map(cell(label, counts))]);
  return h("details", h("summary", `What ${name} answered`), table(`Labels of ${name}`, ["Expected", ...said], cells));
}

function reportView({ verdict, models, differing, differences, notes }) {
  const cell = (text, look) => h("td", h(".excerpt.text", { class: look }, text));
  const row = ({ row, prompt, expected, answers, scores }) => [
    h("td.number.muted", row),
    cell(prompt),
    cell(expected),
    ...answers.map((text, index) => cell(text, scores[index] === 1 && "better")),
  ];
  const heads = ["Row", "Prompt", "Expected", ...models.map(({ name }) => name)];
  const title = `${count(differing, "answer")} ${models.length > 1 ? "with a difference" : "not right"}`;
  return [
    h("section.card.stack", { "aria-label": "Result" },
      notice("good", verdict),
      scoresTable(models),
      models.map(confusionTable),
      notes.length > 0 && h("small", notes.map((note) => onScreen(note)).join(" "))),
    differing > 0 && h("section.card.held", { "aria-label": "Differences" },
      h("h2", title), table("Differences", heads, differences.map(row))),
  ];
}

export function comparePanel() {
  const [choices, result, judge] = [h(".row"), h(".stack"), h("select", { name: "judge" })];
  const data = datasetPanel(() => ({ needs_answers: false }), () => patch(result));

  async function submit({ judge, pattern, limit, ...chosen }) {
    const models = Object.keys(chosen).map((key) => key.slice(MODEL.length));
    if (!(await data.ready())?.usable) throw new Error("Choose a file of examples first.");
    if (!models.length) throw new Error("Choose the models to compare.");
    const options = { ...data.options(), skip_invalid: true };
    const [body, stopper] = [{ models, file: data.file.id, judge, pattern, limit, options }, new AbortController()];
    const show = (how) => patch(result, h(".card.stack", progress(how), button("", () => stopper.abort(), "Stop")));
    show({ task: "Reading" });
    try {
      patch(result, reportView(await follow("POST", "/admin/evals", body, show, stopper.signal)));
    } catch (error) {
      patch(result);
      throw error;
    }
  }

  const settings = form(submit, [
    h(".field", { role: "group", "aria-label": "Models" }, choices),
    h(".fields.wide",
      field("Judge", judge, "A model that says whether each answer is right."),
      field("Pattern", input("pattern"), "A regular expression that an answer should match."),
      field("Most examples", whole("limit", "All"))),
  ], h(".row.end", h("button.primary", "Compare")));

  function refresh() {
    const names = modelsFor("generate").map(({ name }) => name);
    const ticked = read(settings);
    const choice = (name) => check(name, input(MODEL + name, { type: "checkbox", checked: MODEL + name in ticked }));
    patch(choices, names.length ? names.map(choice) : h("p.muted", "There is no model that chats yet."));
    offer(judge, [["", "None"], ...names.map((name) => [name])]);
  }

  const intro = h("p.muted", "See which model is better on your own examples. Nothing is trained or changed.");
  const card = h("section.card", { "aria-label": "Settings" }, settings);
  return { element: h(".stack", intro, data.element, card, result), refresh };
}
