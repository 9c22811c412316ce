// How a file was read: its first examples, and the rows that cannot be used.

import { h } from "../lib/dom.js";
import { count, number, sentence } from "../lib/format.js";
import { notice, table } from "../lib/widgets.js";
import { onScreen } from "../lib/wording.js";

const JUDGED = 30;

function examplesTable({ unit, examples }) {
  const turn = ({ role, content }) => h("p.text", h("small.role", role), content);
  const given = (turns) => (turns.length === 1 ? h("p.text", turns[0].content) : turns.map(turn));
  const row = ({ number, text, messages }) => [
    h("td.number.muted", number),
    h("td", messages && h(".excerpt", given(messages.slice(0, -1)))),
    h("td", h(".excerpt.text.learned", text ?? messages.at(-1).content)),
  ];
  const chats = examples.some(({ messages }) => messages);
  const needed = (cells) => (chats ? cells : cells.toSpliced(1, 1));
  return table("Examples", needed([sentence(unit), "Given", "Learned"]), examples.map(row).map(needed));
}

function rejectsTable({ unit, rejects, rejected }) {
  const rows = rejects.map(({ number, reason }) => [h("td.number.muted", number), sentence(onScreen(reason))]);
  return h("details.rejects", { open: true },
    h("summary", `${count(rejected, unit)} cannot be used`),
    table("Rejects", [sentence(unit), "Why"], rows),
    rejected > rows.length && h("small", `The first ${rows.length} are listed.`));
}

export function previewView(report) {
  const { problem, usable, tokens, notes, rejected } = report;
  if (problem) return notice(["columns", "sheet"].includes(problem.param) ? "warn" : "bad", onScreen(problem));
  return [
    h("p", h("b", count(usable, "example")), tokens > 0 && h("span.muted", ` · ${number(tokens)} tokens`)),
    usable > 0 && examplesTable(report),
    notes.length > 0 && h("small", notes.map((note) => onScreen(note)).join(" ")),
    usable < JUDGED && notice("warn", `The gate needs ${JUDGED} examples, so you will have to judge the result.`),
    rejected > 0 && rejectsTable(report),
  ];
}
