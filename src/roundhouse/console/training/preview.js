// How a file was read: its first examples, and the rows that cannot be used.

import { h } from "../lib/dom.js";
import { count, number, sentence } from "../lib/format.js";
import { failure, notice, table } from "../lib/widgets.js";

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
  const rows = rejects.map(({ number, reason }) => [h("td.number.muted", number), sentence(reason)]);
  return h("details.rejects", { open: true },
    h("summary", `${count(rejected, unit)} cannot be used`),
    table("Rejects", [sentence(unit), "Why"], rows),
    rejected > rows.length && h("small", `The first ${rows.length} are listed.`));
}

export function previewView(report) {
  const { problem, usable, tokens, notes, rejected } = report;
  if (problem) {
    // The server's advice names the flags of the command, for which the page has lists.
    const pick = { columns: "Choose them above.", sheet: "Choose one above." }[problem.param];
    return pick ? notice("warn", problem.message.replace(/Name (them|one) with --.*/, pick)) : failure(problem);
  }
  return [
    h("p", h("b", count(usable, "example")), tokens > 0 && h("span.muted", ` · ${number(tokens)} tokens`)),
    usable > 0 && examplesTable(report),
    notes.map((note) => h("small", note)),
    rejected > 0 && rejectsTable(report),
  ];
}
