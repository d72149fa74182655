// LaTeX, typeset as MathML.

import { h, prose, scroller } from "./dom.js";

// A \quad outside any environment is a place where the line may break.
const BREAK = /\\q?quad(?![^]*\\end)/;

/** `symbols` says what each of its letters stands for. */
export function formula({ formula: latex, symbols }) {
  const parts = latex.split(BREAK).map((part) => typeset(`\\displaystyle ${part}`));
  const meanings = Object.entries(symbols).map(([symbol, text]) =>
    h("div", {}, h("dt", {}, typeset(symbol)), h("dd", {}, prose(text))),
  );
  return [scroller("Formula", h("div", { class: "formula" }, parts)), h("dl", { class: "symbols" }, meanings)];
}

/** A plug-in's formula may be no LaTeX at all, and is then shown as it is. */
function typeset(latex) {
  const element = h("span");
  try {
    temml.render(latex, element, { throwOnError: true });
  } catch {
    element.textContent = latex.replace("\\displaystyle ", "");
  }
  return element;
}
