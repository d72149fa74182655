// A tensor as people have it, read into the form that a request takes.

import { readCells } from "./cells.js";
import { fineness, Unreadable, valueOf } from "./numbers.js";
import { looksPrinted, readPrinted } from "./printed.js";

/**
 * Gives `tensor` for a request, with its `shape`, `dtype`, flat `data` and `fineness`, and what was `leftOut`.
 * Cells do not show whether one row is a vector or a matrix, so `axes` says how many are expected.
 */
export function readPasted(pasted, { axes = 0, whole = false } = {}) {
  const text = pasted.replaceAll("−", "-");
  const { words, dtype, shape: declared, leftOut } = read(text, axes, whole);
  const values = deepValues(words);
  const [shape, data] = [declared ?? shapeOf(values), [values].flat(Infinity)];
  const tensor = dtype ? { dtype, shape, data: Array.isArray(values) ? values : data } : values;
  return { tensor, shape, dtype, data, fineness: fineness([words].flat(Infinity)), leftOut };
}

function read(text, axes, whole) {
  const trimmed = text.trim();
  if (trimmed.startsWith("{")) return readObject(trimmed);
  if (/^[[(]/.test(trimmed) || looksPrinted(trimmed)) return readPrinted(trimmed);
  const { rows, leftOut } = readCells(text, whole);
  const isLine = rows.length === 1 || rows.every((row) => row.length === 1);
  const words = axes <= 1 && isLine ? rows.flat() : rows;
  return { words: axes === 0 && words.length === 1 ? words[0] : words, leftOut };
}

/** The wire's own form. Its data is read as text, since Python writes NaN into JSON and digits are to be counted. */
function readObject(text) {
  const data = /(?<="data"\s*:)\s*(?:\[[^:}]*\]|[^,}]*)/;
  try {
    const { dtype, shape, ...rest } = JSON.parse(text.replace(data, "0"));
    if (Object.keys(rest).join() === "data" && dtype && typeof dtype === "string" && Array.isArray(shape)) {
      return { dtype, shape, words: readPrinted(text.match(data)[0]).words };
    }
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
  }
  throw new Unreadable('an object must be JSON for one tensor: {"dtype": "float32", "shape": [2], "data": [1, 2]}');
}

const deepValues = (words) => (Array.isArray(words) ? words.map(deepValues) : valueOf(words));

export function shapeOf(nested) {
  if (!Array.isArray(nested)) return [];
  const [first = [], ...others] = nested.map(shapeOf);
  const odd = others.findIndex((shape) => shape.join() !== first.join());
  if (odd < 0) return [nested.length, ...first];
  const size = (shape) =>
    shape.length ? `has ${shape.join(" × ")} ${shape.join() === "1" ? "value" : "values"}` : "is a bare number";
  throw new Unreadable(`row ${odd + 2} ${size(others[odd])}, but row 1 ${size(first)}`);
}
