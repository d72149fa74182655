// Showing the tensors of a reply.

import { h, hint, scroller } from "../dom.js";

const [MOST_ROWS, MOST_COLUMNS] = [24, 24];

export const shapeText = (shape) => (shape.length ? `shape [${shape.join(", ")}]` : "one number");

/** At most `digits` significant digits. A value that is not finite arrives as a string, and stays one. */
export function numberText(value, digits = 7) {
  if (typeof value !== "number") return String(value);
  const rounded = Number(value.toPrecision(digits));
  return rounded && Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

export const fullText = (value) => numberText(value, 17);

/** A single number in full. Anything larger is a grid, with the last axis across and each cell tinted by its value. */
export function tensorView(label, { dtype, shape, data }) {
  const caption = h("figcaption", {}, label, h("span", { class: "hint" }, `${dtype}, ${shapeText(shape)}`));
  return h(
    "figure",
    { class: "tensor" },
    caption,
    shape.length ? grid(label, shape, data) : h("output", {}, fullText(data[0])),
  );
}

function grid(label, shape, data) {
  if (!data.length) return hint("It has no elements.");
  const width = shape.at(-1);
  const height = data.length / width;
  const rows = Array.from({ length: Math.min(height, MOST_ROWS) }, (_, row) =>
    data.slice(row * width, row * width + Math.min(width, MOST_COLUMNS)),
  );
  const largest = Math.max(...rows.flat().filter(Number.isFinite).map(Math.abs));
  const body = rows.map((values, row) =>
    h(
      "tr",
      {},
      shape.length > 2 && h("th", { scope: "row" }, indexText(row, shape)),
      values.map((value) => cell(value, largest)),
    ),
  );
  const cut = height > MOST_ROWS || width > MOST_COLUMNS;
  return [
    scroller(label, h("table", { class: "grid" }, body)),
    cut && hint(`These are the first ${rows.flat().length} of ${data.length} values; curl or Python gives them all.`),
  ];
}

function cell(value, largest) {
  const element = h("td", { title: String(value), class: value < 0 && "negative" }, numberText(value));
  element.style.setProperty("--strength", Math.min(Math.abs(value) / largest, 1) || 0);
  return element;
}

function indexText(row, shape) {
  const index = [];
  for (const size of shape.slice(0, -1).reverse()) {
    index.unshift(row % size);
    row = Math.floor(row / size);
  }
  return `[${index.join(", ")}]`;
}
