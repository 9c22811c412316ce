// One turn of a chat: its question, its answers, and what can be done with it.

import { h, patch } from "../lib/dom.js";
import { ask, field } from "../lib/forms.js";
import { button, failure, iconButton } from "../lib/widgets.js";
import { answerView } from "./answer.js";
import { pictureOf, thumbnails } from "./composer.js";
import { answersOf } from "./conversation.js";

export const waitsForResults = (answer) => answer?.calls.length > 0 && !answer.correction;

/** `onSave` is given the new `{text, pictures}`. */
function edit({ text, pictures }, verb, onSave) {
  const [editor, attached] = [h("textarea", { name: "text", rows: 6 }, text), h(".attached")];
  const show = (left) => patch(attached, thumbnails((pictures = left), (index) => show(pictures.toSpliced(index, 1))));
  show(pictures);
  ask("Edit this turn", [field("Text", editor), attached], verb, ({ text = "" }) => {
    if (!text && !pictures.length) throw new Error("A turn needs a text or a picture.");
    onSave({ text, pictures });
  });
}

/** `chat` has what changes the conversation: `redraw`, `askAgain`, `sendResults`, `change` and `remove`. */
export function turnView(turn, { isLast, isBusy }, chat) {
  const { text, pictures, tries, shown, error } = turn;
  const flip = (step, label, sign) => {
    const onclick = () => chat.redraw((turn.shown += step));
    return h("button.quiet", { "aria-label": label, disabled: !tries[shown + step], onclick }, sign);
  };
  const save = (changes) => chat.change(turn, changes);
  const hasQuestion = text || pictures.length > 0;
  return [
    h(".asked",
      !isBusy && h(".row.controls",
        hasQuestion && iconButton("edit", "Edit this turn", () => edit(turn, isLast ? "Save and ask" : "Save", save)),
        iconButton("close", "Remove this turn", () => chat.remove(turn))),
      hasQuestion && h(".question", pictures.map(pictureOf), text && h("p.text", text))),
    h(".answers", answersOf(turn).map((each) => (each ? answerView(each, isLast, chat.redraw) : h("div")))),
    error && failure({ ...error, message: `Asking again failed, so the earlier answer stands. ${error.message}` }),
    !isBusy && (isLast || tries.length > 1) && h(".row.again",
      isLast && answersOf(turn).some(waitsForResults) && button("primary", chat.sendResults, "Send the results"),
      isLast && button("quiet", () => chat.askAgain(turn), "Ask again"),
      tries.length > 1 && [
        flip(-1, "The answer before", "‹"),
        h("small.number", `${shown + 1} of ${tries.length}`),
        flip(1, "The next answer", "›"),
      ]),
  ];
}
