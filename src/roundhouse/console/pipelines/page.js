// The Pipelines page.

import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { link } from "../lib/format.js";
import { changed, server } from "../lib/server.js";
import { badge, button, chip, empty, failure, progress, tabs } from "../lib/widgets.js";
import { load, openSource } from "../models/changes.js";
import { Timings, graphCard } from "./graph.js";
import { traceCard } from "./trace.js";
import { trialPanel } from "./trial.js";

const EXAMPLE = `from roundhouse.pipeline import ModelOp, Pipeline, ReadOp, op

mood = ModelOp("mood", ReadOp(), source="distilbert/distilbert-base-uncased-finetuned-sst-2-english")

@op(mood)
def route(mood):
    return {"urgent": mood["label"] == "NEGATIVE"}

Pipeline("triage", route)`;

const welcome = () =>
  empty("No pipelines yet",
    "A pipeline is a Python file that chains models and code. Save one on the server, then add it.",
    h("pre", { tabindex: 0 }, EXAMPLE), button("primary", () => openSource(), "Add a pipeline"));

function unloaded(model) {
  if (["loading", "ready"].includes(model.state)) return h(".card", progress(model.progress ?? { task: "Loading" }));
  return empty("It is not loaded", "Its graph shows once it has been. A request loads it too.",
    button("", () => load(model), "Load"));
}

/** All that the page knows of one pipeline. The trace follows the newest request until one is chosen. */
class Watch {
  timings = new Timings();
  runs = [];

  constructor(name) {
    this.trial = trialPanel(name, this.choose);
  }

  choose = (id) => {
    this.chosen = id;
    changed();
  };

  async update({ name, tasks, version }) {
    if (version !== this.version) [this.version, this.graph] = [version, null];
    // Until its tasks are known, asking for the graph would load it, and a look must not push a model out of memory.
    if (tasks) this.timings.add((this.graph = await get(`/admin/pipelines/${name}`)));
    this.runs = (await get(`/admin/runs/${name}`)).runs;
    const id = [this.chosen, this.runs[0]?.id].find((id) => id && this.#has(id));
    if (id && id !== this.traced?.id) this.traced = { id, trace: await get(`/admin/traces/${name}?request=${id}`) };
  }

  #has = (id) => (id === this.chosen && id === this.traced?.id) || this.runs.some((run) => run.id === id);
}

export function pipelinesPage() {
  const [head, graph, trial, trace] = [h(".row.apart"), h(".stack"), h("div"), h("div")];
  const watches = new Map();
  let asked;
  const all = () => server.models.filter((model) => model.engine === "pipeline");
  const current = () => all().find((model) => model.name === asked) ?? all()[0];
  const watch = ({ name }) => watches.get(name) ?? watches.set(name, new Watch(name)).get(name);

  function draw() {
    const model = current();
    const seen = model && watch(model);
    const entries = all().map(({ name }) => [name, link("pipelines", { name }), name === model.name]);
    patch(head,
      h(".row", h("h1", model?.name ?? "Pipelines"), model && [chip(model.version), badge(model.state)]),
      entries.length > 1 && tabs("Pipelines", entries));
    if (model) patch(graph, failure(model.error), seen.graph ? graphCard(seen.graph, seen.timings) : unloaded(model));
    else patch(graph, welcome());
    seen?.trial.show(model.input);
    if (trial.firstChild !== seen?.trial) trial.replaceChildren(...(seen ? [seen.trial] : []));
    patch(trace, seen && traceCard(seen.runs, seen.traced, seen.choose));
  }

  return {
    element: h(".stack", head, graph, trial, trace),
    open: (query) => (asked = query.get("name")),
    load: () => current() && watch(current()).update(current()),
    draw,
  };
}
