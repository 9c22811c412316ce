// A pipeline's ops, with how long each takes.

import { Counters } from "../lib/counters.js";
import { h, svg } from "../lib/dom.js";
import { count, duration, number, sum } from "../lib/format.js";
import { layOut } from "./layout.js";
import { STAGES, slices, stagesLegend } from "./stages.js";

const attempts = (op) => sum(Object.values(op.calls));

/** The server's means reach back to its start. These are of the last minute, if there was a call in it. */
export class Timings {
  #counters = new Counters();

  add({ ops }) {
    const totals = (op) => [
      [`calls ${op.name}`, attempts(op)],
      // In whole microseconds, lest the rounding of a mean look like a counter that shrank.
      ...STAGES.map((stage) => [`${stage} ${op.name}`, Math.round(1e6 * op.mean_seconds[stage] * attempts(op))]),
    ];
    this.#counters.add(new Map(ops.flatMap(totals)));
  }

  of = ({ name }) => STAGES.map((stage) => this.#counters.mean(`${stage} ${name}`, `calls ${name}`) / 1e6 || 0);
}

function nature({ kind, models, remote, concurrency, batch_size: batch, map, conditional }) {
  if (kind === "read") return "the request";
  return [
    remote ? "remote" : kind === "model" ? `asks ${models.join(", ")}` : kind,
    kind !== "model" && concurrency > 1 && `×${concurrency}`,
    batch > 1 && `batch ${batch}`,
    map && `each of ${map}`,
    conditional && "optional",
  ].filter(Boolean).join(" · ");
}

function activity(op) {
  const failed = attempts(op) - (op.calls.ok ?? 0);
  const busy = [op.running && `${op.running} running`, op.waiting && `${number(op.waiting)} queued`].filter(Boolean);
  const ills = [failed && `${number(failed)} failed`, op.stuck && `${op.stuck} stuck`].filter(Boolean);
  return h("small.clip",
    busy.join(", ") || count(attempts(op), "call"),
    ills.map((ill) => h("span.worse", `, ${ill}`)));
}

const box = ({ x = 0, y = 0, width, height }) =>
  ({ "--x": `${x}px`, "--y": `${y}px`, "--width": `${width}px`, "--height": `${height}px` });

/** With no `room` for a drawing, it is a list in which each op names its inputs. */
export function graphCard({ ops }, timings, room) {
  const drawing = layOut(ops, room);
  const slowest = Math.max(...ops.map((op) => sum(timings.of(op))));
  const node = (op) => {
    const seconds = timings.of(op);
    const after = op.inputs.length ? `after ${op.inputs.join(", ")}` : "";
    const look = op.kind === "read" ? "read" : op.running > 0 && "running";
    const [label, style] = [after ? `${op.name}, ${after}` : op.name, drawing && box(drawing.places.get(op.name))];
    return h("li.op", { key: op.name, class: look, style, "aria-label": label },
      h(".title", h("b", op.name), attempts(op) > 0 && h("span.number", duration(sum(seconds)))),
      !drawing && after && h("small", after),
      h("small.clip", { title: nature(op) }, nature(op)),
      op.kind !== "read" && [activity(op), h(".bar", slices(seconds, slowest))]);
  };
  const { width, height, edges } = drawing ?? {};
  return h("section.card.stack", { "aria-label": "Graph" },
    h(".graph", { class: drawing && "drawn", style: drawing && box({ width, height }) },
      drawing && svg("svg", { width, height, "aria-hidden": true }, edges.map((d) => svg("path", { d }))),
      h("ul", ops.map(node))),
    h(".row.apart", stagesLegend(), h("small", "Mean time of a call")));
}
