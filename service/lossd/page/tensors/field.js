// A box to paste a tensor into, which says how it was read.

import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { field } from "../fields.js";
import { shapeText } from "./display.js";
import { Unreadable } from "./numbers.js";
import { readPasted } from "./pasted.js";

export const PASTING = "Paste JSON, a printed numpy or torch tensor, or cells from a spreadsheet.";

/** A field with `read`, which takes the options of `readPasted` and gives undefined for an empty box. */
export function tensorField(path, label, description, draft, example) {
  const exampleText = example === undefined ? "" : asText(example);
  const box = h("textarea", { name: path, rows: 1, wrap: "off", spellcheck: "false", autocapitalize: "off" });
  box.value = draft.get(path) ?? exampleText;
  const fit = () => (box.rows = box.value.split("\n", 8).length);
  box.addEventListener("input", fit);
  box.addEventListener("blur", () => (box.scrollLeft = 0));
  fit();
  const made = field(label, box, description);

  function read(options) {
    made.note("");
    if (!box.value.trim()) return undefined;
    try {
      const pasted = readPasted(box.value, { name: path.split(".").at(-1), ...options });
      const facts = [shapeText(pasted.shape), pasted.dtype, pasted.note];
      made.note(`${box.value === exampleText ? "The example:" : "Read as"} ${facts.filter(Boolean).join(", ")}`);
      return pasted;
    } catch (error) {
      throw error instanceof Unreadable ? new Refusal(error.message, path) : error;
    }
  }
  return { ...made, read };
}

const asText = (nested) => JSON.stringify(nested).replaceAll(",", ", ").replaceAll("], ", "],\n ");
