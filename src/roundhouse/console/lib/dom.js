// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

import { Idiomorph } from "../vendor/idiomorph.js";

const nodes = (children) => children.flat(Infinity).filter((each) => each || each === 0);

/** `h("a.button", {href, onclick, style: {width}}, ...children)`. Lists are flattened, and what is false left out. */
export const h = (selector, ...rest) => build((tag) => document.createElement(tag || "div"), selector, rest);
export const svg = (selector, ...rest) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);

function build(create, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  const element = create(tag);
  element.handlers = {};
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined || value === null) continue;
    if (name === "key") element.key = value;
    else if (name === "class") classes.push(value);
    else if (name === "style") for (const rule of Object.entries(value)) element.style.setProperty(...rule);
    else if (name.startsWith("on")) element[name] = element.handlers[name] = value;
    else if (name.startsWith("aria-")) element.setAttribute(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.some(Boolean)) element.setAttribute("class", classes.filter(Boolean).join(" "));
  element.append(...nodes(children));
  return element;
}

/**
 * Makes `parent` hold the like of `children`, and keeps the nodes that it can, so that focus, selection, scrolling and
 * open `details` outlast a refresh. An element with a `key` is only ever paired with its own earlier self.
 */
export function patch(parent, ...children) {
  const wanted = h("div", children);
  identify(wanted, "");
  const originals = [];
  const callbacks = {
    beforeNodeMorphed: carryOver,
    beforeAttributeUpdated: (name) => name !== "open" && name !== "style",
    // What is added is a clone, which has no handlers.
    beforeNodeAdded: (node) => void originals.push(node),
    afterNodeAdded(clone) {
      const [copies, sources] = [clone, originals.pop()].map((each) => [each, ...(each.querySelectorAll?.("*") ?? [])]);
      copies.forEach((each, index) => takeHandlers(each, sources[index]));
    },
  };
  Idiomorph.morph(parent, [...wanted.childNodes], { morphStyle: "innerHTML", callbacks });
}

/** Idiomorph pairs by id, which must be unique in the whole tree. */
function identify(parent, scope) {
  for (const child of parent.children) {
    if (child.key !== undefined) child.id = `${scope}/${encodeURIComponent(child.key)}`;
    identify(child, child.key === undefined ? scope : child.id);
  }
}

function takeHandlers(element, { handlers = {} }) {
  for (const name in { ...element.handlers, ...handlers }) element[name] = handlers[name] ?? null;
  element.handlers = handlers;
}

function carryOver(old, next) {
  if (old instanceof Text) {
    if (next.data.startsWith(old.data)) old.appendData(next.data.slice(old.length)); // which keeps a selection
    return;
  }
  // The content security policy refuses a style that is set as an attribute.
  if (old.style.cssText !== next.style.cssText) old.style.cssText = next.style.cssText;
  takeHandlers(old, next);
}
