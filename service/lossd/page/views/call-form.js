// The inputs and parameters of one call to a loss. Try and Why share them.

import { Refusal } from "../api.js";
import { code, fill, h, hint } from "../dom.js";
import { elements, textOf } from "../fields.js";
import { defined, filterValues, mapValues, under } from "../objects.js";
import { paramField, paramText, readParams } from "../params.js";
import { PASTING, tensorField } from "../tensors/field.js";
import { shapeOf } from "../tensors/pasted.js";
import { resetButton } from "./call.js";

const SIDE_BY_SIDE = matchMedia("(width >= 70rem)"); // otherwise the answer is below the form, which must stay short

/** A parameter starts at its default, as it does in the user's own code, and at the example's only if it has none. */
export const startingText = (loss, name) => paramText({ ...loss.example.params, ...loss.defaults }[name]);

/** `read` gives the pasted `inputs` and the `params` that are not at their default. `extra` are further fields. */
export function callForm(loss, draft, extra = {}) {
  const { example } = loss;
  const inputs = mapValues(loss.inputs, ({ required, description }, name) =>
    tensorField(`inputs.${name}`, name, `${required ? "" : "Optional. "}${description}`, draft, example.inputs[name]),
  );
  const params = mapValues(loss.params, (schema, name) =>
    paramField(`params.${name}`, name, schema, { text: draft.get(`params.${name}`) ?? startingText(loss, name) }),
  );
  const inForce = h("span", { class: "in-force" });

  function readInput(each, name) {
    const { kind, required } = loss.inputs[name];
    const axes = example.inputs[name]?.shape?.length ?? shapeOf(example.inputs[name]).length;
    const pasted = each.read({ axes, whole: ["integer", "mask", "key"].includes(kind) });
    if (!pasted && required) throw new Refusal(`${name} is required`, `inputs.${name}`);
    return pasted;
  }

  function read() {
    const chosen = readParams(params);
    const settings = Object.keys(chosen).map((name) => code(`${name}=${textOf(params[name].control)}`));
    fill(inForce, settings.length ? settings : "all at their defaults");
    return { inputs: defined(mapValues(inputs, readInput)), params: chosen };
  }

  const options = [...elements(params), ...elements(extra)];
  return {
    read,
    texts: () =>
      mapValues(
        filterValues(inputs, (each) => each.control.value),
        (each) => each.control.value,
      ),
    fields: { ...under("inputs", inputs), ...under("params", params), ...extra },
    form: h(
      "section",
      { class: "card", "aria-label": "The call" },
      elements(inputs),
      hint(PASTING, " ", resetButton("Back to the example", draft)),
      options.length > 0 &&
        h(
          "details",
          { class: "options", open: SIDE_BY_SIDE.matches },
          h("summary", {}, "Parameters ", inForce),
          h("div", { class: "params" }, options),
        ),
    ),
  };
}
