// LaTeX, typeset as MathML.

import { h, scroller } from "./dom.js";

// A \quad outside any environment is a place where the line may break.
const BREAK = /\\q?quad(?![^]*\\end)/;

export function formula(latex) {
  const parts = latex.split(BREAK).map((part) => {
    const element = h("span");
    temml.render(`\\displaystyle ${part}`, element);
    return element;
  });
  return scroller("Formula", h("div", { class: "formula" }, parts));
}
