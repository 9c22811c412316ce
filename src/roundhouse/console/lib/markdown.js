// Markdown as elements. HTML stays text, links must be http or https, and no picture is fetched.
//
// It is given unfinished text many times a second, so an open fence is code to the end, and no pattern looks further
// ahead than a fixed distance.

import { h } from "./dom.js";
import { copyButton } from "./widgets.js";

const CHARACTERS = 100_000; // past which an answer is shown as it is
const DEPTH = 8;

const FENCE = /^ {0,3}(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,12})(?:[-*+]|(\d{1,9})[.)]) +/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<bare>https?:\/\/[^\s<>"]{0,2000}[^\s<>".,;:!?)\]'*_])/,
    /(?<!\w)(?<strongMark>\*\*|__)(?<strong>\S.{0,500}?)(?<=\S)\k<strongMark>(?![*_])/,
    /(?<![\w*])(?<emMark>[*_])(?<em>[^\s*_].{0,500}?)(?<=[^\s*_])\k<emMark>(?![\w*])/,
    /~~(?<del>\S.{0,500}?)~~/,
  ].map((each) => each.source).join("|"),
  "g",
);

export const markdown = (text) =>
  text.length > CHARACTERS ? h("p.text", text) : blocks(text.replaceAll("\r\n", "\n").split("\n"), 0);

function inline(text, depth = 0) {
  if (depth > DEPTH) return text;
  const parts = [];
  let end = 0;
  for (const { 0: whole, index, groups } of text.matchAll(INLINE)) {
    parts.push(text.slice(end, index), span(whole, groups, depth + 1));
    end = index + whole.length;
  }
  return [...parts, text.slice(end)];
}

function span(whole, groups, depth) {
  const { escaped, code, label, target, bare } = groups;
  const tag = ["strong", "em", "del"].find((each) => groups[each]);
  if (tag) return h(tag, inline(groups[tag], depth));
  if (escaped || code) return escaped ?? h("code", code);
  const href = target ?? bare;
  if (!/^https?:\/\//i.test(href)) return whole;
  const text = label && !label.includes("://") ? inline(label, depth) : href;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}

function blocks(lines, depth) {
  if (depth > DEPTH) return h("p.text", lines.join("\n"));
  const found = [];
  let at = 0;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && isDivider(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line)) || startsTable();

  function list([, { length: indent }, first]) {
    const items = [];
    const sibling = (match) => match && match[1].length < indent + 2 && !match[2] === !first;
    for (let match; sibling((match = lines[at]?.match(ITEM))); ) {
      const opening = lines[at++].slice(match[0].length);
      const rest = take((line) => !line.trim() || line.search(/\S/) >= indent + 2);
      const dedented = rest.map((line) => line.slice(Math.min(match[0].length, line.search(/\S|$/))));
      items.push(h("li", blocks([opening, ...dedented], depth + 1)));
    }
    return h(first ? "ol" : "ul", { start: first }, items);
  }

  while (take((line) => !line.trim()) && at < lines.length) {
    const line = lines[at];
    let match;
    if ((match = line.match(FENCE))) {
      at++;
      const code = take((each) => !each.trim().startsWith(match[1])).join("\n");
      at++;
      const head = h(".row.apart", h("small", match[2]), copyButton("quiet", () => code));
      found.push(h(".listing", head, h("pre", code)));
    } else if ((match = line.match(HEADING))) {
      at++;
      found.push(h(`h${Math.min(6, match[1].length + 2)}`, inline(match[2])));
    } else if (RULE.test(line)) {
      at++;
      found.push(h("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      found.push(h("blockquote", blocks(quoted, depth + 1)));
    } else if ((match = line.match(ITEM))) {
      found.push(list(match));
    } else if (startsTable()) {
      const [head, , ...rows] = take((each) => each.includes("|"));
      const row = (tag, text) => h("tr", cells(text).map((cell) => h(tag, inline(cell))));
      const body = h("tbody", rows.map((each) => row("td", each)));
      found.push(h(".scrolls", h("table", h("thead", row("th", head)), body)));
    } else {
      at++;
      found.push(h("p.text", inline([line, ...take((each) => each.trim() && !startsBlock(each))].join("\n"))));
    }
  }
  return found;
}

const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
const isDivider = (line) => line.includes("|") && cells(line).every((cell) => /^:?-+:?$/.test(cell));
