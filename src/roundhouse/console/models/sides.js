// How the two sides of each split are doing.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { NONE, duration, number, percent } from "../lib/format.js";
import { server } from "../lib/server.js";
import { chip, table } from "../lib/widgets.js";

let reports = new Map();

/** A split may end between the list of models and this. */
export async function loadSides() {
  const names = server.models.filter(({ split }) => split).map(({ name }) => name);
  const found = await Promise.allSettled(names.map((name) => get(`/admin/split/${name}`)));
  reports = new Map(names.map((name, index) => [name, found[index].value]));
}

export function sidesTable({ name, split }) {
  const report = reports.get(name);
  if (report?.sides[1].version !== split.version) return null;
  const range = (estimate, show) =>
    h("td.number", estimate ? [show(estimate[0]), " ", h("small", estimate.slice(1).map(show).join(" to "))] : NONE);
  const row = ({ version, requests, error_rate, median_seconds, ratings, feedback }, index) => [
    h("td.number", index ? "On trial " : "Present ", chip(version)),
    h("td.number", number(requests)),
    range(error_rate, percent),
    range(median_seconds, duration),
    h("td.number", number(ratings)),
    range(feedback, percent),
  ];
  const heads = ["", "Requests", "Errors", "Median time", "Ratings", "Feedback"];
  return [table(`The two sides of ${name}`, heads, report.sides.map(row)), h("small", report.verdict)];
}
