// The form by which the API reference sends a route's example, with a name that this server has.

import { formOf, pretty, request } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { confirm, dropZone, field, form, input, parseJson, read } from "../lib/forms.js";
import { resultCard } from "../lib/result.js";
import { modelsFor, server } from "../lib/server.js";
import { curl } from "../lib/snippets.js";
import { complain, copyButton, excerpt, notice } from "../lib/widgets.js";

// The names in the examples, and what each stands for.
const TASKS = new Map(Object.entries({
  chat: "generate", coder: "generate", embedder: "embed", reranker: "rerank", sst2: "classify", whisper: "transcribe",
  voice: "speak", painter: "draw",
}));
const NAMING = ["model", "name", "base", "from", "source", "models"];

function served(task) {
  const models = modelsFor(task).filter(({ engine }) => engine !== "pipeline");
  return (models.find(({ tasks }) => tasks?.[0] === task) ?? modelsFor(task)[0])?.name;
}

function nameInPath(path) {
  if (/^\/(modules|predict)\//.test(path)) return served("call");
  if (/pipelines|runs|traces/.test(path)) return server.models.find(({ engine }) => engine === "pipeline")?.name;
  return /models|history|split/.test(path) ? server.models[0]?.name : undefined;
}

function withServed(example, lacking) {
  const swap = (name) => {
    if (Array.isArray(name)) return name.map(swap);
    if (TASKS.has(name) && !served(TASKS.get(name))) lacking.push(name);
    return (TASKS.has(name) && served(TASKS.get(name))) || name;
  };
  const entries = Object.entries(example).map(([key, value]) => [key, NAMING.includes(key) ? swap(value) : value]);
  return Object.fromEntries(entries);
}

async function answerView(response) {
  const type = response.headers.get("Content-Type") ?? "";
  const status = h("b", { class: response.ok ? "better" : "worse" }, `${response.status} ${response.statusText}`);
  const media = { audio: "audio", image: "img" }[type.split("/")[0]];
  if (media) return [status, h(media, { controls: true, src: URL.createObjectURL(await response.blob()) })];
  const text = await response.text();
  return [status, excerpt(text && type === "application/json" ? pretty(text) : text)];
}

export function sender(template, method, { parameters, requestBody, summary, security }) {
  const [type, { example } = {}] = Object.entries(requestBody?.content ?? {})[0] ?? [];
  const lacking = [];
  const text = example && JSON.stringify(withServed(example, lacking), null, 2);
  const editor = text && h("textarea.mono", { name: "body", rows: Math.min(14, text.split("\n").length) }, text);
  const zone = type === "multipart/form-data" && dropZone("Drop or choose the file", "");
  const fields = parameters.filter(({ name }) => !name.includes("[")).map(({ name, required, description }) => {
    const value = required && ["name", "module"].includes(name) ? nameInPath(template) : undefined;
    return field(name, input(`${required ? "path" : "query"} ${name}`, { required, value }), description);
  });
  const [command, result] = [h("pre.command"), resultCard("Answer", "")];

  function asked() {
    const values = read(element);
    const given = (name) => values[`path ${name}`]?.split("/").map(encodeURIComponent).join("/") ?? name.toUpperCase();
    const pairs = Object.entries(values).filter(([name]) => name.startsWith("query "));
    const query = new URLSearchParams(pairs.map(([name, value]) => [name.slice("query ".length), value]));
    const path = template.replace(/{(\w+)}/g, (_, name) => given(name)) + (pairs.length ? `?${query}` : "");
    const file = zone && (zone.file ?? { name: "FILE" });
    return { method, path, file, body: editor ? parseJson("The request", editor.value) : undefined };
  }

  function sendIt({ path, body, file }) {
    result.element.hidden = false;
    return result.run(element, `${method} ${path}`, async (signal) => {
      const response = await request(method, path, file ? formOf({ ...body, file }) : body, { signal });
      return { response, shown: await answerView(response) };
    });
  }

  /** What changes the server is asked about first, since the example now names something real. */
  function submit() {
    if (zone && !zone.file) throw new Error("Choose a file first.");
    const now = asked();
    const onlyReads = ["GET", "HEAD"].includes(method) && !template.includes("terminate");
    if (onlyReads || (method === "POST" && security[0]?.key[0] === "inference")) return sendIt(now);
    confirm(`Send ${method} ${now.path}?`, [summary, " This is done to the running server."], "Send", async () => {
      sendIt(now).catch(complain);
    });
  }

  function showCommand() {
    try {
      patch(command, curl(asked()));
    } catch {
      // It stays as it was while the request is half typed.
    }
  }

  const element = form(submit, [
    lacking.length > 0 && notice("warn", `This server has no model that could stand for “${lacking[0]}”.`),
    fields.length > 0 && h(".fields", fields),
    zone,
    editor && field("Request", editor),
    h("details", h("summary", "As curl"), command),
  ], h(".row", h("button.primary", "Send"), result.stop, copyButton("quiet", () => command.textContent)));
  element.oninput = element.onchange = showCommand;
  result.element.hidden = true;
  showCommand();
  return [element, result.element];
}
