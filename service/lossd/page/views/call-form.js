// The form for one call to a loss. It outlives its view, so what was pasted is still there in the next tab.

import { Refusal } from "../api.js";
import { h, hint } from "../dom.js";
import { field, select } from "../fields.js";
import { paramField, readParams } from "../params.js";
import { tensorField } from "../tensors/field.js";
import { shapeOf } from "../tensors/pasted.js";

export const FLOAT_TYPES = ["float64", "float32", "float16", "bfloat16"];
const SIDE_BY_SIDE = matchMedia("(width >= 70rem)"); // otherwise the answer is below the form, which must stay short

/** Makes a thing once for each loss. The catalogue's replies are remembered, so a loss is always the same object. */
export function oncePerLoss(make) {
  const made = new Map();
  return (loss) => made.get(loss) ?? made.set(loss, make(loss)).get(loss);
}

/** `read` gives the request, and `fields` are keyed by their paths in it. */
export const callForm = oncePerLoss((loss) => {
  const { example } = loss;
  const inputs = mapValues(loss.inputs, (input, name) =>
    tensorField(
      `inputs.${name}`,
      name,
      `${input.required ? "" : "Optional. "}${input.description}`,
      example.inputs[name],
    ),
  );
  const params = mapValues(loss.params, (schema, name) => paramField(name, schema, { value: example.params[name] }));
  const differentiable = Object.keys(loss.inputs).filter((name) => loss.inputs[name].differentiable);
  const boxes = differentiable.map((name) =>
    h("input", { type: "checkbox", value: name, checked: example.grad.includes(name) }),
  );
  const gradError = h("p", { class: "error", role: "alert" });
  const floatType = select(["automatic", ...FLOAT_TYPES]);
  const dtype = field("Float type", floatType);
  const elements = (fields) => Object.values(fields).map((each) => each.element);

  function readInput(each, name) {
    const { kind, required } = loss.inputs[name];
    const pasted = each.read({
      axes: shapeOf(example.inputs[name]).length,
      whole: ["integer", "mask", "key"].includes(kind),
    });
    if (!pasted && required) throw new Refusal(`${name} is required`, `inputs.${name}`);
    return pasted?.tensor;
  }

  function read() {
    const request = { inputs: defined(mapValues(inputs, readInput)) };
    const [chosen, grad] = [readParams(params), boxes.filter((box) => box.checked).map((box) => box.value)];
    if (Object.keys(chosen).length) request.params = chosen;
    if (grad.length) request.grad = grad;
    if (floatType.selectedIndex) request.dtype = floatType.value;
    return request;
  }

  return {
    read,
    fields: {
      ...under("inputs", inputs),
      ...under("params", params),
      dtype,
      grad: { complain: (text) => (gradError.textContent = text) },
    },
    element: h(
      "section",
      { class: "card", "aria-label": "The call" },
      elements(inputs),
      hint("Paste JSON, a printed numpy or torch tensor, or cells from a spreadsheet."),
      h(
        "details",
        { class: "options", open: SIDE_BY_SIDE.matches },
        h("summary", {}, "Parameters"),
        h("div", { class: "params" }, elements(params), dtype.element),
        h(
          "fieldset",
          {},
          h("legend", {}, "Gradient by"),
          boxes.map((box) => h("label", {}, box, box.value)),
          gradError,
        ),
      ),
    ),
  };
});

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value, name)]));
const defined = (object) => Object.fromEntries(Object.entries(object).filter(([, value]) => value !== undefined));
const under = (section, fields) =>
  Object.fromEntries(Object.entries(fields).map(([name, each]) => [`${section}.${name}`, each]));
