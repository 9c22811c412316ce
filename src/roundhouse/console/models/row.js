// One name: what it is, how it is doing, and what can be done with it.

import { h } from "../lib/dom.js";
import { NONE, duration, link, number, size, sum } from "../lib/format.js";
import { server, tasksOf } from "../lib/server.js";
import { badge, chip, failure, iconButton, progress } from "../lib/widgets.js";
import { cancel, load, rollBack, splitControls, unload } from "./changes.js";
import { details, origin } from "./details.js";
import { sidesTable } from "./sides.js";
import { openSource } from "./sources.js";
import { traffic } from "./traffic.js";

const figure = (label, value) => h(".figure", h("small", label), h("span.number", value));

function tryLink(model) {
  const [task] = tasksOf(model);
  if (model.engine === "pipeline") return link("pipelines", { name: model.name });
  return link("playground", { task, model: model.name });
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
    model.cancellable ? act(cancel, "Cancel") : act(openSource, "Swap"),
    act(rollBack, "Roll back", model.split || model.history.length),
    state === "ready" ? act(unload, "Unload") : act(load, "Load", version && state !== "loading"),
    iconButton("down", `Details of ${name}`, toggle, { "aria-expanded": open }));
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
