// Someone's own numbers beside the server's: the verdict, the cause, and what each framework gives.

import { compare, compute } from "../api.js";
import { bullets, code, h, hint, prose, table } from "../dom.js";
import { field, select } from "../fields.js";
import { judge } from "../judge.js";
import { lossLink } from "../links.js";
import { numberText, shapeText, tensorView } from "../tensors/display.js";
import { tensorField } from "../tensors/field.js";
import { printsAs } from "../tensors/rounding.js";
import { FLOAT_TYPES, oncePerLoss } from "./call-form.js";
import { callView } from "./call.js";
import { warnings } from "./try.js";

const VERDICTS = {
  pass: ["good", "Yours agrees."],
  suspect: ["warning", "Yours is within tolerance, but a known fault fits it much better."],
  fail: ["bad", "Yours differs."],
};
const MOST_VALUES = 4;

export function whyView(loss) {
  const own = ownForm(loss);
  const [[output], [prediction]] = [loss.outputs, loss.example.grad];
  return callView(loss, answer, own);

  async function answer(call) {
    const request = { ...call, dtype: precisionOf(call, own), grad: [prediction] };
    const right = await compute(loss.name, request);
    const value = own.value.read({ axes: right.outputs[output].shape.length });
    const gradient = own.gradient.read({ axes: right.grads[prediction].shape.length });
    const mine = { outputs: value ? { [output]: value } : {}, grads: gradient ? { [prediction]: gradient } : {} };
    const [verdict, frameworks] = await Promise.all([
      (value || gradient) && judge(loss.name, request, mine, right),
      compare(loss.name, call).then(
        (reply) => comparison(reply, value),
        (error) => hint(error.message),
      ),
    ]);
    return [
      h(
        "section",
        { class: "card", "aria-label": "Verdict" },
        tensorView(`${loss.name} gives`, right.outputs[output]),
        warnings(right),
        verdict ? verdictView(verdict) : hint("Paste what your code gave for these inputs, above."),
      ),
      h(
        "section",
        { class: "card", "aria-label": "Frameworks" },
        h("h3", {}, "The same call in each framework"),
        frameworks,
      ),
    ];
  }
}

/** Most code computes in float32, so that is assumed unless something says otherwise. */
function precisionOf(call, own) {
  const printed = [own.value.read(), own.gradient.read(), ...Object.values(call.inputs)].map((tensor) => tensor?.dtype);
  return [own.precision.value, call.dtype, ...printed].find((dtype) => FLOAT_TYPES.includes(dtype)) ?? "float32";
}

const ownForm = oncePerLoss(
  ({
    outputs: [output],
    example: {
      grad: [prediction],
    },
  }) => {
    const paths = [`candidate.outputs.${output}`, `candidate.grads.${prediction}`];
    const value = tensorField(paths[0], `Your ${output}`, "All its digits.");
    const gradient = tensorField(paths[1], `Your gradient by ${prediction}`, "Optional.");
    const precision = select(["automatic", ...FLOAT_TYPES]);
    const element = h(
      "section",
      { class: "card own", "aria-label": "Your numbers" },
      value.element,
      field("Computed in", precision).element,
      gradient.element,
    );
    return { element, value, gradient, precision, fields: { [paths[0]]: value, [paths[1]]: gradient } };
  },
);

function verdictView({ verdict, checks, causes, undetectable, rounded, slight }) {
  const [tone, sentence] = slight ? ["warning", "Yours differs, but only slightly."] : VERDICTS[verdict];
  const failed = Object.entries(checks).filter(([, check]) => !check.ok);
  return [
    h(
      "div",
      { class: `notice ${tone}`, role: "status" },
      h("strong", {}, sentence),
      verdict === "pass" &&
        (rounded
          ? " That is, as far as its digits go; paste more for a stricter check."
          : ` That is, within the rounding of ${Object.values(checks)[0].dtype}.`),
      slight && " Inputs that were rounded in printing can do that. Paste both with all their digits, from x.tolist().",
      failed.map(([path, check]) => h("div", {}, checkText(path, check))),
    ),
    causes.length > 1 && hint("Each of these fits your numbers, alone or with another. The likeliest comes first."),
    causes.map(({ slug, explanation, fix, detail }) =>
      h(
        "div",
        { class: "cause" },
        h("h3", {}, code(slug), h("span", { class: "hint" }, detail)),
        h("p", {}, prose(explanation)),
        h("p", {}, h("strong", {}, "Fix: "), prose(fix)),
      ),
    ),
    rounded && causes.length > 0 && hint("With so few digits a cause can fit by chance. Paste more to be sure."),
    undetectable.length > 0 &&
      h("details", {}, h("summary", {}, "Faults that these inputs cannot reveal"), hint(undetectable.join(", "))),
  ];
}

function checkText(path, { dtype, shape, want_shape: wanted, index, got, want, wrong, count }) {
  const what = path.replace("outputs.", "The ").replace("grads.", "The gradient by ");
  if (!index)
    return `${what} is ${shape.length ? "of " : ""}${shapeText(shape)}, but should be ${wanted.length ? "of " : ""}${shapeText(wanted)}.`;
  const digits = dtype === "float64" ? 16 : 7;
  const numbers = `is ${numberText(got, digits)}, but should be ${numberText(want, digits)}.`;
  return count === 1
    ? `${what} ${numbers}`
    : `${what} is wrong in ${wrong} of ${count} places. At [${index.join(", ")}] it ${numbers}`;
}

function comparison({ results, skipped }, mine) {
  const rows = results.map(({ name, call, outputs, agrees, reasons }, index) => {
    const [tensor] = Object.values(outputs);
    const badges = [
      index === 0 ? ["reference", ""] : agrees ? ["same", "good"] : ["differs", "warning"],
      ...(mine && matches(tensor, mine) ? [["matches yours", "mine"]] : []),
    ];
    return [
      [lossLink(name), hint(code(call.text)), reasons.length > 0 && bullets(reasons)],
      [
        h("div", { class: "value" }, valuesText(tensor)),
        badges.map(([text, tone]) => h("span", { class: `badge ${tone}` }, text)),
      ],
    ];
  });
  return [
    table("Frameworks", ["Call", "Value"], rows, "comparison"),
    skipped.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, `${skipped.length} cannot take this call`),
        bullets(skipped.map(({ name, reason }) => `\`${name}\`: ${reason}`)),
      ),
  ];
}

function matches({ data }, mine) {
  const close = (value, index) =>
    printsAs(value, mine.data[index], mine.fineness) || Math.abs(value / mine.data[index] - 1) < 1e-6;
  return data.length === mine.data.length && data.every(close);
}

function valuesText({ data }) {
  return (
    data
      .slice(0, MOST_VALUES)
      .map((value) => numberText(value))
      .join(", ") + (data.length > MOST_VALUES ? ", …" : "")
  );
}
