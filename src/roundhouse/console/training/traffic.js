// The form for a new job on a name's recorded traffic.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link } from "../lib/format.js";
import { field, form, input, offer } from "../lib/forms.js";
import { modelsFor } from "../lib/server.js";

const METHODS = [["sft", "Corrected and approved answers"], ["dpo", "What corrections prefer (DPO)"]];
const OUTCOMES = new Map([
  ["Serve it", {}],
  ["Send it copies of the requests", { shadow: true }],
  ["Try it on 10% of the users", { split: 0.1 }],
  ["Try it on 50%, and end that by itself", { split: 0.5, auto: true }],
]);

export function trafficPanel() {
  const [source, base, teacher] = ["from", "base", "teacher"].map((name) => h("select", { name }));
  const outcomes = offer(h("select", { name: "outcome" }), [...OUTCOMES.keys()].map((each) => [each]));

  async function submit({ from, base = from, name = from, outcome, ...options }) {
    if (!from) throw new Error("There is no model that chats yet.");
    const body = { from, base, name, options: { ...options, ...OUTCOMES.get(outcome) } };
    location.hash = link("training", { job: (await call("POST", "/admin/jobs", body)).id });
  }

  const settings = form(submit, h(".fields.wide",
    field("Traffic of", source),
    field("Learn", offer(h("select", { name: "method" }), METHODS)),
    field("Since", input("since", { type: "date" })),
    field("Base", base),
    field("Teacher", teacher, "It answers the prompts that nobody has rated."),
    field("Name", input("name", { maxlength: 180, placeholder: "The same" })),
    field("If it is better", outcomes),
  ), h(".row.end", h("button.primary", "Start training")));

  function refresh() {
    const models = modelsFor("generate");
    const listed = (some) => some.map(({ name }) => [name]);
    offer(source, listed(models));
    offer(base, [["", "The same"], ...listed(models.filter(({ engine }) => engine === "text"))]);
    offer(teacher, [["", "None"], ...listed(models)]);
  }

  function choose(name) {
    refresh();
    source.value = name;
  }

  const intro = h("p.muted", "Teach a model from the answers that were rated or corrected in review, or by its users.");
  return { element: h(".stack", intro, h("section.card", { "aria-label": "Settings" }, settings)), refresh, choose };
}
