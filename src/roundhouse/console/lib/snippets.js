// A request as a curl command or as Python. The key is named, never written out.
//
// A request is `{path, method?, body?, file?, saveAs?}`. With both a body and a file it is a form.

import { address, key, parse } from "./api.js";
import { h, patch } from "./dom.js";
import { dialog } from "./forms.js";
import { icon } from "./icons.js";
import { button, complain, copyButton } from "./widgets.js";

// What the OpenAI client calls a route, and how its answer is shown.
const SDK = {
  "/v1/chat/completions": ["chat.completions", "for chunk in answer:\n" +
    '    print(chunk.choices[0].delta.content or "", end="", flush=True)'],
  "/v1/embeddings": ["embeddings", "for item in answer.data:\n    print(item.embedding)"],
  "/v1/audio/transcriptions": ["audio.transcriptions", "print(answer.text)"],
};
const VARIABLE = "ROUNDHOUSE_API_KEY";

const quoted = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

/** JSON goes in by a here-document, since an argument may not be as long as a picture. */
export function curl({ path, method = "POST", body, file, saveAs }) {
  const verb = method === "HEAD" ? "-I " : method !== (body || file ? "POST" : "GET") ? `-X ${method} ` : "";
  const lines = [`curl ${body?.stream ? "-N " : ""}${verb}${quoted(address(path))}`];
  if (key.get()) lines.push(`-H "Authorization: Bearer $${VARIABLE}"`);
  if (saveAs) lines.push(`-o ${saveAs}`);
  if (file && body) {
    lines.push(`-F ${quoted(`file=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
    lines.push(...Object.entries(body).map((pair) => `--form-string ${quoted(pair.join("="))}`));
  } else if (file) {
    lines.push("-H 'Content-Type: application/octet-stream'", `--data-binary ${quoted(`@./${file.name}`)}`);
  } else if (body) {
    const text = JSON.stringify(body, null, 2);
    lines.push("-H 'Content-Type: application/json'", `--data-binary @- <<'JSON'\n${text}\nJSON`);
  }
  return lines.join(" \\\n  ");
}

function literal(value, indent = "    ") {
  if (value === null || typeof value === "boolean") return { null: "None", true: "True", false: "False" }[value];
  if (typeof value !== "object" || JSON.isRawJSON?.(value)) return JSON.stringify(value);
  const [inner, isList] = [`${indent}    `, Array.isArray(value)];
  const item = ([name, each]) => (isList ? "" : `${literal(name)}: `) + literal(each, inner);
  const items = Object.entries(value).map(item);
  const [open, close] = isList ? "[]" : "{}";
  if (items.join(", ").length < 80) return open + items.join(", ") + close;
  return `${open}\n${items.map((each) => `${inner}${each},\n`).join("")}${indent}${close}`;
}

function python({ path, body, file, saveAs }) {
  const secret = key.get() && `os.environ['${VARIABLE}']`;
  const opened = file && `open(${literal(file.name)}, "rb")`;
  const invoke = (name, values) => `answer = ${name}(\n${values.filter(Boolean).map((v) => `    ${v},\n`).join("")})`;
  const script = (...lines) => [...(secret ? ["import os"] : []), ...lines].join("\n");
  if (path in SDK) {
    const client = `client = OpenAI(base_url=${literal(address("/v1"))}, api_key=${secret || '"none"'})`;
    const values = Object.entries(body).map(([name, value]) => `${name}=${literal(value)}`);
    const asking = invoke(`client.${SDK[path][0]}.create`, [...values, file && `file=${opened}`]);
    return script("from openai import OpenAI", "", client, asking, SDK[path][1]);
  }
  const headers = [
    secret && `"Authorization": f"Bearer {${secret}}"`,
    file && '"Content-Type": "application/octet-stream"',
  ].filter(Boolean);
  const values = [literal(address(path)), headers.length && `headers={${headers.join(", ")}}`];
  const asking = invoke("requests.post", [...values, file ? `data=${opened}` : `json=${literal(body)}`]);
  const ending = saveAs ? `open("${saveAs}", "wb").write(answer.content)` : "print(answer.json())";
  return script("import requests", "", asking, "answer.raise_for_status()", ending);
}

function show(request) {
  const given = parse(JSON.stringify({ body: request.body })); // without what is undefined
  const forms = { curl: curl({ ...request, ...given }), Python: python({ ...request, ...given }) };
  const view = h(".stack");
  const draw = (chosen) => {
    const tab = (name) => h("button", { "aria-pressed": name === chosen, onclick: () => draw(name) }, name);
    patch(view,
      h(".tabs", Object.keys(forms).map(tab)),
      h("pre.wraps", { tabindex: 0 }, forms[chosen]),
      h(".row.end", button("", () => element.close(), "Close"), copyButton("primary", () => forms[chosen])));
  };
  draw("curl");
  const element = dialog("This request as code", () => view, "wide");
}

/** `request` gives the request as it stands, or throws what is missing. */
export function codeButton(request) {
  const pressed = () => Promise.resolve().then(request).then(show, complain);
  return button("quiet", pressed, icon("code"), "Copy as code");
}
