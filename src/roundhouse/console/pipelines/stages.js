// The stages of an op's call, which have the same colours in the graph and in a trace.

import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { hue, legend } from "../lib/widgets.js";

const COLOURS = { wait: hue(1), preprocess: hue(2), process: hue(0), postprocess: hue(5), handover: "var(--edge)" };
export const STAGES = Object.keys(COLOURS);

export const stagesLegend = () => legend(Object.entries(COLOURS));

/** For each stage, a slice as wide as its share of `whole` seconds. */
export const slices = (seconds, whole) =>
  STAGES.map((stage, index) => {
    const style = { width: `${(100 * seconds[index]) / (whole || 1)}%`, "--hue": COLOURS[stage] };
    return h("i", { style, title: `${stage}: ${duration(seconds[index])}` });
  });
