// Building elements. A string always becomes a text node, so no text can turn into markup.

/** Attributes that are false or missing are left out, and `onclick` and its like are listeners. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Children may be nested lists, and those that are false or missing are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const code = (text) => h("code", {}, text);
export const hint = (...text) => h("p", { class: "hint" }, text);
export const notice = (kind, ...text) => h("p", { class: `notice ${kind}`, role: kind === "bad" && "alert" }, text);
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
export const warnings = (reply) =>
  reply.warnings.map(({ code: kind, message }) => notice("warning", h("strong", {}, kind), " ", prose(message)));
export const bullets = (sentences) =>
  h(
    "ul",
    {},
    sentences.map((sentence) => h("li", {}, prose(sentence))),
  );

/** A sentence of the catalogue, where `backticks` mark code. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? code(part) : part));

/** For what may be wider than the screen. It takes the focus so that the arrow keys can scroll it. */
export const scroller = (label, ...content) =>
  h("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, content);

/** Unless it has a class of its own, a phone shows each row as a paragraph, since columns would not fit. */
export function table(label, headings, rows, className = "stacking") {
  const head = h(
    "tr",
    {},
    headings.map((heading) => h("th", { scope: "col" }, heading)),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      {},
      cells.map((cell, column) => h("td", { "data-heading": headings[column] }, cell)),
    ),
  );
  return scroller(label, h("table", { class: className }, h("thead", {}, head), h("tbody", {}, body)));
}
