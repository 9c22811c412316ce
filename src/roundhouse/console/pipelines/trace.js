// The latest requests, and where the time of one of them went.

import { h } from "../lib/dom.js";
import { clock, count, duration, sum } from "../lib/format.js";
import { check, input } from "../lib/forms.js";
import { button, chip, complain, notice } from "../lib/widgets.js";
import { configure } from "../models/changes.js";
import { STAGES, slices } from "./stages.js";

const [RUNS, ATTEMPTS] = [30, 200];

/** In a Chrome trace of one request, each attempt is a thread and each of its stages an event. */
function attemptsOf({ traceEvents }) {
  const latest = traceEvents.at(-1)?.pid; // a client may have given several requests one id
  const stages = traceEvents.filter(({ ph, pid }) => ph === "X" && pid === latest);
  return [...Map.groupBy(stages, ({ tid }) => tid).values()].map((events) => ({
    op: events[0].cat,
    outcome: events[0].args.outcome,
    start: events[0].ts / 1e6,
    seconds: STAGES.map((stage) => events.find(({ name }) => name === stage).dur / 1e6),
  })).sort((a, b) => a.start - b.start);
}

function save(id, trace) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(trace)], { type: "application/json" }));
  h("a", { href, download: `trace-${id}.json` }).click();
  URL.revokeObjectURL(href);
}

function waterfall(id, trace) {
  const attempts = attemptsOf(trace);
  if (!attempts.length) return h("small", "No op finished for this request.");
  const began = attempts[0].start;
  const whole = Math.max(...attempts.map(({ start, seconds }) => start - began + sum(seconds)));
  const row = ({ op, outcome, start, seconds }) =>
    h("li", { class: outcome !== "ok" && "worse" },
      h("span.clip", { title: op }, op, outcome !== "ok" && ` (${outcome})`),
      h(".track", h(".span", { style: { left: `${(100 * (start - began)) / whole}%` } }, slices(seconds, whole))),
      h("span.number", duration(sum(seconds))));
  return [
    h("ol.waterfall", { "aria-label": "Attempts" }, attempts.slice(0, ATTEMPTS).map(row)),
    h(".row.apart",
      h("small", `${count(attempts.length, "attempt")} in ${duration(whole)}`,
        attempts.length > ATTEMPTS && `. The first ${ATTEMPTS} are shown.`),
      button("quiet", () => save(id, trace), "Save for Perfetto")),
  ];
}

function cause({ op, message, place, input }) {
  return [
    h("h3", op ? `It failed at ${op}` : "It failed"),
    notice("bad", message),
    place && h("small", place),
    input && [h("small", "Its input"), h("pre.wraps", input)],
  ];
}

function ending({ outcome, failures }) {
  if (outcome === "failed") return h("span.worse", "failed");
  return outcome === "cancelled" ? h("span", "cancelled") : failures > 0 && h("span", "retried");
}

/** `traced` is `{run, trace}`. */
export function traceCard(model, { runs, traced, choose }) {
  const entry = (run) =>
    h("button.quiet", { title: run.id, "aria-pressed": run.id === traced?.run.id, onclick: () => choose(run.id) },
      h("span.number", clock(run.began)), ending(run), h("span.number", duration(run.seconds)));
  const onchange = ({ target }) => configure(model, { trace_inputs: target.checked }).catch(complain);
  const keeping = input("trace_inputs", { type: "checkbox", checked: model.settings.trace_inputs, onchange });
  const { id, version, error } = traced?.run ?? {};
  return h("section.card.stack", { "aria-label": "Trace" },
    h(".row.apart", h("h2", "Latest requests"), check("Keep the input of those that fail", keeping)),
    runs.length
      ? h(".traces",
        h(".runs", runs.slice(0, RUNS).map((run) => Object.assign(entry(run), { key: run.began }))),
        traced && h(".stack.tight",
          version !== model.version && h("small", "It was answered by ", chip(version)),
          error && cause(error),
          waterfall(id, traced.trace)))
      : h("p.hint", "Once a request has run, this shows where its time went."));
}
