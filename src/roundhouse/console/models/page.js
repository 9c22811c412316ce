// The Models page.

import { sparkline } from "../lib/charts.js";
import { h, patch } from "../lib/dom.js";
import { count, duration, number, sum } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { changed, find, server } from "../lib/server.js";
import { button, chip, notice, stat } from "../lib/widgets.js";
import { loadHistories } from "./details.js";
import { keysCard, loadKeys } from "./keys.js";
import { memoryCard, nodeCards } from "./memory.js";
import { modelRow } from "./row.js";
import { loadSides } from "./sides.js";
import { openImport, openSource } from "./sources.js";
import { SLOTS, traffic } from "./traffic.js";
import { loadSuggestions, welcome } from "./welcome.js";

function overview() {
  const { tokens, requests, latency, firstToken } = traffic();
  const rate = (label, rates) => h(".card.rate", stat(label, number(rates.at(-1) ?? 0)), sparkline(rates, SLOTS));
  const open = sum(server.models.map((model) => model.requests));
  return h("section.overview", { "aria-label": "Overview" },
    memoryCard(),
    rate("Tokens/s", tokens),
    rate("Requests/s", requests),
    h(".card.rate.latency", stat("Latency", duration(latency)),
      h("small", firstToken > 0 && h("div", `First token in ${duration(firstToken)}`), count(open, "open request"))));
}

const draining = ({ name, version, requests }) =>
  notice("", chip(version), ` of ${name} no longer serves, and is finishing ${count(requests, "request")}.`);

export function modelsPage() {
  const element = h(".stack");
  const opened = new Set();
  const row = (model) =>
    modelRow(model, opened.has(model.name), () => {
      if (!opened.delete(model.name)) opened.add(model.name);
      draw();
      changed();
    });
  const draw = () =>
    patch(element,
      h(".row.apart", h("h1", "Models"),
        h(".row", button("", openImport, "Import"),
          button("primary", () => openSource(), icon("plus"), "Add a model"))),
      overview(),
      nodeCards(),
      server.models.length ? h(".models.card", { key: "models" }, server.models.map(row)) : welcome(),
      server.draining.filter((each) => each.requests).map(draining),
      keysCard());
  const load = () => Promise.all([loadSides(), loadHistories([...opened].filter(find)), loadKeys(), loadSuggestions()]);
  return { element, load, draw };
}
