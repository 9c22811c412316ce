// A conversation, with one model or with two side by side. Each side sees only its own answers.

import { h, patch } from "../lib/dom.js";
import { dataUri, field, numeric, read, seed, whole } from "../lib/forms.js";
import { icon } from "../lib/icons.js";
import { codeButton } from "../lib/snippets.js";
import { button, iconButton, toast } from "../lib/widgets.js";
import { answerView, newAnswer, stream } from "./answer.js";
import { picker } from "./picker.js";

const PICTURE_BYTES = 8 * 2 ** 20;

function settingsForm() {
  return h("form.settings", { hidden: true, onsubmit: () => false },
    field("System prompt", h("textarea", { name: "system", rows: 1, placeholder: "The model's own" })),
    field("Temperature", numeric("temperature", { min: 0, max: 2, placeholder: "Default" })),
    field("Most tokens", whole("max_tokens", "Default")),
    field("Seed", seed()));
}

const pictureOf = (turn) => turn.picture && h("img", { src: turn.picture, alt: "The attached picture" });

function messagesOf({ text, picture, answers }, side) {
  const parts = picture && [{ type: "image_url", image_url: { url: picture } }, { type: "text", text }];
  const answer = answers && (answers[side] ?? answers[0]).text;
  if (answers && !answer) return []; // templates want the turns to alternate
  return [{ role: "user", content: parts || text }, ...(answers ? [{ role: "assistant", content: answer }] : [])];
}

export function chatPanel() {
  let turns = [], picture, stopper, frame;
  const pickers = [picker("generate"), picker("generate", "Second model")];
  const sides = () => pickers.filter((each) => !each.hidden);
  const settings = settingsForm();
  const log = h(".log", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  const message = h("textarea", { "aria-label": "Message", placeholder: "Write a message", rows: 1 });
  const [attached, sender] = [h(".attached"), h("button.primary")];
  const chooser = h("input", { type: "file", accept: "image/*", hidden: true, onchange: attach });
  const comparing = button("quiet", () => compare(pickers[1].hidden), icon("columns"), "Compare");
  const tuning = button("quiet", () => tune(settings.hidden), icon("sliders"), "Settings");

  function tune(on) {
    [settings.hidden, tuning.ariaPressed] = [!on, on];
  }

  function compare(on) {
    const [first, second] = pickers;
    [second.hidden, comparing.ariaPressed] = [!on, on];
    if (on && first.value === second.value) second.selectedIndex = (first.selectedIndex + 1) % second.length;
  }

  async function attach() {
    const [file] = chooser.files;
    if (file?.size > PICTURE_BYTES) toast(`${file.name} is over the limit of 8 MiB.`, "bad");
    else if (file) picture = await dataUri(file);
    chooser.value = "";
    draw();
  }

  function request(side, past, last) {
    const { system, ...options } = read(settings);
    const messages = [...past, { ...last, answers: null }].flatMap((turn) => messagesOf(turn, side));
    if (system) messages.unshift({ role: "system", content: system });
    return { path: "/v1/chat/completions", body: { model: pickers[side].value, messages, ...options, stream: true } };
  }

  /** What is about to be sent, or else what was sent last. */
  function latestRequest() {
    if (message.value.trim() || !turns.length) return request(0, turns, { text: message.value || "Hello", picture });
    return request(0, turns.slice(0, -1), turns.at(-1));
  }

  async function ask(turn) {
    if (!settings.checkValidity()) tune(true);
    if (!settings.reportValidity()) return;
    const past = turns.filter((each) => each !== turn);
    if (past.length === turns.length) [message.value, picture] = ["", null];
    turn.answers = sides().map((each) => newAnswer(each.value));
    [turns, stopper] = [[...past, turn], new AbortController()];
    draw(true);
    message.focus();
    const soon = () => (frame ??= requestAnimationFrame(() => draw()));
    await Promise.all(turn.answers.map((each, side) => stream(each, request(side, past, turn), stopper.signal, soon)));
    stopper = null;
    draw();
  }

  function submit(event) {
    event.preventDefault();
    if (stopper && event.submitter) stopper.abort();
    else if (!stopper && message.value.trim()) ask({ text: message.value, picture });
  }

  function clear() {
    stopper?.abort();
    turns = [];
    draw();
    message.focus();
  }

  function detach() {
    picture = null;
    draw();
    message.focus();
  }

  /** Only the last turn changes, so only that is built again. */
  function draw(toEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60) {
    frame = null;
    const view = (turn) => [
      h(".question", pictureOf(turn), h("p.text", turn.text)),
      h(".answers", turn.answers.map(answerView)),
    ];
    while (log.children.length > turns.length) log.lastChild.remove();
    if (log.children.length < turns.length) {
      log.querySelector(".again")?.remove();
      log.append(h(".turn"));
    }
    const last = turns.at(-1);
    if (last) patch(log.lastChild, view(last), !stopper && h(".again", button("quiet", () => ask(last), "Ask again")));
    if (toEnd) log.scrollTop = log.scrollHeight;
    patch(sender, stopper ? [icon("stop"), "Stop"] : [icon("send"), "Send"]);
    patch(attached, picture && [pictureOf({ picture }), iconButton("close", "Remove the picture", detach)]);
  }

  const attachButton = iconButton("picture", "Attach a picture", () => chooser.click());
  const composer = h("form.composer", { onsubmit: submit }, attachButton, chooser, attached, message, sender);
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  };
  const tools = h(".row.tools", comparing, tuning, codeButton(latestRequest), button("quiet", clear, "Clear"));
  const element = h(".chat.card", { onkeydown: (event) => void (event.key === "Escape" && stopper?.abort()) },
    h(".head", h(".pickers", pickers), tools), settings, log, composer);
  compare(false);
  tune(false);
  draw();

  return {
    element,
    refresh() {
      for (const each of pickers) each.refresh();
      if (stopper) draw();
    },
    open(query) {
      if (!query.has("model")) return;
      pickers[0].refresh(query.get("model"));
      pickers[1].refresh(query.get("beside"));
      compare(query.has("beside"));
      message.focus();
    },
  };
}
