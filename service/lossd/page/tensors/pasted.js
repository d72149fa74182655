// A tensor as people have it, read into the form that a request takes.

import { readCells } from "./cells.js";
import { readLabelled } from "./labelled.js";
import { cited, printOf, Unreadable, valueOf } from "./numbers.js";
import { looksPrinted, readPrinted } from "./printed.js";

const NAMES_ITS_TYPE = /dtype"?\s*[=:]/;

/**
 * Gives `tensor` for a request, with its nested `values`, `shape`, `dtype` and `print`, whether it is `exact`, and a
 * `note` on how it was read. Cells do not show whether one row is a vector or a matrix, so `axes` says how many are
 * expected. `name` picks a number out of a line of a log.
 */
export function readPasted(pasted, { axes, whole = false, name = "" } = {}) {
  const {
    words,
    dtype,
    shape: declared,
    note,
  } = read(pasted.replaceAll("−", "-"), axes ?? 0, whole, name.toLowerCase());
  const flat = [words].flat(Infinity);
  const values = deepValues(axes === 0 && flat.length === 1 ? flat[0] : words);
  const shape = declared ?? shapeOf(values);
  const tensor = dtype ? { dtype, shape, data: Array.isArray(values) ? values : [values] } : values;
  return { tensor, values, shape, dtype, exact: Boolean(declared), print: printOf(flat), note };
}

function read(text, axes, whole, name) {
  const trimmed = text.trim();
  const labelled = !NAMES_ITS_TYPE.test(trimmed) && readLabelled(trimmed, name);
  if (labelled) return { words: axes ? [labelled.word] : labelled.word, note: `from ${cited(labelled.label)}` };
  if (trimmed.startsWith("{")) return readObject(trimmed);
  if (/^[[(]/.test(trimmed) || looksPrinted(trimmed)) return readPrinted(trimmed);
  const { rows, leftOut } = readCells(text, whole);
  const isLine = rows.length === 1 || rows.every((row) => row.length === 1);
  return { words: axes <= 1 && isLine ? rows.flat() : rows, note: leftOut && `without ${leftOut}` };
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
