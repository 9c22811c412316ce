// The Pipelines page.

import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { link } from "../lib/format.js";
import { changed, server } from "../lib/server.js";
import { badge, button, chip, empty, failure, progress, tabs } from "../lib/widgets.js";
import { load } from "../models/changes.js";
import { openSource } from "../models/sources.js";
import { Timings, graphCard } from "./graph.js";
import { traceCard } from "./trace.js";
import { trialPanel } from "./trial.js";

const PADDING = 38; // of a card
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
  runs = [];

  constructor(name) {
    this.trial = trialPanel(name, this.choose);
  }

  choose = (id) => {
    this.chosen = id;
    changed();
  };

  async update({ name, backend, version }) {
    if (version !== this.version) [this.version, this.graph, this.timings] = [version, null, new Timings()];
    // Until it has been loaded, asking for the graph would load it, and a look must not push a model out of memory.
    if (backend) this.timings.add((this.graph = await get(`/admin/pipelines/${name}`)));
    this.runs = (await get(`/admin/runs/${name}`)).runs;
    const chosen = [...this.runs, this.traced?.run].find((run) => run && run.id === this.chosen);
    const run = chosen ?? this.runs[0];
    if (!run || (run.id === this.traced?.run.id && run.began === this.traced.run.began)) return;
    this.traced = { run, trace: await get(`/admin/traces/${name}?${new URLSearchParams({ request: run.id })}`) };
  }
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
    const drawn = seen?.graph && graphCard(seen.graph, seen.timings, head.clientWidth - PADDING);
    if (model) patch(graph, failure(model.error), drawn ?? unloaded(model));
    else patch(graph, welcome());
    seen?.trial.show(model.input);
    if (trial.firstChild !== seen?.trial) trial.replaceChildren(...(seen ? [seen.trial] : []));
    patch(trace, seen && traceCard(model, seen));
  }

  return {
    element: h(".stack", head, graph, trial, trace),
    open: (query) => (asked = query.get("name")),
    load: () => current() && watch(current()).update(current()),
    draw,
  };
}
