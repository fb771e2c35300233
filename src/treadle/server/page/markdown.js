// Markdown to DOM nodes. Text only ever becomes text nodes, and an image only a link.

const FENCE = /^( *)(`{3,}|~{3,}) *([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ *> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|~#<>])/,
    /(?<!`)(?<ticks>`+)(?<code>[^`].*?)\k<ticks>/,
    /\*\*(?<strong>\S.*?\*?)\*\*/,
    /~~(?<del>\S.*?)~~/,
    /(?<!\w)(?<mark>[*_])(?<em>[^\s*_](?:.*?\S)??)\k<mark>(?!\w)/,
    /!?\[(?<label>[^[\]]*)\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const MAX_DEPTH = 12;

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader of a block takes its lines from the front of the list.
function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((readerFor(lines, depth) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

function readerFor([line, next = ""], depth) {
  if (depth > MAX_DEPTH) return null;
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return line.includes("|") && TABLE_RULE.test(next) ? table : null;
}

function takeWhile(lines, test) {
  const taken = [];
  while (lines.length && test(lines[0])) taken.push(lines.shift());
  return taken;
}

const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function paragraph(lines, depth) {
  const own = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerFor(lines, depth))];
  return element("p", {}, ...inline(own.join("\n")));
}

function code(lines) {
  const [, indent, fence, language] = lines.shift().match(FENCE);
  const isClosing = (line) => line.trim().startsWith(fence) && !/[^\s`~]/.test(line);
  const body = takeWhile(lines, (line) => !isClosing(line));
  lines.shift();
  const text = body.map((line) => outdent(line, indent.length)).join("\n");
  const caption = element("figcaption", {}, element("span", {}, language));
  if (navigator.clipboard) {
    caption.append(element("button", { onclick: () => navigator.clipboard.writeText(text) }, "Copy"));
  }
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, element("code", {}, text)));
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 1, 6)}`, {}, ...inline(text));
}

function rule(lines) {
  lines.shift();
  return element("hr", {});
}

function quote(lines, depth) {
  const inner = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, ...blocks(inner, depth + 1));
}

function list(lines, depth) {
  const [, indent, start] = lines[0].match(ITEM);
  const node = start ? element("ol", { start }) : element("ul", {});
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !start; ) {
    const width = item[0].length;
    const first = lines.shift().slice(width);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    const inner = [first, ...rest.map((line) => outdent(line, width))];
    node.append(element("li", {}, ...blocks(inner, depth + 1)));
  }
  return node;
}

function table(lines) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  return element("table", {}, row("th", head), ...body.map((line) => row("td", line)));
}

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, match.index), span(match.groups));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(groups) {
  const { escaped, code, label, url } = groups;
  if (code) return element("code", {}, code);
  if (url) {
    const properties = { href: url, title: url, target: "_blank", rel: "noopener noreferrer" };
    return element("a", properties, ...inline(label || url));
  }
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return tag ? element(tag, {}, ...inline(groups[tag])) : escaped;
}
