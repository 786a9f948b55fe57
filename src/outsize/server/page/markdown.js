// The Markdown that models write, as elements. HTML in it stays text, and no picture is fetched.

import { element } from "./dom.js";

const MOST_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*-)(?=.*\|)[ |:-]+$/;
// Each span is bounded, so that a text full of unmatched marks still takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]<>#])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<address>(?:https?:\/\/|mailto:)[^\s()]{1,2000})\)/,
    /\*\*(?<strong>[^\s].{0,500}?)\*\*(?!\*)/,
    /~~(?<del>[^\s].{0,500}?)~~/,
    /\*(?<em>[^\s*][^*\n]{0,500})(?<!\s)\*/,
    /\b_(?<underscored>[^\s_][^_\n]{0,500})_\b/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export const render = (text) => blocks(text.split(/\r?\n/), 0);

function blocks(lines, depth) {
  if (depth > MOST_DEPTH) return [element("p", {}, lines.join("\n"))];
  const made = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at += 1;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at += 1;
    } else if ((found = FENCE.exec(line))) {
      at += 1;
      const code = takeWhile((each) => !each.trim().startsWith(found[1]));
      made.push(element("pre", { tabIndex: 0 }, element("code", {}, code.join("\n"))));
      at += 1;
    } else if ((found = HEADING.exec(line))) {
      made.push(element(`h${Math.min(6, found[1].length + 1)}`, {}, spans(found[2])));
      at += 1;
    } else if (RULE.test(line)) {
      made.push(element("hr"));
      at += 1;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      made.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      const indent = found[1].length;
      const isOrdered = /\d/.test(found[2]);
      const list = element(isOrdered ? "ol" : "ul", isOrdered ? { start: parseInt(found[2]) } : {});
      while ((found = ITEM.exec(lines[at] ?? "")) && /\d/.test(found[2]) === isOrdered) {
        const width = found[0].length;
        const first = lines[at++].slice(width);
        const rest = takeWhile((each) => !each.trim() || each.search(/\S/) > indent + 1);
        const own = rest.map((each) => each.slice(Math.min(width, each.search(/\S|$/))));
        list.append(element("li", {}, blocks([first, ...own], depth + 1)));
      }
      made.push(list);
    } else if (startsTable()) {
      const [head, , ...body] = takeWhile((each) => each.includes("|"));
      made.push(element("table", {}, row(head, "th"), body.map((each) => row(each, "td"))));
    } else {
      at += 1;
      const opens = (each) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(each));
      const rest = takeWhile((each) => each.trim() && !opens(each) && !startsTable());
      made.push(element("p", {}, spans([line, ...rest].join("\n"))));
    }
  }
  return made;
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim()))));
}

function spans(text, depth = 0) {
  const made = [];
  let end = 0;
  for (const found of depth > MOST_DEPTH ? [] : text.matchAll(SPAN)) {
    made.push(text.slice(end, found.index), span(found.groups, depth + 1));
    end = found.index + found[0].length;
  }
  return [...made, text.slice(end)];
}

function span({ escaped, code, label, address, strong, del, em, underscored }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (label) {
    const link = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
    return element("a", link, spans(label, depth));
  }
  const tag = strong ? "strong" : del ? "del" : "em";
  return element(tag, {}, spans(strong ?? del ?? em ?? underscored, depth));
}
