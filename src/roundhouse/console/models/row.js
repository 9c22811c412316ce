// One name: what it is, how it is doing, and what can be done with it.

import { h } from "../lib/dom.js";
import { NONE, ago, count, duration, link, number, size, sum } from "../lib/format.js";
import { server, tasksOf } from "../lib/server.js";
import { badge, button, chip, facts, failure, iconButton, progress, table } from "../lib/widgets.js";
import { load, openBehaviour, openSource, remove, restore, rollBack, splitControls, unload } from "./changes.js";
import { sidesTable } from "./sides.js";
import { traffic } from "./traffic.js";

const figure = (label, value) => h(".figure", h("small", label), h("span.number", value));
const origin = ({ source, adapter }) => (adapter ? `Adapter on ${source}` : source);

function tryLink(model) {
  const [task] = tasksOf(model);
  if (model.engine === "pipeline") return link("pipelines", { name: model.name });
  return task !== "call" && link("playground", { task, model: model.name });
}

function figures(model) {
  const { tokens, requests, latency } = traffic(model.name);
  const [rates, unit] = tasksOf(model)[0] === "generate" ? [tokens, "Tokens/s"] : [requests, "Requests/s"];
  const bytes = model.state === "unloaded" ? 0 : sum(Object.values(model.memory));
  return h(".figures",
    figure("Memory", bytes ? size(bytes) : NONE),
    figure(unit, number(rates.at(-1) || null)),
    figure("Latency", duration(latency)));
}

function actions(model, open, toggle) {
  const { name, state, version } = model;
  const href = version && tryLink(model);
  const act = (change, text, allowed = true) =>
    h("button.quiet", { onclick: () => change(model), disabled: !allowed }, text);
  return h(".actions",
    h("a.button.quiet", { href, class: !href && "absent" }, "Try"),
    act(openSource, "Swap"),
    act(rollBack, "Roll back", model.split || model.history.length),
    state === "ready" ? act(unload, "Unload") : act(load, "Load", version && state !== "loading"),
    iconButton("down", `Details of ${name}`, toggle, { "aria-expanded": open }));
}

function details(model) {
  const { name, history, undone, settings, replicas } = model;
  const worker = ({ node, pid, state, requests }) =>
    h("div", `${pid ? `Process ${pid}` : "A process"}${node && server.cluster ? ` on ${node}` : ""}, ${state}`,
      requests > 0 && `, ${count(requests, "request")}`);
  const compare = ({ version }) => tasksOf(model).includes("generate") &&
    h("a", { href: link("playground", { model: name, beside: `${name}@${version}` }) }, "Compare");
  const earlier = (each) => [
    h("td.number", chip(each.version)), origin(each), h("td.number", ago(each.created)), h("td.number", compare(each)),
  ];
  const restorable = (each) =>
    [...earlier(each).slice(0, -1), h("td.number", button("quiet", () => restore(model, each), "Restore"))];
  const firstToken = traffic(name).firstToken;
  return h(".halves.details",
    facts({
      Source: model.source,
      Adapter: model.adapter,
      Since: model.created && ago(model.created),
      Engine: [model.engine, model.backend].filter(Boolean).join(", "),
      Strategy: [model.strategy, model.reason && `(${model.reason})`].filter(Boolean).join(" "),
      Context: model.context ? count(model.context, "token") : null,
      "System prompt": settings.system && h("span.clip", { title: settings.system }, settings.system),
      "First token": firstToken ? duration(firstToken) : null,
      Workers: replicas.length ? replicas.map(worker) : null,
      Pinned: settings.pinned && "It is never unloaded to make room.",
    }),
    h(".stack.tight",
      history.length
        ? table(`Earlier versions of ${name}`, ["Earlier", "Source", "Made", ""], history.map(earlier))
        : h("small", "No earlier version. After a swap, the old one is kept here to roll back to."),
      undone.length > 0 &&
        table(`Undone versions of ${name}`, ["Undone", "Source", "Made", ""], undone.map(restorable)),
      h(".row.end",
        model.version && tasksOf(model).includes("generate") &&
          button("quiet", () => openBehaviour(model), "Behaviour"),
        button("quiet danger", () => remove(model), "Remove"))));
}

export function modelRow(model, open, toggle) {
  const { name, state, requests } = model;
  const nodes = server.cluster ? [...new Set(model.replicas.map((replica) => replica.node))].filter(Boolean) : [];
  const summary = [origin(model), model.strategy, nodes.length && `on ${nodes.join(", ")}`].filter(Boolean).join(" · ");
  return h("article.model.stack.tight", { key: name, "aria-label": name },
    h(".line",
      h(".who",
        h(".row", h("h2", name), chip(model.version), badge(state), requests > 0 && h("small", `${requests} open`)),
        h("small.clip", { title: summary }, summary)),
      figures(model),
      actions(model, open, toggle)),
    (model.progress || model.changing) && progress(model.progress ?? { task: "Changing" }),
    failure(model.error),
    model.split && [splitControls(model), sidesTable(model)],
    open && details(model));
}
