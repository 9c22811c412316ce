// Thumbs and a correction for one answer.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ask, field } from "../lib/forms.js";
import { complain, iconButton } from "../lib/widgets.js";

const UNRECORDED = "This answer was not recorded. Tick “Record this chat” under Settings, and ask again.";

export function feedbackButtons(answer, onChange) {
  async function give(feedback) {
    const { score, correction } = await call("POST", "/v1/feedback", { id: answer.id, ...feedback })
      .catch((error) => Promise.reject(error.status === 404 ? new Error(UNRECORDED) : error));
    Object.assign(answer, { score, correction });
    onChange();
  }

  function correct() {
    const editor = h("textarea", { name: "correction", rows: 8, required: true }, answer.correction ?? answer.text);
    ask("Correct this answer", field("The answer as it should have been", editor), "Save", give);
  }

  const thumb = (name, label, score) =>
    iconButton(name, label, () => give({ score }).catch(complain), { "aria-pressed": answer.score === score });
  return [thumb("good", "Good answer", 1), thumb("bad", "Bad answer", 0), iconButton("edit", "Correct it", correct)];
}
