// The loss at each step, under a smoothed line.

import { line, plot, ticks } from "../lib/charts.js";
import { h, svg } from "../lib/dom.js";
import { number, sum } from "../lib/format.js";

/** The mean of each value's neighbours on both sides, so that the line does not lag. */
function smoothed(values) {
  const reach = Math.round(values.length / 40);
  return values.map((_, index) => {
    const near = Math.min(reach, index);
    const window = values.slice(index - near, index + near + 1);
    return sum(window) / window.length;
  });
}

/** `pointed` is the step to read out, and `onPoint` is told of the one under the pointer. */
export function lossChart(steps, pointed, onPoint) {
  const losses = steps.map(({ loss }) => loss);
  const [total, marks] = [Math.max(1, steps.at(-1).total_steps), ticks(Math.max(0, ...losses))];
  const points = (values) => values.map((loss, index) => [steps[index].step / total, Math.max(0, loss) / marks.at(-1)]);
  const [raw, smooth] = [points(losses), points(smoothed(losses))];
  const at = (x, y) => ({ left: `${100 * x}%`, bottom: `${100 * y}%` });
  const shown = pointed === undefined ? steps.length - 1 : Math.max(0, steps.findLastIndex((s) => s.step <= pointed));
  const point = ({ currentTarget, clientX }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    onPoint(Math.round((total * (clientX - left)) / width));
  };
  const label = `The loss went from ${number(losses[0])} to ${number(losses.at(-1))} by step ${steps.at(-1).step}`;
  return h("section.card.stack", { key: "loss", "aria-label": "Training loss" },
    h(".row.apart",
      h("h2", "Training loss"),
      h("small.number", `${number(losses[shown])} at step ${steps[shown].step}`)),
    h(".chart", { role: "img", "aria-label": label, onpointermove: point, onpointerleave: () => onPoint() },
      plot(
        svg("path.grid", { d: marks.map((mark) => line([0, 1].map((x) => [x, mark / marks.at(-1)]))).join("") }),
        svg("path.area", { d: line([[smooth[0][0], 0], ...smooth, [smooth.at(-1)[0], 0]]) }),
        svg("path.faint", { d: line(raw) }),
        svg("path.value", { d: line(smooth) })),
      marks.map((mark) => h("small.y", { style: at(0, mark / marks.at(-1)) }, number(mark))),
      ticks(total).filter((step) => step <= total && Number.isInteger(step))
        .map((step) => h("small.x", { style: at(step / total, 0) }, number(step))),
      h("i.dot", { style: at(...raw[shown]) })));
}
