// Chooses a model, or one version of it.

import { h } from "../lib/dom.js";
import { ago, percent } from "../lib/format.js";
import { offer } from "../lib/forms.js";
import { modelsFor } from "../lib/server.js";

function choices({ name, version, split, history }) {
  const exact = (each, note) => [`${name}@${each}`, `${name}@${each} (${note})`];
  return [
    [name],
    ...(split ? [exact(version, percent(1 - split.weight)), exact(split.version, "on trial")] : []),
    ...history.map((each) => exact(each.version, `earlier, ${ago(each.created)}`)),
  ];
}

export function picker(task, label = "Model") {
  // First those that are made for the task, then those that have yet to say, then those that can also do it.
  const rank = ({ engine, tasks }) => (engine === "pipeline" ? 3 : !tasks ? 1 : tasks[0] === task ? 0 : 2);
  const select = h("select", { "aria-label": label });
  select.refresh = (chosen) =>
    offer(select, modelsFor(task).sort((a, b) => rank(a) - rank(b)).flatMap(choices), chosen ?? undefined);
  return select;
}
