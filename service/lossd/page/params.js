// A control for a loss's parameter, made from its JSON Schema.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { field, select } from "./fields.js";
import { defined, mapValues } from "./objects.js";

const SLIDER_STEPS = 100;
const WORDS = { null: null, none: null, true: true, false: false };

export const alternatives = (schema) => schema.anyOf ?? [schema];
export const paramText = (value) => (Array.isArray(value) ? JSON.stringify(value) : String(value));

/** Every value that a schema allows, where they can be listed. */
export const choicesOf = (schema) =>
  schema.enum ?? ("const" in schema ? [schema.const] : { boolean: [false, true], null: [null] }[schema.type]);

/** A field with `read`, which gives undefined where the default stands. `path` names it in a request. */
export function paramField(path, name, schema, { text = paramText(schema.default), sliding = false } = {}) {
  const choices = alternatives(schema).map(choicesOf);
  const make = schema.type === "boolean" ? checkbox : choices.every(Boolean) ? menu : textbox;
  const { control, read } = make(text, { choices: choices.flat(), schema, name, path });
  control.name = path;
  const range = sliding && slider(name, control, schema);
  return {
    ...field(name, control, sliding ? "" : schema.description, range),
    read: () => (JSON.stringify(read()) === JSON.stringify(schema.default) ? undefined : read()),
  };
}

/** The values that are not at their default, by name. */
export const readParams = (fields) => defined(mapValues(fields, (each) => each.read()));

function checkbox(text) {
  const control = h("input", { type: "checkbox", checked: text === "true" });
  return { control, read: () => control.checked };
}

/** A text that is no choice, as from a mistyped address, is kept for the server to refuse. */
function menu(text, { choices }) {
  const values = choices.map(String).includes(text) ? choices : [...choices, text];
  const control = select(values.map(String), text);
  return { control, read: () => values[control.selectedIndex] };
}

function textbox(text, { schema, name, path }) {
  const placeholder = "default" in schema && (schema.default === null ? "none" : paramText(schema.default));
  const control = h("input", {
    value: text === "null" && placeholder === "none" ? "" : text,
    placeholder,
    autocomplete: "off",
  });
  const takesWords = alternatives(schema).some(({ type = "string" }) => type === "string");

  function read() {
    const typed = control.value.trim().replaceAll("−", "-");
    if (!typed) return undefined;
    if (Object.hasOwn(WORDS, typed.toLowerCase())) return WORDS[typed.toLowerCase()];
    const listed = /^[[(](.*?),?\s*[\])]$/.exec(typed);
    const numbers = (listed ? listed[1].split(",") : [typed]).map((each) => (each.trim() ? Number(each) : NaN));
    if (numbers.every(Number.isFinite)) return listed ? numbers : numbers[0];
    if (takesWords) return typed;
    throw new Refusal(`${name} must be a number such as 0.5; several go in brackets`, path);
  }
  return { control, read };
}

/** It covers the usual values of a number that is not tiny. Any other can be typed into the box that it moves. */
function slider(name, box, schema) {
  const bounds = alternatives(schema).find((each) => each.type === "number");
  const value = Number(box.value);
  if (!bounds || !box.value || !Number.isFinite(value) || (value && Math.abs(value) < 1e-3)) return null;
  const low = bounds.exclusiveMinimum ?? bounds.minimum ?? Math.min(0, 2 * value);
  const high = bounds.exclusiveMaximum ?? bounds.maximum ?? (Math.abs(value) < 1 ? 1 : Math.max(5, 2 * value));
  const step = Number(((high - low) / SLIDER_STEPS).toPrecision(12));
  // A number with no stated bound is often a divisor, so it stops short of 0 unless it starts there.
  const [min, max] = [
    !("exclusiveMinimum" in bounds) && ("minimum" in bounds || low === value) ? low : low + step,
    "exclusiveMaximum" in bounds ? high - step : high,
  ].map((end) => Number(end.toPrecision(12)));
  const range = h("input", { type: "range", min, max, step, value, "aria-label": `${name} slider` });
  range.addEventListener("input", () => (box.value = range.value));
  box.addEventListener("input", () => (range.value = box.value));
  return range;
}
