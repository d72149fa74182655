// Telling the server what pasted text shows and JSON cannot: the float type, and the decimals that were printed.

import { Refusal } from "../api.js";
import { h } from "../dom.js";
import { field, select } from "../fields.js";
import { defined, mapValues } from "../objects.js";

export const FLOAT_TYPES = ["float64", "float32", "float16", "bfloat16"];

/**
 * Fields by which the user can say otherwise, and `request`, which makes a request to verify from pasted tensors:
 * the inputs by name, and the candidate's by section and name.
 */
export function printingFields(draft) {
  const count = (name) =>
    h("input", { name, value: draft.get(name), placeholder: "automatic", inputmode: "numeric", autocomplete: "off" });
  const fields = {
    dtype: field("Computed in", select(["automatic", ...FLOAT_TYPES], draft.get("computed"), "computed")),
    decimals: field("Your decimals", count("decimals")),
    input_decimals: field("Inputs' decimals", count("input_decimals")),
  };

  function decimals(path, tensors) {
    const { control } = fields[path];
    const shown = sharedDecimals(tensors);
    control.placeholder = shown ?? "automatic";
    if (!/^\s*\d*\s*$/.test(control.value)) throw new Refusal("this is a count, such as 4", path);
    return control.value.trim() ? Number(control.value) : shown;
  }

  function request(inputs, candidate) {
    const [given, own] = [Object.values(inputs), Object.values(candidate).flatMap(Object.values)];
    const { control } = fields.dtype;
    return defined({
      inputs: mapValues(inputs, sent),
      candidate: own.length ? mapValues(candidate, (section) => mapValues(section, sent)) : undefined,
      dtype: control.selectedIndex ? control.value : (printedType(own) ?? printedType(given)),
      decimals: own.length ? decimals("decimals", own) : undefined,
      input_decimals: own.length ? decimals("input_decimals", given) : undefined,
    });
  }
  return { fields, request };
}

const isPrintedFloat = ({ exact, dtype }) => !exact && FLOAT_TYPES.includes(dtype);
const printedType = (tensors) =>
  FLOAT_TYPES.find((dtype) => tensors.some((each) => isPrintedFloat(each) && each.dtype === dtype));

/** The server takes a tensor with a dtype for exact, which a print is not. So its type goes in the request's. */
const sent = (pasted) => (isPrintedFloat(pasted) ? pasted.values : pasted.tensor);

/** JSON drops the zeros of 1.7700. Where there are none to drop, the server reads the digits for itself. */
function sharedDecimals(tensors) {
  const prints = tensors.map((each) => each.print).filter(({ decimals }) => decimals !== 0);
  const [first] = prints;
  const alike = prints.every(({ decimals }) => decimals >= 3 && decimals === first.decimals);
  return alike && prints.some(({ padded }) => padded) ? first.decimals : undefined;
}
