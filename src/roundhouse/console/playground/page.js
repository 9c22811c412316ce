// The Playground page: a panel for each task.

import { h, patch } from "../lib/dom.js";
import { link } from "../lib/format.js";
import { modelsFor, server } from "../lib/server.js";
import { button, empty, tabs } from "../lib/widgets.js";
import { openSource } from "../models/sources.js";
import { chatPanel } from "./chat.js";
import { callCode } from "./code.js";
import { classify, embed, rerank } from "./encoders.js";
import { draw, speak, transcribe } from "./media.js";
import { trialPanel } from "./trial.js";

// By task: its title, its trial, and a model to begin with.
const TASKS = new Map(Object.entries({
  generate: ["Chat", null, "HuggingFaceTB/SmolLM2-360M-Instruct"],
  embed: ["Embeddings", embed, "sentence-transformers/all-MiniLM-L6-v2"],
  rerank: ["Rerank", rerank, "cross-encoder/ms-marco-MiniLM-L6-v2"],
  classify: ["Classify", classify, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
  transcribe: ["Transcribe", transcribe, "openai/whisper-tiny"],
  speak: ["Speak", speak, "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"],
  draw: ["Images", draw, "stable-diffusion-v1-5/stable-diffusion-v1-5"],
  call: ["Modules", callCode],
}));

function nothingFor(task) {
  const source = TASKS.get(task)[2];
  if (!server.admin) return empty("No model for this key", "Ask the server's admin for one.");
  if (!source) return empty("No module yet", "Add its folder.", button("primary", () => openSource(), "Add it"));
  const add = button("primary", () => openSource(null, { source }), "Add it");
  return empty("No model for this yet", ["One to begin with is ", h("code", source), "."], add);
}

const offered = () => [...TASKS.keys()].filter((task) => server.admin || modelsFor(task).length);

export function playgroundPage() {
  const [head, absent, stage] = [h(".row.apart"), h("div"), h("div")];
  const panels = {};
  let task;
  return {
    element: h(".stack", head, absent, stage),
    open(query) {
      task = [query.get("task"), ...offered()].find((each) => offered().includes(each)) ?? "generate";
      panels[task] ??= task === "generate" ? chatPanel() : trialPanel(task, TASKS.get(task)[1]());
      if (stage.firstChild !== panels[task].element) stage.replaceChildren(panels[task].element);
      panels[task].open(query);
    },
    draw() {
      const entries = offered().map((each) => [TASKS.get(each)[0], link("playground", { task: each }), each === task]);
      patch(head, h("h1", "Playground"), entries.length > 0 && tabs("Tasks", entries));
      panels[task].refresh();
      stage.hidden = !panels[task].picker.value;
      patch(absent, stage.hidden && nothingFor(task));
    },
  };
}
