// Line icons, on a grid of 16.

import { svg } from "./dom.js";

const PATHS = {
  plus: "M8 3v10M3 8h10",
  close: "M4 4l8 8M12 4l-8 8",
  down: "M4 6l4 4 4-4",
  send: "M8 13V3M3.5 7.5L8 3l4.5 4.5",
  stop: "M4.5 4.5h7v7h-7z",
  code: "M5 4.5L1.5 8 5 11.5M11 4.5L14.5 8 11 11.5",
  copy: "M6 6h7.5v7.5H6zM3.5 10h-1V2.5H10v1",
  upload: "M8 10.5v-8M5 5.5l3-3 3 3M2.5 10v3.5h11V10",
  picture: "M2 3h12v10H2zM2 11l3.5-3.5 3 3 2-2L14 12M10.5 6h.01",
  columns: "M2 3h12v10H2zM8 3v10",
  sliders: "M2 5h12M2 11h12M10.5 3v4M5.5 9v4",
  lock: "M3.5 7.5h9v6h-9zM5.5 7.5V5a2.5 2.5 0 015 0v2.5",
  good: "M2 7h2.5v6.5H2zM4.5 7.5L7.5 2c1.5 0 2 1 1.5 2.5L8.5 6.5H14l-1.5 7h-8",
  bad: "M2 9h2.5V2.5H2zM4.5 8.5l3 5.5c1.5 0 2-1 1.5-2.5l-.5-2H14l-1.5-7h-8",
  edit: "M2.5 13.5l.7-3L11 2.7 13.3 5l-7.8 7.8z",
  theme: "M8 2a6 6 0 100 12A6 6 0 008 2zv12M8 5h5M8 8h6M8 11h5",
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": true }, svg("path", { d: PATHS[name] }));
