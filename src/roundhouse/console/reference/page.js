// The API reference: openapi.json as a page.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { refresh } from "../lib/server.js";
import { themeButton } from "../lib/theme.js";
import { empty, failure } from "../lib/widgets.js";
import { sender } from "./sender.js";

const main = document.getElementById("main");
document.getElementById("tools").append(themeButton());
let schemas, wanted = "";

const resolve = (schema) => (schema.$ref ? schemas[schema.$ref.split("/").pop()] : schema);
const branches = (schema) =>
  (schema.anyOf ?? schema.oneOf ?? [schema]).map(resolve).filter((each) => each.type !== "null");
const objects = (schema) => branches(schema).flatMap((each) => (each.items ? objects(each.items) : each));

function kind(schema) {
  const words = branches(schema).map((each) => {
    if (each.enum || "const" in each) return (each.enum ?? [each.const]).map((it) => JSON.stringify(it)).join(" | ");
    return each.items ? `list of ${kind(each.items)}` : (each.type ?? "any");
  });
  return [...new Set(words)].join(" | ");
}

/** The paths of its fields, however deep, that have this text in their name. */
function search(schema, text, above = []) {
  const inner = objects(schema).filter((each) => each.properties && !above.includes(each));
  return inner.flatMap((each) => Object.entries(each.properties).flatMap(([name, member]) => [
    ...(name.toLowerCase().includes(text) ? [name] : []),
    ...search(member, text, [...above, each]).map((path) => `${name}.${path}`),
  ]));
}

/** Inner objects are drawn when they are opened, since one may hold its own kind. */
function members({ properties, required = [] }) {
  return h("ul.members", Object.entries(properties).map(([name, schema]) => {
    const usual = [undefined, null, ""].includes(schema.default) ? "" : ` = ${JSON.stringify(schema.default)}`;
    const needed = required.includes(name) && h("em", "required");
    const line = [h("code", name), h("span.muted", kind(schema), usual), needed];
    const inner = objects(schema).filter((each) => each.properties);
    const ontoggle = ({ target }) => {
      if (target.children.length === 1) target.append(...inner.map(members));
      reveal(target);
    };
    const item = h("li", inner.length ? h("details", { ontoggle }, h("summary", line)) : line);
    return Object.assign(item, { field: name, schema });
  }));
}

/** Marks the fields that are looked for, and opens the way to them. */
function reveal(scope) {
  for (const item of scope.querySelectorAll(".members > li")) {
    item.classList.toggle("found", Boolean(wanted && item.field?.toLowerCase().includes(wanted)));
    const isFar = item.parentElement.closest(".members .members .members .members");
    if (wanted && !isFar && item.schema && search(item.schema, wanted).length) item.firstChild.open = true;
  }
}

function about(path, method, operation) {
  const { requestBody, responses, security } = operation;
  const [body] = Object.values(requestBody?.content ?? {});
  const needs = security.length ? `an ${security[0].key[0]} key, if the server has keys` : "no key";
  const shapes = body ? objects(body.schema).filter((each) => each.properties) : [];
  const { content } = responses["2XX"];
  const example = content["application/json"]?.example;
  return h(".stack.tight",
    h("small", `Needs ${needs}. Answers ${Object.keys(content).join(" or ")}.`),
    sender(path, method, operation),
    shapes.map((shape, index) => [h("h3", index ? "Or" : "Body"), members(shape)]),
    example && [h("h3", "An answer"), h("pre.wraps.example", { tabindex: 0 }, JSON.stringify(example, null, 2))]);
}

function route([path, method, operation]) {
  const { summary, operationId, parameters, requestBody, responses } = operation;
  const [body] = Object.values(requestBody?.content ?? {});
  const [hits, answer] = [h("small.hits"), JSON.stringify(responses["2XX"].content["application/json"]?.example ?? {})];
  const words = [method, path, summary, ...parameters.map(({ name }) => name), ...(answer.match(/\w+(?=":)/g) ?? [])];
  const ontoggle = () => {
    if (element.children.length === 1) element.append(about(path, method, operation));
    reveal(element);
  };
  const element = h("details.route", { id: operationId, open: location.hash === `#${operationId}`, ontoggle },
    h("summary", h("b", method), h("code", path), h("span", summary, hits)));
  element.filter = () => {
    const found = wanted && body ? [...new Set(search(body.schema, wanted))] : [];
    hits.textContent = found.slice(0, 3).join(", ");
    element.hidden = !(found.length || words.join(" ").toLowerCase().includes(wanted));
    reveal(element);
  };
  return element;
}

function show({ info, tags, paths, components }) {
  schemas = components.schemas;
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => [path, method.toUpperCase(), operation]));
  const sections = tags.map(({ name }) => h("section.stack.tight", h("h2", name),
    h(".card.routes", routes.filter(([, , operation]) => operation.tags[0] === name).map(route))));
  const none = empty("No route matches", "Try a part of its path, or the name of a field.");
  const oninput = ({ target }) => {
    wanted = target.value.trim().toLowerCase();
    for (const section of sections) {
      for (const each of section.querySelectorAll(".route")) each.filter();
      section.hidden = !section.querySelector(".route:not([hidden])");
    }
    none.hidden = sections.some((each) => !each.hidden);
  };
  none.hidden = true;
  const finder = h("input", { type: "search", placeholder: "Find a route or a field", "aria-label": "Find", oninput });
  const title = h("h1", "API ", h("small", info.version));
  main.replaceChildren(title, h("p.muted", info.description), finder, ...sections, none);
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
}

// With the console's key, it also has the modules and pipelines that this key may call. Without one that the server
// needs, the examples keep their made-up names.
Promise.all([get("/openapi.json"), refresh().catch(() => null)])
  .then(([description]) => show(description), (error) => main.replaceChildren(failure(error)));
