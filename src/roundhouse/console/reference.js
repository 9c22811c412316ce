// The API reference: openapi.json as a page.

import { key } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { themeButton } from "./lib/theme.js";
import { copyButton, empty, failure } from "./lib/widgets.js";

const main = document.getElementById("main");
document.getElementById("tools").append(themeButton());
let schemas;

const resolve = (schema) => (schema.$ref ? schemas[schema.$ref.split("/").pop()] : schema);
const branches = (schema) => (schema.anyOf ?? [schema]).map(resolve).filter((each) => each.type !== "null");
const objects = (schema) => branches(schema).flatMap((each) => (each.items ? objects(each.items) : each));

function kind(schema) {
  const words = branches(schema).map((each) => {
    if (each.enum || "const" in each) return (each.enum ?? [each.const]).map((it) => JSON.stringify(it)).join(" | ");
    return each.items ? `list of ${kind(each.items)}` : (each.type ?? "any");
  });
  return [...new Set(words)].join(" | ");
}

/** Inner objects are drawn when they are opened, since one may hold its own kind. */
function members({ properties, required = [] }) {
  return h("ul.members", Object.entries(properties).map(([name, schema]) => {
    const usual = [undefined, null, ""].includes(schema.default) ? "" : ` = ${JSON.stringify(schema.default)}`;
    const needed = required.includes(name) && h("em", "required");
    const line = [h("code", name), h("span.muted", kind(schema), usual), needed];
    const inner = objects(schema).filter((each) => each.properties);
    const ontoggle = ({ target }) => target.children.length > 1 || target.append(...inner.map(members));
    return h("li", inner.length ? h("details", { ontoggle }, h("summary", line)) : line);
  }));
}

function curl(method, path, type, example, keyed) {
  const url = new URL(`.${path.replace(/{(\w+)}/g, (_, name) => name.toUpperCase())}`, location.href);
  const lines = [`curl ${method === (example ? "POST" : "GET") ? "" : `-X ${method} `}${url}`];
  if (keyed) lines.push('-H "Authorization: Bearer $KEY"');
  if (type === "application/json") lines.push(`--json '${JSON.stringify(example)}'`);
  else if (example) lines.push("-F file=@FILE", ...Object.entries(example).map((pair) => `-F ${pair.join("=")}`));
  return lines.join(" \\\n  ");
}

function route([path, method, { summary, parameters, requestBody, responses, security, operationId }]) {
  const [type, body] = Object.entries(requestBody?.content ?? {})[0] ?? [];
  const command = curl(method, path, type, body?.example, security.length);
  const needs = security.length ? `an ${security[0].key[0]} key, if the server has keys` : "no key";
  const query = parameters.filter((each) => each.in === "query");
  const shapes = body ? objects(body.schema).filter((each) => each.properties) : [];
  return h("details.route", { id: operationId, open: location.hash === `#${operationId}` },
    h("summary", h("b", method), h("code", path), h("span", summary)),
    h(".stack.tight",
      h(".row.apart", h("small", `Needs ${needs}. Answers ${Object.keys(responses["2XX"].content).join(" or ")}.`),
        copyButton("quiet", () => command)),
      h("pre", command),
      query.length > 0 && [h("h3", "Query"), h("ul.members", query.map((each) =>
        h("li", h("code", each.name), h("span.muted", each.description))))],
      shapes.map((shape, index) => [h("h3", index ? "Or" : "Body"), members(shape)])));
}

function show({ info, tags, paths, components }) {
  schemas = components.schemas;
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => [path, method.toUpperCase(), operation]));
  const sections = tags.map(({ name }) => h("section.stack.tight", h("h2", name),
    h(".card.routes", routes.filter(([, , operation]) => operation.tags[0] === name).map(route))));
  const none = empty("No route matches", "Try a part of its path, or the name of a field.");
  const oninput = ({ target }) => {
    for (const section of sections) {
      for (const each of section.querySelectorAll(".route")) {
        each.hidden = !each.textContent.toLowerCase().includes(target.value.trim().toLowerCase());
      }
      section.hidden = !section.querySelector(".route:not([hidden])");
    }
    none.hidden = sections.some((each) => !each.hidden);
  };
  none.hidden = true;
  const search = h("input", { type: "search", placeholder: "Find a route or a field", "aria-label": "Find", oninput });
  const title = h("h1", "API ", h("small", info.version));
  main.replaceChildren(title, h("p.muted", info.description), search, ...sections, none);
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
}

// With the console's key, it also has the modules and pipelines that this key may call.
fetch("openapi.json", { headers: key.get() ? { Authorization: `Bearer ${key.get()}` } : {} })
  .then((answer) => answer.json()).then(show).catch((error) => main.replaceChildren(failure(error)));
