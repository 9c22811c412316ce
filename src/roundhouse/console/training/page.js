// The Training page: the list of jobs, beside one of them or the form for a new one.

import { get } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { ago, link } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { empty, progress, tabs } from "../lib/widgets.js";
import { comparePanel } from "./compare.js";
import { History } from "./history.js";
import { jobView, standing } from "./job.js";
import { picturesPanel } from "./pictures.js";
import { textPanel } from "./text.js";
import { trafficPanel } from "./traffic.js";

const LISTED = 100;

export function trainingPage() {
  const [head, stage, view] = [h(".row.apart"), h(".stack"), h(".stack")];
  const list = h("nav.jobs", { "aria-label": "Jobs" });
  const forms = new Map([
    ["Text", textPanel()],
    ["Traffic", trafficPanel()],
    ["Pictures", picturesPanel()],
    ["Compare", comparePanel()],
  ]);
  let jobs, history, kind = "Text";

  async function load() {
    const asked = history;
    jobs = (await get("/admin/jobs")).jobs.reverse();
    const job = jobs.find(({ id }) => id === asked?.id);
    if (job) await asked.update(job);
    else if (asked) asked.missing = true;
  }

  const current = (job) => (job.id === history?.id ? "page" : null);
  const entry = (job) =>
    h("a", { key: job.id, href: link("training", { job: job.id }), "aria-current": current(job) },
      h("b.clip", job.name),
      h(".row.apart", standing(job), h("small", ago(job.created))));

  function chosen() {
    const job = jobs?.find(({ id }) => id === history.id);
    if (job) return jobView(job, history, draw);
    if (!history.missing) return h(".card", progress({ task: "Looking for the job" }));
    return empty("There is no such job", "It may have been removed.");
  }

  function draw() {
    const kinds = [...forms.keys()].map((each) => [each, link("training", { on: each }), each === kind]);
    patch(head,
      h("h1", "Training"),
      history ? h("a.button.primary", { href: "#/training" }, icon("plus"), "New job") : tabs("Task", kinds));
    patch(list, jobs?.slice(0, LISTED).map(entry), jobs?.length > LISTED && h("small", `The latest ${LISTED} jobs`));
    [list.hidden, view.hidden, stage.hidden] = [!jobs?.length, !history, Boolean(history)];
    patch(view, history && chosen());
    const panel = !history && forms.get(kind);
    if (stage.firstChild !== panel.element) stage.replaceChildren(...(panel ? [panel.element] : []));
    if (panel) panel.refresh();
  }

  return {
    element: h(".stack", head, h(".training", stage, view, list)),
    open(query) {
      if (forms.has(query.get("on"))) kind = query.get("on");
      if (query.has("from")) forms.get((kind = "Traffic")).choose(query.get("from"));
      const id = query.get("job");
      if (id === history?.id) return;
      history?.close();
      history = id && new History(id);
    },
    load,
    draw,
  };
}
