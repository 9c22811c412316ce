// Line charts. They stretch to their box, so their labels are ordinary text beside them.

import { h, svg } from "./dom.js";

/** Points run from 0 to 1, with y upwards. */
export const line = (points) =>
  points.map(([x, y], index) => `${index ? "L" : "M"}${(100 * x).toFixed(2)} ${(100 - 100 * y).toFixed(2)}`).join("");

export const plot = (...paths) =>
  svg("svg.plot", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, paths);

/** The newest of up to `slots` values is at the right. */
export function sparkline(values, slots) {
  const top = Math.max(...values) || 1;
  const points = values.map((value, index) => [1 - (values.length - 1 - index) / (slots - 1), value / top]);
  const area = () => line([[points[0][0], 0], ...points, [1, 0]]);
  const drawn = values.some(Boolean) && [svg("path.area", { d: area() }), svg("path.value", { d: line(points) })];
  return h(".sparkline", plot(svg("path.grid", { d: "M0 100H100" }), drawn));
}

/** Round numbers from 0 to at least `most`. */
export function ticks(most) {
  const power = 10 ** Math.floor(Math.log10((most ||= 1) / 4));
  const step = [1, 2, 5, 10].map((each) => each * power).find((each) => most / each <= 5);
  return Array.from({ length: Math.ceil(most / step) + 1 }, (_, index) => Number((index * step).toPrecision(6)));
}
