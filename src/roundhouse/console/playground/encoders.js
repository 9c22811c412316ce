// Trials of embedding, reranking and classifying.

import { h } from "../lib/dom.js";
import { count, percent, sum } from "../lib/format.js";
import { area, dataUri, dropZone, field, input } from "../lib/forms.js";
import { bar, copyButton, table } from "../lib/widgets.js";

const COMPARED = 12; // texts in the table of similarities
const STRIPES = 96;
const TEXTS = "How do I reset my password?\nI cannot sign in to my account.\nThe parcel arrived two days late.";

const lines = (text = "") => text.split("\n").filter((line) => line.trim());
const dot = (a, b) => sum(a.map((value, index) => value * b[index]));
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
const tint = (share, colour = "--hue-0") =>
  ({ background: `color-mix(in srgb, var(${colour}) ${Math.round(100 * Math.max(0, share))}%, transparent)` });

const scored = (text, score, shown) =>
  h(".stack.tight", h(".row.apart.scored", h("span.text", text), h("b.number", shown)), bar(text, score, "meter"));

function stripes(vector) {
  const first = vector.slice(0, STRIPES);
  const top = Math.max(...first.map(Math.abs));
  const stripe = (value) => h("i", { style: tint(Math.abs(value) / top, value < 0 ? "--hue-1" : "--hue-0") });
  return h(".stripes", { title: `The first ${first.length} dimensions` }, first.map(stripe));
}

export const embed = () => ({
  verb: "Embed",
  hint: "Each line becomes a vector. The table will show how alike each pair is.",
  fields: field("Texts", area("input", 7, TEXTS), "One on each line."),
  request: ({ model, input }) => ({ path: "/v1/embeddings", body: { model, input: lines(input) } }),
  async show(response, { input }) {
    const { data, usage } = await response.json();
    const vectors = data.map((each) => each.embedding);
    const first = vectors.slice(0, COMPARED);
    const alike = (value) => h("td.number.alike", { style: tint(0.5 * value) }, value.toFixed(2));
    const row = (vector, index) => [
      h("td", h("span.muted", `${index + 1} `), input[index], stripes(vector)),
      ...first.map((each) => alike(cosine(vector, each))),
    ];
    const summary = `${count(vectors.length, "vector")} of ${count(vectors[0].length, "dimension")}`;
    return [
      h(".row.apart", h("h2", summary), copyButton("quiet", () => JSON.stringify(vectors))),
      table("Cosine similarity", ["Cosine similarity", ...first.map((_, index) => index + 1)], first.map(row)),
      h("small", count(usage.prompt_tokens, "token"), data.length > COMPARED && `. The first ${COMPARED} are shown.`),
    ];
  },
});

export const rerank = () => ({
  verb: "Rerank",
  hint: "The documents will be listed with the most relevant first.",
  fields: [
    field("Query", input("query", { required: true, value: "My delivery is delayed" })),
    field("Documents", area("documents", 7, TEXTS), "One on each line."),
  ],
  request: ({ documents, ...body }) => ({ path: "/v1/rerank", body: { ...body, documents: lines(documents) } }),
  async show(response, { documents }) {
    const { results } = await response.json();
    const areLogits = results.some(({ relevance_score: score }) => score < 0 || score > 1);
    return results.map(({ index, relevance_score: score }) =>
      scored(documents[index], areLogits ? 1 / (1 + Math.exp(-score)) : score, score.toPrecision(3)));
  },
});

export function classify() {
  const text = h("textarea", { name: "input", rows: 4 }, "The new timetable is a great improvement.");
  const hint = "For a model that classifies pictures";
  const zone = dropZone("Drop or choose a picture", hint, () => (text.value = ""), "image/*");
  text.oninput = () => zone.show((zone.file = null));
  return {
    verb: "Classify",
    hint: "The labels will be listed with their scores.",
    fields: [field("Text", text), zone],
    request: async ({ model, input }) =>
      ({ path: "/v1/classify", body: { model, input: zone.file ? await dataUri(zone.file) : input } }),
    async show(response) {
      const [{ scores, entities }] = (await response.json()).data;
      if (scores) return scores.slice(0, 20).map(({ label, score }) => scored(label, score, percent(score)));
      const rows = entities.map((each) => [each.text, each.label, percent(each.score)]);
      return rows.length ? table("Entities", ["Text", "Label", "Score"], rows) : h("p.hint", "No entity was found.");
    },
  };
}
