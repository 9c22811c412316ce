// What the console last heard about the server's models.

import { get } from "./api.js";

// For a version that has never been loaded, and so has not said what it is for.
const LIKELY_TASKS = {
  encoder: ["embed", "rerank", "classify"],
  gguf: ["generate", "embed", "rerank"],
  external: ["generate", "embed", "rerank"],
  whisper: ["transcribe"],
  piper: ["speak"],
  image: ["draw"],
  module: ["call"],
  onnx: ["call"],
  paddle: ["call"],
  pipeline: ["call", "generate"],
};

export const server = { admin: true, models: [], memory: {}, nodes: [], draining: [] };

/** An inference key may only list the names that it can ask. */
export async function refresh() {
  try {
    if (server.admin) return void Object.assign(server, await get("/admin/models"));
  } catch (error) {
    if (error.status !== 403) throw error;
  }
  const { data } = await get("/v1/models");
  Object.assign(server, { admin: false, models: data.map((each) => ({ ...each, name: each.id, history: [] })) });
}

/** Has the page redrawn now, not at its next turn. */
export const changed = () => dispatchEvent(new Event("changed"));

export const find = (name) => server.models.find((model) => model.name === name);
export const tasksOf = (model) => (model.tasks?.length ? model.tasks : (LIKELY_TASKS[model.engine] ?? ["generate"]));
export const modelsFor = (task) =>
  server.models.filter((model) => model.engine && tasksOf(model).includes(task));

/** A change sends this as `expect`, so that it is refused if the name is not as the page showed it. */
export const serving = (model) => [model?.version, model?.split?.version].filter(Boolean);

/** What a request can name to reach just this version, if any name still has it. */
export function addressOf(version, preferred) {
  const has = (model) => [model, model.split, ...model.history].some((each) => each?.version === version);
  const serves = (model) => model.version === version && !model.split;
  const models = [find(preferred), ...server.models].filter(Boolean);
  const model = models.find(serves) ?? models.find(has);
  return model && (serves(model) ? model.name : `${model.name}@${version}`);
}
