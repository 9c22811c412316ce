// One job: how far it is, what it has learned, and what became of it.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock, count, duration, link, number, sentence } from "../lib/format.js";
import { confirm } from "../lib/forms.js";
import { changed, find } from "../lib/server.js";
import { badge, bar, button, complain, facts, failure, table } from "../lib/widgets.js";
import { onScreen } from "../lib/wording.js";
import { answersCard, driftCard, fate, gateCard, promote } from "./gate.js";
import { PICTURES } from "./history.js";
import { lossChart } from "./loss.js";

const NOTES = 200;
const isOpen = ({ status }) => ["queued", "running", "paused"].includes(status);
const shareDone = ({ phase, progress }) => (phase === "training" ? progress?.step / progress?.total_steps : NaN);

export function standing(job) {
  const share = shareDone(job);
  if (share >= 0) return badge("running", `${Math.floor(100 * share)}%`);
  if (job.status !== "succeeded" || !job.gate) return badge(job.status);
  const words = { serving: "serving", trial: "on trial", kept: "not promoted", replaced: "replaced" };
  return badge(["serving", "trial"].includes(fate(job)) ? "ready" : "idle", words[fate(job)]);
}

function cancel({ id, name }) {
  const act = () => call("POST", `/admin/jobs/${id}/cancel`).finally(changed);
  confirm(`Stop training ${name}?`, "What it has learned so far will not be served.", "Stop it", act, "danger");
}

function pausing({ id, status }) {
  const [action, text] = status === "paused" ? ["resume", "Resume"] : ["pause", "Pause"];
  const act = () => call("POST", `/v1/fine_tuning/jobs/${id}/${action}`).catch(complain).finally(changed);
  return button("quiet", act, text);
}

function remove({ id, name }) {
  const act = async () => {
    await call("DELETE", `/admin/jobs/${id}`);
    location.hash = "#/training";
  };
  const text = "Its record, log and copy of the data go. A version that is being served stays.";
  confirm(`Remove this job of ${name}?`, text, "Remove", act, "danger");
}

function headCard(job) {
  const { name, source, summary, progress, phase, created, finished } = job;
  const about = [
    source && `On ${source}`,
    summary?.examples && count(summary.examples, job.kind === "image" ? "picture" : "example"),
    finished > created && `took ${duration(finished - created)}`,
  ];
  const pace = phase === "training" && progress && [
    `Step ${number(progress.step)} of ${number(progress.total_steps)}`,
    progress.examples_per_second && `${number(progress.examples_per_second)} examples/s`,
    progress.giving_way && "giving way to requests",
    progress.seconds_left >= 1 && `${duration(Math.round(progress.seconds_left))} left`,
  ];
  const joined = (parts) => parts.filter(Boolean).join(" · ");
  const model = job.kind === "image" && find(job.served_as)?.name;
  return h("section.card.stack.tight", { "aria-label": "Job" },
    h(".row.apart",
      h(".row", h("h2", name), standing(job)),
      h(".row",
        model && h("a.button.primary", { href: link("playground", { task: "draw", model }) }, "Draw"),
        job.kind === "image" && job.status === "succeeded" && !model && button("", () => promote(job), "Promote"),
        isOpen(job) && job.kind === "text" && pausing(job),
        isOpen(job) ? button("quiet", () => cancel(job), "Stop") : button("quiet", () => remove(job), "Remove"))),
    h("small", joined(about)),
    isOpen(job) && [
      h(".row.apart", h("span", sentence(phase ?? job.status)), pace && h("small.number", joined(pace))),
      job.status !== "paused" && bar("Progress", shareDone(job)),
    ],
    failure(job.error));
}

function samplesCard({ samples }, { pictures }) {
  const fetched = samples.slice(-PICTURES).filter(({ name }) => pictures.has(name));
  const picture = ({ name, step, prompt }) =>
    h("a", { key: name, href: pictures.get(name), download: name, title: "Download" },
      h("img", { src: pictures.get(name), alt: `${prompt}, at step ${step}` }), h("small", `Step ${number(step)}`));
  const series = ([prompt, group]) => h(".stack.tight", h("p.text.muted", prompt), h(".pictures", group.map(picture)));
  return fetched.length > 0 && h("section.card.stack.samples", { "aria-label": "Samples" },
    h(".row.apart", h("h2", "Samples"), samples.length > PICTURES && h("small", `The latest ${PICTURES}`)),
    [...Map.groupBy(fetched, ({ prompt }) => prompt)].map(series));
}

function recordCard(job, { notes }) {
  const row = ({ created, message }) => [h("td.number.muted", clock(created)), onScreen(message)];
  const rows = notes.slice(-NOTES).map(row).reverse();
  const options = Object.entries({ ...job.options, ...job.summary?.options }).filter(([, value]) => value !== null);
  const shown = options.map(([key, value]) => [key, typeof value === "string" ? value : JSON.stringify(value)]);
  return job.summary && h("section.card.stack.tight.record", { "aria-label": "Record" },
    rows.length > 0 && table("Log", ["Time", "Log"], rows),
    h("details", h("summary", "Settings"), facts({ id: job.id, folder: job.folder, ...Object.fromEntries(shown) })));
}

export function jobView(job, history, redraw) {
  const point = (step) => {
    history.pointed = step;
    redraw();
  };
  const chart = history.steps.length > 0 && lossChart(history.steps, history.pointed, point);
  return [
    headCard(job),
    h(".results", chart, job.gate && gateCard(job)),
    job.gate && answersCard(job),
    job.gate && driftCard(job),
    samplesCard(job, history),
    recordCard(job, history),
  ].map((card) => card && Object.assign(card, { key: `${job.id} ${card.ariaLabel}` }));
}
