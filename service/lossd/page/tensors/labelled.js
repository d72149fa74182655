// Numbers with names in front, as in a log: `loss: 3.0000`, `step 40 | loss=0.25, lr=1e-3` or `{'loss': 0.25}`.

import { cited, isNumber, Unreadable } from "./numbers.js";

const PAIR = /(?<![\w/-])([A-Za-z][\w/-]*)['"]?\s*[:=]\s*(?:tensor\()?['"]?([^\s,;|'"()[\]{}]+)(,\d)?/g;
const TITLED = /^([A-Za-z][\w /-]*?)\s*[:=]?\s+([-+.\d][\d.e+-]*)$/i;

/** The `word` that is labelled `name`, or the only labelled one, and its `label`. Undefined if the text has none. */
export function readLabelled(text, name) {
  if (text.includes("\n")) return undefined;
  const pairs = [...text.matchAll(PAIR)].filter(([, , word]) => isNumber(word));
  const tests = [(label) => label === name, (label) => label.includes(name), () => true];
  const found = tests.map((test) => pairs.filter(([, label]) => test(label.toLowerCase()))).find((each) => each.length);
  if (!found) {
    const [, label, word] = TITLED.exec(text) ?? [];
    return word && !isNumber(label.split(" ")[0]) && label.toLowerCase().includes(name) ? { label, word } : undefined;
  }
  if (found.length > 1) {
    throw new Unreadable(
      `this holds ${found
        .map(([, label]) => cited(label))
        .slice(0, 3)
        .join(" and ")}; keep one`,
    );
  }
  const [[whole, label, word, comma]] = found;
  if (comma) throw new Unreadable(`${cited(whole)} may be one number or several; write decimals with a point`);
  const rest = text.slice(found[0].index + whole.length);
  // Numbers after it make it the title of a row, and a label of another name says nothing in a longer line.
  const alone = !/\d/.test(text.replace(whole, ""));
  return alone || (label.toLowerCase().includes(name) && !/^[\s,;]+[-+.]?\d/.test(rest)) ? { label, word } : undefined;
}
