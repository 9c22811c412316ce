// The latest requests, and where the time of one of them went.

import { h } from "../lib/dom.js";
import { count, duration, sum } from "../lib/format.js";
import { button } from "../lib/widgets.js";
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
  if (!attempts.length) return h("p.hint", "No op finished for this request.");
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

/** `traced` is `{id, trace}`. */
export function traceCard(runs, traced, choose) {
  const time = (at) => new Date(1000 * at).toLocaleTimeString(undefined, { timeStyle: "medium" });
  const entry = ({ id, began, seconds, failures }) =>
    h("button.quiet", { key: id, title: id, "aria-pressed": id === traced?.id, onclick: () => choose(id) },
      h("span.number", time(began)), failures > 0 && h("span.worse", `${failures} failed`),
      h("span.number", duration(seconds)));
  return h("section.card.stack", { "aria-label": "Trace" },
    h("h2", "Latest requests"),
    runs.length
      ? h(".traces",
        h(".runs", runs.slice(0, RUNS).map(entry)),
        h(".stack", traced && waterfall(traced.id, traced.trace)))
      : h("p.hint", "Once a request has run, this shows where its time went."));
}
