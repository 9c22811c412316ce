// Markdown as elements. HTML stays text, links must be http or https, and no picture is fetched.
//
// The elements are built from markdown-it's tokens, so that no string is ever parsed as markup.

import MarkdownIt from "../vendor/markdown-it.js";
import { h } from "./dom.js";
import { copyButton } from "./widgets.js";

const CHARACTERS = 100_000; // past which an answer is shown as it is
const DEPTH = 20; // of quotes, lists and emphasis, likewise

const parser = new MarkdownIt({ linkify: true, maxNesting: DEPTH + 4 });
parser.validateLink = (address) => /^https?:\/\//i.test(address);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // or setup.py would be a link

const anchor = (href, ...text) => h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);

function listing({ info, content }) {
  const code = content.replace(/\n$/, "");
  const head = h(".row.apart", h("small", info.trim().split(/\s/)[0]), copyButton("quiet", () => code));
  return h(".listing", head, h("pre", code));
}

const LEAVES = {
  inline: ({ children }) => build(children),
  fence: listing,
  code_block: listing,
  code_inline: ({ content }) => h("code", content),
  image: (token) => anchor(token.attrGet("src"), token.content || token.attrGet("src")),
  softbreak: () => h("br"),
  hardbreak: () => h("br"),
  hr: () => h("hr"),
};

function container(token, children) {
  const [{ tag }, align] = [token, token.attrGet("style")?.split(":")[1]];
  if (tag === "a") return anchor(token.attrGet("href"), children);
  if (tag === "table") return h(".scrolls", h("table", children));
  const name = /^h\d$/.test(tag) ? `h${Math.min(6, Number(tag[1]) + 2)}` : tag;
  return h(name, { start: token.attrGet("start"), style: align && { "text-align": align }, dir: "auto" }, children);
}

function build(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) open.push({ token, children: [] });
    else {
      const closed = token.nesting < 0 && open.pop();
      const node = closed ? container(closed.token, closed.children) : (LEAVES[token.type]?.(token) ?? token.content);
      open.at(-1).children.push(node);
    }
  }
  return open[0].children;
}

const isDeep = ({ level, children }) => level > DEPTH || children?.some(isDeep);

export function markdown(text) {
  const tokens = text.length <= CHARACTERS && parser.parse(text, {});
  return tokens && !tokens.some(isDeep) ? build(tokens) : h("p.text", text);
}
