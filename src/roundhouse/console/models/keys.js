// Who may ask the models, and how much each has.

import { call, get, key } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, number, sum } from "../lib/format.js";
import { ask, check, confirm, dialog, field, input, whole } from "../lib/forms.js";
import { changed } from "../lib/server.js";
import { button, chip, copyButton, table } from "../lib/widgets.js";

const DAYS = 30;
const day = (epochSeconds) => new Date(1000 * epochSeconds).toISOString().slice(0, 10);
let isOpen = false, known, usage = [];

export async function loadKeys() {
  if (!isOpen) return;
  const since = day(Date.now() / 1000 - (DAYS - 1) * 86400);
  [known, { usage }] = await Promise.all([get("/admin/keys"), get(`/admin/usage?since=${since}`)]);
}

function showSecret({ name, key: secret }) {
  dialog(`The key of ${name}`, (close) => [
    h("p", "Copy it now. The server keeps only its hash, so it cannot be shown again."),
    h("pre", secret),
    h(".row.end", button("", close, "Close"), copyButton("primary", () => secret)),
  ]);
}

/** The first key closes the server, so it must be one that this page can go on with. */
function create() {
  const isFirst = !known.required;

  async function submit({ admin = isFirst, models, ...given }) {
    const body = { ...given, role: admin ? "admin" : "inference", models: models?.split(/[\s,;]+/).filter(Boolean) };
    const making = call("POST", "/admin/keys", body);
    if (isFirst) key.arriving = making.then((made) => key.set(made.key), () => null);
    showSecret(await making);
    changed();
  }

  ask("New key", [
    isFirst && h("p", "From the first key on, every request needs one. So this one is an admin's, for you."),
    field("Name", input("name", { required: true, maxlength: 64 }), "Who or what uses it."),
    !isFirst && [
      field("Models", input("models", { placeholder: "All" }), "The only names that it may ask, with commas between."),
      h(".fields",
        field("Requests a minute", whole("rate", "No limit")),
        field("Tokens a day", whole("tokens_per_day", "No limit")),
        field("Last day", input("expires", { type: "date" }))),
      check("It may also manage the server", input("admin", { type: "checkbox" })),
    ],
  ], "Create", submit);
}

function revoke(name) {
  const text = ["Every request with it is refused from now on.", name === known.own && " This page is using it."];
  const act = () => call("DELETE", `/admin/keys/${encodeURIComponent(name)}`).finally(changed);
  confirm(`Revoke ${name}?`, text, "Revoke", act, "danger");
}

function keyRow({ name, role, models, rate, tokens_per_day: quota, expires }) {
  const tokens = (row) => row.prompt_tokens + row.completion_tokens;
  const today = sum(usage.filter((row) => row.key === name && row.day === day(Date.now() / 1000)).map(tokens));
  const limits = [
    rate && `${number(rate)} requests a minute`,
    expires && `${1000 * expires > Date.now() ? "until" : "expired on"} ${day(expires - 1)}`,
  ];
  const isGiven = name.startsWith("("); // at the server's start
  return [
    h("td", h("b", name), " ", role === "admin" && chip("admin")),
    models?.join(", ") ?? "All",
    limits.filter(Boolean).join(", ") || NONE,
    h("td.number", number(today), quota && h("small", ` of ${number(quota)}`)),
    h("td.number", !isGiven && button("quiet danger", () => revoke(name), "Revoke")),
  ];
}

function usageTable() {
  const counts = ["requests", "prompt_tokens", "completion_tokens", "errors"];
  const row = (days) => [
    days[0].key ?? NONE,
    days[0].model ?? NONE,
    ...counts.map((each) => h("td.number", number(sum(days.map((one) => one[each]))))),
  ];
  const rows = [...Map.groupBy(usage, (each) => `${each.key} ${each.model}`)].sort().map(([, days]) => row(days));
  return table("Usage", ["Key", "Model", "Requests", "Prompt tokens", "Answer tokens", "Errors"], rows);
}

export function keysCard() {
  const ontoggle = ({ target }) => changed((isOpen = target.open));
  const heads = ["Key", "Models", "Limits", "Tokens today", ""];
  return h("details.card.keys", { key: "keys", ontoggle }, h("summary", "Keys and usage"), known && h(".stack",
    h(".row.apart",
      h("p.muted", known.required ? "Every request needs a key." : "With no key, anyone on this machine may ask."),
      button("", create, "New key")),
    known.keys.length > 0 && table("Keys", heads, known.keys.map(keyRow)),
    h("h3", `Usage in the last ${DAYS} days`),
    usage.length ? usageTable() : h("small", "No request has been made.")));
}
