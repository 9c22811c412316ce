// The Playground page: a panel for each task.

import { h, patch } from "../lib/dom.js";
import { link } from "../lib/format.js";
import { modelsFor, server } from "../lib/server.js";
import { button, empty, tabs } from "../lib/widgets.js";
import { openSource } from "../models/changes.js";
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
  if (!source) return empty("No module yet", ["Serve one with ", h("code", "roundhouse swap NAME FOLDER"), "."]);
  const add = server.admin && button("primary", () => openSource(null, { source }), "Add it");
  return empty("No model for this yet", ["One to begin with is ", h("code", source), "."], add);
}

export function playgroundPage() {
  const [head, absent, stage] = [h(".row.apart"), h("div"), h("div")];
  const panels = {};
  let task;
  return {
    element: h(".stack", head, absent, stage),
    open(query) {
      task = TASKS.has(query.get("task")) ? query.get("task") : "generate";
      panels[task] ??= task === "generate" ? chatPanel() : trialPanel(task, TASKS.get(task)[1]());
      if (stage.firstChild !== panels[task].element) stage.replaceChildren(panels[task].element);
      panels[task].open(query);
    },
    draw() {
      const entries = [...TASKS].map(([each, [title]]) => [title, link("playground", { task: each }), each === task]);
      patch(head, h("h1", "Playground"), tabs("Tasks", entries));
      stage.hidden = !modelsFor(task).length;
      patch(absent, stage.hidden && nothingFor(task));
      panels[task].refresh();
    },
  };
}
