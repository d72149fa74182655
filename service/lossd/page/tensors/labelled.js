// Numbers with names in front, as in a log: `loss: 3.0000`, `step 40 | loss=0.25, lr=1e-3` or `{'loss': 0.25}`.

import { cited, isNumber, Unreadable } from "./numbers.js";

const PAIR = /(?<![\w/-])([A-Za-z][\w/-]{0,60})['"]?\s*[:=]\s*(?:tensor\()?['"]?([^\s,;|'"()[\]{}]+)(,\d)?/g;
const WORDS_THEN_NUMBER = /^([A-Za-z][\w /-]{0,60}) ([-+.\d][\d.e+-]*)$/i;

/** The `word` that is labelled `name`, or the only number there is, with its `label`. Undefined if there is neither. */
export function readLabelled(text, name) {
  if (text.includes("\n")) return undefined;
  const pairs = [...text.matchAll(PAIR), WORDS_THEN_NUMBER.exec(text)].filter((pair) => pair && isNumber(pair[2]));
  const exact = pairs.filter(([, label]) => label.toLowerCase() === name);
  const named = exact.length ? exact : pairs.filter(([, label]) => label.toLowerCase().split(/[\W_]/).includes(name));
  if (named.length > 1) {
    const [one, other] = named.map(([, label]) => cited(label));
    throw new Unreadable(`this holds ${one} and ${other}; keep one`);
  }
  const found = named[0] ?? pairs.find(([whole]) => /[:=]/.test(whole) && !/[\d[(]/.test(text.replace(whole, "")));
  if (!found) return undefined;
  const [whole, label, word, comma] = found;
  if (comma) throw new Unreadable(`${cited(whole)} may be one number or several; write decimals with a point`);
  const titlesARow = /^[\s,;]+[-+.]?\d/.test(text.slice(found.index + whole.length)) || / [\d-]/.test(label);
  return titlesARow ? undefined : { label, word };
}
