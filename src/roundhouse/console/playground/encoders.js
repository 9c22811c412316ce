// Trials of embedding, reranking and classifying.

import { h } from "../lib/dom.js";
import { count, percent, sum } from "../lib/format.js";
import { area, dropZone, field, input } from "../lib/forms.js";
import { readPicture } from "../lib/pictures.js";
import { bar, complain, copyButton, table } from "../lib/widgets.js";

const COMPARED = 12; // texts in the table of similarities
const STRIPES = 96;
const TEXTS = "How do I reset my password?\nI cannot sign in to my account.\nThe parcel arrived two days late.";

const lines = (text = "") => text.split("\n").filter((line) => line.trim());
const dot = (a, b) => sum(a.map((value, index) => value * b[index]));
const cosine = (a, b) => dot(a, b) / Math.sqrt(dot(a, a) * dot(b, b));
const tint = (share, colour = "--hue-0") =>
  ({ background: `color-mix(in srgb, var(${colour}) ${Math.round(100 * Math.max(0, share))}%, transparent)` });

const scored = (text, score, shown) =>
  h(".stack.tight",
    h(".row.apart.scored", h("span.text.excerpt", text), h("b.number", shown)),
    bar(text.slice(0, 200), score, "meter"));

const cut = ({ truncated_tokens: tokens }) =>
  tokens > 0 && h("small.cut", `It is longer than the model reads: ${count(tokens, "token")} of it had no effect.`);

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
  request: ({ model, input }) => ({ path: "/v1/embeddings", body: { model, input: lines(input), truncate: true } }),
  async show(response, { input }) {
    const { data, usage } = await response.json();
    const vectors = data.map((each) => each.embedding);
    const first = vectors.slice(0, COMPARED);
    const alike = (value) => h("td.number.alike", { style: tint(0.5 * value) }, value.toFixed(2));
    const row = (vector, index) => [
      h("td", h("span.muted", `${index + 1} `), h("span.excerpt", input[index]), stripes(vector), cut(data[index])),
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
    return results.map(({ index, relevance_score: score, ...rest }) => h(".stack.tight",
      scored(documents[index], areLogits ? 1 / (1 + Math.exp(-score)) : score, score.toPrecision(3)), cut(rest)));
  },
});

/** A model takes texts or pictures. Until it has said which, both are offered, and a picture goes first. */
export function classify() {
  const text = field("Text", h("textarea", { name: "input", rows: 4 }, "The new timetable is a great improvement."));
  const zone = dropZone("Drop or choose a picture", "PNG, JPEG, WebP or GIF", check, "image/*");
  text.oninput = () => zone.show((zone.file = null));

  function check(file) {
    readPicture(file).catch((error) => {
      zone.show((zone.file = null));
      complain(error);
    });
  }

  return {
    verb: "Classify",
    hint: "The labels will be listed with their scores.",
    fields: [text, zone],
    choose(model) {
      const sees = model?.abilities?.includes("vision");
      [text.hidden, zone.hidden] = [sees === true, sees === false];
    },
    async request({ model, input }) {
      const [path, file] = ["/v1/classify", !zone.hidden && zone.file];
      if (file) return { path, body: { model, input: await readPicture(file) }, about: file.name };
      if (text.hidden || !input) throw new Error(text.hidden ? "Choose a picture first." : "Write a text first.");
      return { path, body: { model, input, truncate: true } };
    },
    async show(response) {
      const [{ scores, entities, ...rest }] = (await response.json()).data;
      const ranked = ({ label, score }) => scored(label, score, percent(score));
      if (scores) return [cut(rest), scores.slice(0, 20).map(ranked)];
      const rows = entities.map((each) => [each.text, each.label, percent(each.score)]);
      const heads = ["Text", "Label", "Score"];
      return [cut(rest), rows.length ? table("Entities", heads, rows) : h("p.hint", "No entity was found.")];
    },
  };
}
