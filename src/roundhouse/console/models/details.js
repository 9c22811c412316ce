// All else about one name: how it runs, and its history.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, count, duration, link, percent } from "../lib/format.js";
import { server, serving, tasksOf } from "../lib/server.js";
import { button, chip, facts, table } from "../lib/widgets.js";
import { openBehaviour } from "./behaviour.js";
import { remove, restore } from "./changes.js";
import { traffic } from "./traffic.js";

export const origin = ({ source, adapter }) => (adapter ? `Adapter on ${source}` : source);
let histories = new Map();

/** A name may be removed between the list of models and this. */
export async function loadHistories(names) {
  const found = await Promise.allSettled(names.map((name) => get(`/admin/history/${name}`)));
  histories = new Map(names.map((name, index) => [name, found[index].value?.history]));
}

function historyTable(model) {
  const { name } = model;
  const entries = histories.get(name) ?? [];
  const row = (entry) => {
    const { time, version, split, key, reason, kept } = entry;
    const isLatest = entry === entries.find((each) => each.version === version);
    const beside = link("playground", { model: name, beside: `${name}@${version}` });
    const why = [reason, split !== null && `on trial with ${percent(split)}`, key && `by ${key}`];
    return [
      h("td.number", ago(time)),
      h("td", chip(version), " ", why.filter(Boolean).join(", "), h("div", h("small", origin(entry)))),
      h("td.number", isLatest && !serving(model).includes(version) && (kept ? [
        tasksOf(model).includes("generate") && h("a.button.quiet", { href: beside }, "Compare"),
        button("quiet", () => restore(model, version), "Restore"),
      ] : h("small", "Not kept"))),
    ];
  };
  return entries.length > 0 && h(".history", table(`History of ${name}`, ["When", "History", ""], entries.map(row)));
}

function defaults({ sampling, max_tokens: most, thinking, stop }) {
  const values = { ...sampling, "most tokens": most, thinking, stops: stop && JSON.stringify(stop) };
  const given = Object.entries(values).filter(([, value]) => value !== null);
  return given.map(([name, value]) => `${name.replaceAll("_", " ")} ${value}`).join(", ");
}

export function details(model) {
  const { name, settings, replicas } = model;
  const worker = ({ node, pid, state, requests }) =>
    h("div", `${pid ? `Process ${pid}` : "A process"}${node && server.cluster ? ` on ${node}` : ""}, ${state}`,
      requests > 0 && `, ${count(requests, "request")}`);
  const firstToken = traffic(name).firstToken;
  const review = h("a", { href: link("review", { name }) }, "Review");
  return h(".halves.details", { key: "details" },
    facts({
      Source: model.source,
      Adapter: model.adapter,
      Since: model.created && ago(model.created),
      Engine: [model.engine, model.backend].filter(Boolean).join(", "),
      Strategy: [model.strategy, model.reason && `(${model.reason})`].filter(Boolean).join(" "),
      Context: model.context ? count(model.context, "token") : null,
      "System prompt": settings.system && h(".excerpt.text", settings.system),
      Defaults: defaults(settings),
      Recorded: settings.record > 0 && [`${percent(Number(settings.record))} of its conversations. `, review],
      "First token": firstToken ? duration(firstToken) : null,
      Workers: replicas.length ? replicas.map(worker) : null,
      Pinned: settings.pinned && "It is never unloaded to make room.",
    }),
    h(".stack.tight",
      historyTable(model),
      h(".row.end",
        model.version && tasksOf(model).includes("generate") &&
          button("quiet", () => openBehaviour(model), "Behaviour"),
        button("quiet danger", () => remove(model), "Remove"))));
}
