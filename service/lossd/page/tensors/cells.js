// Tensors without brackets: cells from a spreadsheet, CSV, or numbers typed in a row.

import { cited, isNumber, Unreadable } from "./numbers.js";

const DECIMAL_COMMA = /^[-+]?\d+,\d+(e[-+]?\d+)?$/i;
const THOUSANDS = /^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/;
const MISSING = /^(#.*[!?]|#?n\/?a|null|none)$/i;

/** Rows of words, and a note of what was left out. `whole` says that a comma cannot be a decimal one. */
export function readCells(text, whole) {
  const numbered = text.split(/\r\n?|\n/).map((line, index) => ({ line, number: index + 1 }));
  const filled = numbered.filter(({ line }) => /[^\s,;]/.test(line));
  const lines = filled.map(({ line }) => line);
  const separator = separatorOf(lines, whole);
  const all = lines.map((line) => (separator.test(" ") ? line.trim() : line).split(separator).map(unquoted));
  const start = all.findIndex((row) => !isHeading(row));
  if (start < 0)
    throw new Unreadable(lines.length ? `${cited(lines[0].trim())} is not a number` : "there are no numbers");
  let rows = all.slice(start);
  const notes = start ? [start === 1 ? "the heading" : `${start} rows of headings`] : [];
  if (start && hasIndex(all[start - 1], rows)) {
    rows = rows.map((row) => row.slice(1));
    notes.push("the row numbers");
  }
  const numbers = filled.slice(start).map(({ number }) => number);
  const [first, last] = margins(rows);
  const offset = all[start].length - rows[0].length + first;
  rows = rows.map((row) => row.slice(first, last + 1));
  refuseGaps(rows, numbers, offset);
  const blank = numbers.at(-1) - numbers[0] + 1 - numbers.length;
  if (blank) notes.push(blank === 1 ? "an empty row" : `${blank} empty rows`);
  return { rows: withDecimalPoints(rows), leftOut: notes.join(" and ") };
}

/** In a single column an empty row is an empty cell, and to drop it would shift every later value. */
function refuseGaps(rows, numbers, offset) {
  for (const [index, row] of rows.entries()) {
    const column = row.indexOf("");
    if (column >= 0) throw new Unreadable(`a value is missing in row ${numbers[index]}, column ${offset + column + 1}`);
  }
  const beforeGap = numbers.find((number, index) => numbers[index + 1] > number + 1);
  if (beforeGap && rows.every((row) => row.length === 1)) {
    throw new Unreadable(`row ${beforeGap + 1} is empty; fill it in, or delete it`);
  }
}

function separatorOf(lines, whole) {
  const numeric = lines.map((line) => line.trim()).filter((line) => !isHeading([unquoted(line.split(/[\s,;]/)[0])]));
  const text = numeric.join("\n");
  if (lines.some((line) => line.includes("\t"))) return /\t/;
  if (text.includes(";")) return /;/;
  if (/[\w.] +[-+\w.]/.test(text)) return / +/;
  if (!text.includes(",")) return /\t/; // one column, whose heading may have spaces in it
  const oneNumber = (line) => DECIMAL_COMMA.test(line) || THOUSANDS.test(line) || /^[-+]?[\d.]+$/.test(line);
  if (!whole && numeric.every(oneNumber)) {
    const example = cited(numeric.find((line) => line.includes(",")));
    throw new Unreadable(`${example} may be one number or several; write decimals with a point, and lists in brackets`);
  }
  return /,(?!\d+(?:\.\d+)?")/; // but for one inside a quoted number
}

const unquoted = (cell) => cell.trim().replace(/^"(.*)"$/, "$1");

/** A mistyped number or an empty result must not pass for a heading, and be dropped. */
const isHeading = (row) => row.every((cell) => !isNumber(cell) && !/^[-+.\d]/.test(cell) && !MISSING.test(cell));

/** pandas numbers the rows, in a first column that has no heading. */
function hasIndex(heading, rows) {
  const unnamed = heading[0] === "" || (heading.length > 1 && heading.length === rows[0].length - 1);
  return unnamed && rows.every((row, index) => row[0] === String(index));
}

/** A selection often takes in empty columns at either side. */
function margins(rows) {
  const first = rows.reduce((least, row) => Math.min(least, row.findIndex(Boolean)), Infinity);
  const last = rows.reduce((most, row) => Math.max(most, row.findLastIndex(Boolean)), 0);
  return [first, last];
}

function withDecimalPoints(rows) {
  const cells = rows.flat();
  const withCommas = cells.filter((cell) => cell.includes(","));
  if (!withCommas.length) return rows;
  if (withCommas.every((cell) => THOUSANDS.test(cell)) || cells.some((cell) => cell.includes("."))) {
    throw new Unreadable(`the comma in ${cited(withCommas[0])} may mark thousands or decimals; write it without one`);
  }
  return rows.map((row) => row.map((cell) => (DECIMAL_COMMA.test(cell) ? cell.replace(",", ".") : cell)));
}
