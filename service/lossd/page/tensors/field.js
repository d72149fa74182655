// A box to paste a tensor into, which says how it was read.

import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { field } from "../fields.js";
import { shapeText } from "./display.js";
import { Unreadable } from "./numbers.js";
import { readPasted } from "./pasted.js";

/** A field with `read`, which takes the options of `readPasted` and gives undefined for an empty box. */
export function tensorField(path, label, description, example) {
  const text = example === undefined ? "" : asText(example);
  const box = h("textarea", { rows: 1, wrap: "off", spellcheck: "false", autocapitalize: "off" }, text);
  const fit = () => (box.rows = Math.min(box.value.split("\n").length, 8));
  box.addEventListener("input", fit);
  fit();
  const made = field(label, box, description);

  function read(options) {
    made.note("");
    if (!box.value.trim()) return undefined;
    try {
      const pasted = readPasted(box.value, options);
      const facts = [shapeText(pasted.shape), pasted.dtype, pasted.leftOut && `without ${pasted.leftOut}`];
      made.note(`Read as ${facts.filter(Boolean).join(", ")}`);
      return pasted;
    } catch (error) {
      throw error instanceof Unreadable ? new Refusal(error.message, path) : error;
    }
  }
  return { ...made, read };
}

const asText = (nested) => JSON.stringify(nested).replaceAll(",", ", ").replaceAll("], ", "],\n ");
