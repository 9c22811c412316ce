// The Models page.

import { sparkline } from "../lib/charts.js";
import { h, patch } from "../lib/dom.js";
import { count, duration, number, sum } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { server } from "../lib/server.js";
import { button, chip, empty, notice, stat } from "../lib/widgets.js";
import { openSource } from "./changes.js";
import { memoryCard, nodeCards } from "./memory.js";
import { modelRow } from "./row.js";
import { loadSides } from "./sides.js";
import { SLOTS, traffic } from "./traffic.js";

const STARTERS = [
  ["Chat", { name: "chat", source: "HuggingFaceTB/SmolLM2-360M-Instruct" }],
  ["Embeddings", { name: "embedder", source: "sentence-transformers/all-MiniLM-L6-v2" }],
  ["Transcription", { name: "whisper", source: "openai/whisper-tiny" }],
];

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

const welcome = () =>
  empty("No models yet", "Add any model from Hugging Face or from a folder. These small ones run well on a CPU:",
    h(".row", STARTERS.map(([text, suggested]) => button("", () => openSource(null, suggested), text))));

const draining = ({ name, version, requests }) =>
  notice("", chip(version), ` of ${name} no longer serves, and is finishing ${count(requests, "request")}.`);

export function modelsPage() {
  const element = h(".stack");
  const opened = new Set();
  const row = (model) =>
    modelRow(model, opened.has(model.name), () => {
      if (!opened.delete(model.name)) opened.add(model.name);
      draw();
    });
  const draw = () =>
    patch(element,
      h(".row.apart", h("h1", "Models"), button("primary", () => openSource(), icon("plus"), "Add a model")),
      overview(),
      nodeCards(),
      server.models.length ? h(".models.card", server.models.map(row)) : welcome(),
      server.draining.filter((each) => each.requests).map(draining));
  return { element, load: loadSides, draw };
}
