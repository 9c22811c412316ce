// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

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
 * Makes `parent` hold the like of `children`, and keeps the nodes that it can, so that focus, selection, scrolling,
 * typed text and open `details` outlast a refresh. Nodes are paired by `key`, or else in order.
 */
export function patch(parent, ...children) {
  const spare = Map.groupBy(parent.childNodes, identity);
  for (const group of spare.values()) group.reverse();
  const wanted = nodes(children).map((child) => {
    const next = child instanceof Node ? child : new Text(child);
    const old = spare.get(identity(next))?.pop();
    return old ? update(old, next) : next;
  });
  for (const group of spare.values()) for (const old of group) old.remove();
  let place = parent.firstChild;
  for (const node of wanted) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

const identity = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.key}`;

function update(old, next) {
  if (old instanceof Text) {
    if (next.data.startsWith(old.data)) old.appendData(next.data.slice(old.length)); // which keeps a selection
    else old.data = next.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (name === "open" || old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the content security policy refuses the attribute
    else old.setAttribute(name, value);
  }
  for (const name in { ...old.handlers, ...next.handlers }) old[name] = next.handlers[name] ?? null;
  old.handlers = next.handlers;
  patch(old, [...next.childNodes]);
  return old;
}
