// Where a message is written, and pictures are chosen, pasted or dropped.

import { h, patch } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { readPicture } from "../lib/pictures.js";
import { complain, iconButton } from "../lib/widgets.js";

const DOUBLE_CLICK_MS = 500;

export const pictureOf = (src) => h("img", { src, alt: "The attached picture" });

export const thumbnails = (pictures, remove) =>
  pictures.map((src, index) =>
    h("span", pictureOf(src), iconButton("close", "Remove the picture", () => remove(index))));

/** `blind()` names a chosen model that takes no pictures. */
export function composer({ onSend, onStop, blind }) {
  const message = h("textarea", { "aria-label": "Message", placeholder: "Write a message", rows: 1 });
  const [attached, sender] = [h(".attached"), h("button.primary", { onclick: stopOrSend })];
  const chooser = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true, onchange: chosen });
  const attachButton = iconButton("picture", "Attach a picture", () => chooser.click());
  const element = h("form.composer", { onsubmit: submit }, attached, attachButton, chooser, message, sender);
  let pictures = [], reading = Promise.resolve(), isBusy = false, sentAt = -Infinity;

  function attach(files) {
    if (blind()) return complain(`${blind()} does not take pictures.`);
    for (const file of files) {
      reading = reading.then(() => readPicture(file)).then((picture) => pictures.push(picture), complain).then(draw);
    }
  }

  function chosen() {
    attach([...chooser.files]);
    chooser.value = "";
  }

  /** The second click of a double click lands on Stop. Not every browser counts it as a second. */
  function stopOrSend(event) {
    if (!isBusy) return void (sentAt = event.timeStamp);
    event.preventDefault();
    if (event.detail < 2 && event.timeStamp - sentAt > DOUBLE_CLICK_MS) onStop();
  }

  async function submit(event) {
    event.preventDefault();
    await reading;
    if (!isBusy && (message.value.trim() || pictures.length)) onSend(draft());
  }

  const draft = () => ({ text: message.value.trim() && message.value, pictures });

  function fill({ text = "", pictures: given = [] } = {}) {
    [message.value, pictures] = [text, given];
    draw();
  }

  function draw() {
    patch(sender, isBusy ? [icon("stop"), "Stop"] : [icon("send"), "Send"]);
    const remove = (index) => fill({ text: message.value, pictures: pictures.toSpliced(index, 1) });
    patch(attached, thumbnails(pictures, remove));
    attachButton.hidden = Boolean(blind());
  }

  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  };
  // Cells that are copied from a spreadsheet come with a picture of themselves.
  message.onpaste = ({ clipboardData: { files, types } }) => {
    if (files.length && !(types.includes("text/plain") && types.includes("text/html"))) attach([...files]);
  };

  function show(busy) {
    isBusy = busy;
    draw();
  }

  return { element, attach, draft, fill, show, focus: () => message.focus() };
}
