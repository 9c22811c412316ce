// Asks for the server's key.

import { key } from "./api.js";
import { h } from "./dom.js";
import { field, form, input } from "./forms.js";
import { refresh } from "./server.js";

export function unlockPage(onOpen) {
  async function submit(values) {
    const wrong = (message) => Object.assign(new Error(message), { param: "key" });
    if (!/^[ -~]+$/.test(values.key ?? "")) throw wrong("A key has only plain letters, digits and signs.");
    key.set(values.key);
    try {
      await refresh();
    } catch (error) {
      key.set(null);
      throw error.status === 401 ? wrong("The server does not know this key.") : error;
    }
    onOpen();
  }
  const control = input("key", { type: "password", required: true });
  const hint = ["It is kept until this tab closes. To make one: ", h("code", "roundhouse keys create NAME --admin")];
  const content = [h("h1", "This server needs a key"), field("Key", control, hint)];
  return h(".card.unlock", form(submit, content, h("button.primary", "Unlock")));
}
