// A control for a loss's parameter, made from its JSON Schema.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { field, select } from "./fields.js";

export const alternatives = (schema) => schema.anyOf ?? [schema];

/** A field with `read`, which gives undefined where the default stands. `value` may also be given as text. */
export function paramField(name, schema, { value = schema.default, sliding = false } = {}) {
  const choices = alternatives(schema).flatMap((each) => each.enum ?? (each.type === "null" ? [null] : []));
  const make = schema.type === "boolean" ? checkbox : alternatives(schema).some((each) => each.enum) ? menu : textbox;
  const { control, read } = make(value, choices, name);
  const range = sliding && alternatives(schema).find((each) => each.type === "number");
  return {
    ...field(
      name,
      control,
      sliding ? "" : schema.description,
      range ? slider(name, control, range, Number(value) || 0) : null,
    ),
    read: () => (read() === schema.default ? undefined : read()),
  };
}

/** The values that are not at their default, by name. */
export function readParams(fields) {
  const values = Object.entries(fields).map(([name, each]) => [name, each.read()]);
  return Object.fromEntries(values.filter(([, value]) => value !== undefined));
}

function checkbox(value) {
  const control = h("input", { type: "checkbox", checked: String(value) === "true" });
  return { control, read: () => control.checked };
}

function menu(value, choices) {
  const control = select(choices.map(String), String(value));
  return { control, read: () => choices[control.selectedIndex] };
}

function textbox(value, _, name) {
  const text = value == null ? "" : Array.isArray(value) ? JSON.stringify(value) : String(value);
  const control = h("input", { value: text, placeholder: value === null && "none", autocomplete: "off" });
  return { control, read: () => numbersIn(control.value.trim(), name) };
}

function numbersIn(text, name) {
  if (!text) return undefined;
  if (/^(null|none)$/i.test(text)) return null;
  const listed = /^[[(](.*?),?\s*[\])]$/.exec(text);
  const numbers = (listed ? listed[1].split(",") : [text]).map((each) => (each.trim() ? Number(each) : NaN));
  if (numbers.every(Number.isFinite)) return listed ? numbers : numbers[0];
  throw new Refusal(`${name} must be a number such as 0.5; several go in brackets`, `params.${name}`);
}

/** It covers the usual values. Any other can be typed into the box that it moves. */
function slider(name, box, schema, value) {
  const max = schema.maximum ?? (Math.abs(value) < 1 ? 1 : Math.max(5, 2 * value));
  const step = max / 100;
  const min = schema.minimum ?? (schema.exclusiveMinimum ?? -step) + step;
  const range = h("input", { type: "range", min, max, step, value, "aria-label": `${name} slider` });
  range.addEventListener("input", () => (box.value = range.value));
  box.addEventListener("input", () => (range.value = box.value));
  return range;
}
