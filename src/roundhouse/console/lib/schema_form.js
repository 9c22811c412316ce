// The input of a module or a pipeline: a field for each property of its JSON schema, or else one box of JSON.

import { parse } from "./api.js";
import { h } from "./dom.js";
import { field, input, numeric, parseJson, parseObject } from "./forms.js";

const DEPTH = 3; // of objects that get fields of their own

function resolve(schema, root) {
  const branches = schema.anyOf?.filter((each) => each.type !== "null");
  if (branches?.length === 1) return { ...resolve(branches[0], root), ...schema };
  return schema.$ref ? { ...root.$defs[schema.$ref.split("/").pop()], ...schema } : schema;
}

function json(name, text, mayBeText) {
  try {
    return parseJson(name, text);
  } catch (error) {
    if (mayBeText) return text;
    throw error;
  }
}

const toNumber = (text) => (/^-?[1-9]\d*$/.test(text) ? parse(text) : Number(text));

/** A control, how its text becomes a value, and what to say of it. */
function control(name, schema) {
  const placeholder = schema.default == null ? null : String(schema.default);
  const choices = schema.enum ?? (schema.type === "boolean" && [true, false]);
  if (choices) {
    const options = choices.map((each, value) => h("option", { value }, String(each)));
    return [h("select", { name }, h("option", { value: "" }, placeholder), options), (index) => choices[index]];
  }
  if (["integer", "number"].includes(schema.type)) return [numeric(name, { placeholder }), toNumber];
  if (schema.type === "string") return [input(name, { placeholder }), String];
  const area = h("textarea.mono", { name, rows: 2, spellcheck: "false", placeholder });
  const hint = { array: "A JSON list.", object: "A JSON object." }[schema.type];
  return [area, (text) => json(name, text, !hint), hint ?? "Text or JSON."];
}

/** The elements for an object, and the function that reads them. What is left empty is not sent. */
function group(schema, root, path = []) {
  const parts = Object.entries(schema.properties).map(([key, given]) => {
    const [own, needed] = [resolve(given, root), schema.required?.includes(key)];
    if (own.properties && path.length < DEPTH) {
      const [elements, read] = group(own, root, [...path, key]);
      const value = () => (needed || Object.keys(read()).length ? read() : undefined);
      return [key, h("fieldset.stack", h("legend", key), elements), value];
    }
    const [element, convert, hint] = control([...path, key].join("."), own);
    const help = [own.description, hint, needed && "Required."].filter(Boolean).join(" ");
    return [key, field(key, element, help), () => (element.value ? convert(element.value) : undefined)];
  });
  const values = () => parts.map(([key, , read]) => [key, read()]).filter(([, value]) => value !== undefined);
  return [parts.map(([, element]) => element), () => Object.fromEntries(values())];
}

/** `show(schema)` keeps what has been typed unless the schema is another. */
export function inputFields(example) {
  const text = h("textarea.mono", { name: "input", rows: 4, spellcheck: "false" }, example);
  const plain = [field("Input", text, "A JSON object."), () => parseObject("The input", text.value)];
  const element = h(".stack");
  let shown;
  element.show = (schema) => {
    if (shown === (shown = JSON.stringify(schema ?? null))) return;
    const [fields, read] = Object.keys(schema?.properties ?? {}).length ? group(schema, schema) : plain;
    element.replaceChildren(...[fields].flat());
    element.read = read;
  };
  element.show(null);
  return element;
}
