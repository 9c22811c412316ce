// A conversation, with one model or with two side by side. What is on screen is what is sent.

import { session } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { read } from "../lib/forms.js";
import { icon } from "../lib/icons.js";
import { changed } from "../lib/server.js";
import { codeButton } from "../lib/snippets.js";
import { button, complain, notice } from "../lib/widgets.js";
import { newAnswer, stream } from "./answer.js";
import { composer } from "./composer.js";
import { answersOf, isEmpty, messagesOf, restore, save } from "./conversation.js";
import { picker } from "./picker.js";
import { bodyOf, settingsForm } from "./settings.js";
import { turnView, waitsForResults } from "./turn.js";

const TOO_LARGE = "This chat is too large for the browser to keep, so a reload would lose it.";
// Code and other servers do not say what they take.
const isBlind = (model) =>
  ["text", "transformers"].includes(model?.engine) && model.abilities?.includes("vision") === false;
const newTurn = ({ text, pictures }) => ({ text, pictures, tries: [], shown: 0 });

export function chatPanel() {
  const saved = restore();
  let turns = saved.turns ?? [], undo, stopper, frame, isSaved = true;
  const pickers = [picker("generate"), picker("generate", "Second model")];
  const sides = () => pickers.filter((each) => !each.hidden);
  const [settings, notices] = [settingsForm(saved.settings), h(".notices")];
  const log = h(".log", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  const comparing = button("quiet", () => compare(pickers[1].hidden), icon("columns"), "Compare");
  const tuning = button("quiet", () => tune(settings.hidden), icon("sliders"), "Settings");
  const stop = () => stopper?.abort();
  const blind = () => sides().find((each) => isBlind(each.model()))?.value;
  const writing = composer({ onSend: (draft) => ask(newTurn(draft), writing.fill), onStop: stop, blind });

  function tune(on) {
    [settings.hidden, tuning.ariaPressed] = [!on, on];
  }

  function compare(on) {
    const [first, second] = pickers;
    [second.hidden, comparing.ariaPressed] = [!on, on];
    if (on && first.value === second.value) second.selectedIndex = (first.selectedIndex + 1) % second.length;
  }

  const request = (side, asked) =>
    ({ path: "/v1/chat/completions", body: bodyOf(settings, pickers[side].value, messagesOf(asked, side)) });

  /** What is about to be sent, or else what was sent last. */
  function latestRequest() {
    const { text, pictures } = writing.draft();
    if (turns.length && !text && !pictures.length) return request(0, turns);
    return request(0, [...turns, newTurn({ text: text || (pictures.length ? "" : "Hello"), pictures })]);
  }

  /** For tools' results, only a side that made calls has something to answer. */
  function requestsFor(asked) {
    const [{ text, pictures }, before] = [asked.at(-1), asked.at(-2)];
    const goesOn = (side) => text || pictures.length || (before && waitsForResults(answersOf(before)[side]));
    if (!settings.checkValidity()) tune(true);
    try {
      return settings.reportValidity() && sides().map((_, side) => goesOn(side) && request(side, asked));
    } catch (error) {
      tune(true);
      complain(error);
    }
  }

  /** The last turn again, or a new one. */
  async function ask(turn, onAccepted) {
    const asked = turns.includes(turn) ? turns : [...turns, turn];
    const requests = requestsFor(asked);
    if (!requests) return;
    onAccepted?.();
    const [answers, before] = [requests.map((each) => (each ? newAnswer(each.body.model) : null)), turn.shown];
    const isUseless = (tried) => tried.every((each) => !each || isEmpty(each));
    if (turn.tries.length === 1 && isUseless(turn.tries[0])) turn.tries = [];
    Object.assign(turn, { shown: turn.tries.push(answers) - 1, error: null });
    [undo, turns, stopper] = [asked === turns && undo, asked, new AbortController()];
    redraw();
    log.scrollTop = log.scrollHeight;
    writing.focus();
    const soon = () => (frame ??= requestAnimationFrame(() => draw(turns.length - 1)));
    await Promise.all(answers.map((each, side) => each && stream(each, requests[side], stopper.signal, soon)));
    const error = answers.find((each) => each?.error)?.error;
    if (turn.tries.length > 1 && isUseless(answers)) {
      Object.assign(turn, { tries: turn.tries.slice(0, -1), shown: before, error });
    }
    stopper = null;
    redraw();
    if (error) changed();
  }

  /** Whatever takes something away can be undone. */
  function replace(others, what) {
    [undo, turns] = [what && turns.length > 0 && { turns, what }, others];
    redraw();
  }

  const actions = {
    redraw,
    askAgain: (turn) => ask(turn),
    sendResults: () => ask(newTurn({ text: "", pictures: [] })),
    remove: (turn) => replace(turns.filter((each) => each !== turn), "The turn was removed."),
    change(turn, changes) {
      const edited = turn === turns.at(-1) ? newTurn(changes) : { ...turn, ...changes };
      replace(turns.with(turns.indexOf(turn), edited), "The turn was edited.");
      if (!edited.tries.length) ask(edited);
    },
  };

  function clear() {
    stop();
    replace([], "The chat was cleared.");
    writing.focus();
  }

  function keep() {
    const models = sides().map((each) => each.value);
    isSaved = save({ turns, draft: writing.draft(), settings: read(settings), models });
  }

  function redraw() {
    keep();
    draw(0);
  }

  /** While an answer streams only the last turn changes, so only that is built again. */
  function draw(from) {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    frame = null;
    while (log.children.length > turns.length) log.lastChild.remove();
    while (log.children.length < turns.length) log.append(h(".turn"));
    for (let at = Math.max(0, from); at < turns.length; at++) {
      const place = { isLast: at === turns.length - 1, isBusy: Boolean(stopper) };
      patch(log.children[at], turnView(turns[at], place, actions));
    }
    if (isAtEnd) log.scrollTop = log.scrollHeight;
    writing.show(Boolean(stopper));
    patch(notices,
      pickers.map((each) => each.trouble()),
      !isSaved && notice("warn", TOO_LARGE),
      undo && !stopper && notice("", undo.what, " ", button("quiet", () => replace(undo.turns), "Undo")));
  }

  function choose([first, second]) {
    pickers[0].refresh(first);
    pickers[1].refresh(second);
    compare(Boolean(second));
  }

  const tools = h(".row.tools", comparing, tuning, codeButton(latestRequest), button("quiet", clear, "Clear"));
  const onkeydown = (event) => void (event.key === "Escape" && stop());
  const ondrop = ({ dataTransfer: { files } }) => void (files.length && writing.attach([...files]));
  const element = h(".chat.card", { onkeydown, ondrop },
    h(".head", h(".pickers", pickers), tools), settings, notices, log, writing.element);
  addEventListener("pagehide", keep);
  addEventListener("beforeunload", (event) => {
    keep();
    if (!isSaved && !session.hasEnded) event.preventDefault();
  });
  choose(saved.models ?? []);
  tune(false);
  writing.fill(saved.draft);
  draw(0);

  return {
    element,
    picker: pickers[0],
    refresh() {
      for (const each of pickers) each.refresh();
      draw(turns.length - Boolean(stopper));
    },
    open(query) {
      if (!query.has("model")) return;
      choose([query.get("model"), query.get("beside")]);
      history.replaceState(null, "", "#/playground"); // or a reload would undo a later choice
      writing.focus();
    },
  };
}
