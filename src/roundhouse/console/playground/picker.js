// Chooses a model, or one version of it. The choice stays, whatever becomes of that model.

import { h } from "../lib/dom.js";
import { ago, percent } from "../lib/format.js";
import { offer } from "../lib/forms.js";
import { changed, find, modelsFor } from "../lib/server.js";
import { notice } from "../lib/widgets.js";
import { onScreen } from "../lib/wording.js";

function choices({ name, version, split, history, state }) {
  const exact = (each, note) => [`${name}@${each}`, `${name}@${each} (${note})`];
  return [
    [name, state === "failed" ? `${name} (failed)` : name],
    ...(split ? [exact(version, percent(1 - split.weight)), exact(split.version, "on trial")] : []),
    ...history.map((each) => exact(each.version, `earlier, ${ago(each.created)}`)),
  ];
}

export function picker(task, label = "Model") {
  // First those that are made for the task, then those that have yet to say, then those that can also do it.
  const rank = ({ engine, tasks }) => (engine === "pipeline" ? 3 : !tasks ? 1 : tasks[0] === task ? 0 : 2);
  const select = h("select", { "aria-label": label, onchange: changed });
  let isGone = false;

  select.model = () => find(select.value.split("@")[0]);
  select.refresh = (chosen) => {
    chosen ||= select.value;
    const offered = modelsFor(task).sort((a, b) => rank(a) - rank(b)).flatMap(choices);
    const [name, version] = chosen.split("@");
    if (version && find(name)?.version === version && !find(name).split) offered.push([chosen]);
    isGone = Boolean(chosen) && !offered.some(([value]) => value === chosen);
    offer(select, isGone ? [[chosen, `${chosen} (not available)`], ...offered] : offered, chosen);
  };
  /** What is wrong with the chosen one. */
  select.trouble = () => {
    const [{ value }, model] = [select, select.model()];
    if (select.hidden || !value) return null;
    if (model?.state === "failed") return notice("warn", `${value} has failed. ${onScreen(model.error ?? "")}`);
    const why = !model || value.includes("@") ? "is not on this server any more" : "cannot do this now";
    return isGone && notice("warn", `${value} ${why}. Choose another model.`);
  };
  return select;
}
