// The Review page: goes through a name's recorded answers, by keyboard, to rate or correct each.

import { call } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { ago, count, link } from "../lib/format.js";
import { field, offer } from "../lib/forms.js";
import { changed, find, modelsFor } from "../lib/server.js";
import { badge, button, chip, complain, empty, failure, notice } from "../lib/widgets.js";
import { configure } from "../models/changes.js";

const SHOWN = [["unrated", "Not rated yet"], ["", "All"], ["good", "Good"], ["bad", "Bad"], ["corrected", "Corrected"]];

const partsOf = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? "(a picture)") : [content]);
const callsOf = (turn) => (turn.tool_calls ?? []).map(({ function: called }) => `${called.name}(${called.arguments})`);
const written = (turn) => [...partsOf(turn.content), ...callsOf(turn)].filter(Boolean).join("\n");

function standing({ score, corrected }) {
  if (corrected) return badge("ready", "corrected");
  return score !== null && (score > 0.5 ? badge("ready", "good") : badge("failed", "bad"));
}

export function reviewPage() {
  const names = h("select", { onchange: choose });
  const shown = offer(h("select", { onchange: begin }), SHOWN, "unrated");
  const [view, problem] = [h(".stack"), h("div")];
  const editor = h("textarea", { rows: 6, "aria-label": "The answer as it should have been", onkeydown: inEditor });
  const editing = h("section.card.stack", { hidden: true }, editor,
    h(".row.end", button("", () => edit(false), "Cancel"),
      button("primary", correct, "Save ", h("kbd", "Ctrl+Enter"))));
  const choices = h(".row", field("Name", names), field("Show", shown));
  const element = h(".stack.review", h(".row.apart", h("h1", "Review"), choices), problem, view, editing);
  let list = null, saving = false;

  function choose() {
    location.hash = link("review", { name: names.value });
  }

  function begin() {
    list = { name: names.value, verdict: shown.value, lines: [], at: 0, next: undefined };
    edit(false);
    changed();
  }

  /** Fetches the next page shortly before it is needed. While there is nothing to review, it looks for new answers. */
  async function load() {
    const own = list;
    if (!own?.name || (own.lines.length && (own.next === null || own.lines.length - own.at > 10))) return;
    const body = { name: own.name, verdict: own.verdict || undefined, after: own.next };
    const { records, next, dropped } = await call("POST", "/admin/traffic/list", body);
    Object.assign(own, { lines: [...own.lines, ...records], next, dropped });
  }

  function move(step) {
    list.at = Math.max(0, Math.min(list.lines.length, list.at + step));
    edit(false);
    changed();
  }

  async function rate(feedback) {
    const [own, line] = [list, list.lines[list.at]];
    if (!line || saving) return;
    saving = true;
    try {
      const { score, correction } = await call("POST", "/v1/feedback", { id: line.id, ...feedback });
      Object.assign(line.record, { score, corrected: correction !== null });
      if (correction !== null) line.messages.splice(-1, 1, { role: "assistant", content: correction });
      patch(problem);
      if (own === list && own.lines[own.at] === line) move(1);
    } catch (error) {
      patch(problem, failure(error));
    } finally {
      saving = false;
    }
  }

  function correct() {
    if (editor.value.trim()) rate({ correction: editor.value });
  }

  function edit(on = true) {
    const line = list?.lines[list.at];
    editing.hidden = !(on && line);
    if (editing.hidden) editor.blur();
    else Object.assign(editor, { value: line.messages.at(-1).content }).focus();
    draw();
  }

  function inEditor(event) {
    if (event.key === "Escape") edit(false);
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) correct();
  }

  const ACTIONS = [
    ["k", "Back", () => move(-1)],
    ["j", "Skip", () => move(1)],
    ["e", "Edit", () => edit()],
    ["b", "Bad", () => rate({ score: 0, correction: "" })],
    ["g", "Good", () => rate({ score: 1 })],
  ];
  addEventListener("keydown", (event) => {
    const action = ACTIONS.find(([key]) => key === event.key.toLowerCase());
    const isTyped = event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey || event.altKey;
    if (!action || !list || !element.isConnected || isTyped || event.repeat) return;
    event.preventDefault();
    action[2]();
  });

  function card({ id, messages, record }) {
    const turn = (role, text, look) => h(".said", h("small", role), h("p.text", { class: look }, text));
    const about = [ago(record.time), record.key, record.user].filter(Boolean).join(" · ");
    const { shadow } = record;
    return h("section.card.stack", { key: id, "aria-label": "Conversation" },
      h(".row.apart", h(".row", chip(record.version), standing(record), h("small", about)),
        h("small.number", `${list.at + 1} of ${list.lines.length}${list.next ? "+" : ""}`)),
      messages.slice(0, -1).map((each) => turn(each.role, written(each))),
      turn("answer", written(record.answer), "judged"),
      record.corrected && turn("correction", written(messages.at(-1)), "better"),
      shadow && turn(["on trial ", chip(shadow.version)], shadow.error ?? written(shadow.message)),
      record.comment && turn("comment", record.comment),
      editing.hidden && h(".row.end", ACTIONS.map(([key, text, act]) => button("", act, text, " ", h("kbd", key)))));
  }

  function nothing() {
    if (!list?.name) return empty("No model chats yet", "Add one, and its answers can be recorded and reviewed here.");
    const train = h("a.button.primary", { href: link("training", { from: list.name }) }, "Train on them");
    if (list.lines.length) return empty("That was the last one", "", h(".row", button("", begin, "Look again"), train));
    if (find(list.name)?.settings.record) return empty("Nothing to review", "New answers appear here as they come.");
    const start = () => configure(find(list.name), { record: true }).catch(complain);
    return empty(`${list.name} is not recorded`, "Its conversations would be kept on this server for 90 days.",
      button("primary", start, "Record them"));
  }

  function draw() {
    const line = list?.lines[list.at];
    const dropped = list?.dropped > 0 && notice("warn", `The disk could not take ${count(list.dropped, "record")}.`);
    patch(view, dropped, line ? card(line) : nothing());
  }

  function open(query) {
    const models = modelsFor("generate");
    const usual = list?.name ?? models.find(({ settings }) => settings.record)?.name;
    offer(names, models.map(({ name }) => [name]), query.get("name") ?? usual);
    if (names.value !== list?.name) begin();
  }

  return { element, open, load, draw };
}
