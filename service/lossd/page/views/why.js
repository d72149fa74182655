// Someone's own numbers beside the server's: the verdict, the cause, and what each framework gives.

import { compare, compute, verify } from "../api.js";
import { h, hint, warnings } from "../dom.js";
import { draftOf } from "../drafts.js";
import { elements } from "../fields.js";
import { defined, filterValues, mapValues, under } from "../objects.js";
import { tensorView } from "../tensors/display.js";
import { tensorField } from "../tensors/field.js";
import { printingFields } from "../tensors/printing.js";
import { callForm } from "./call-form.js";
import { callView } from "./call.js";
import { comparisonView } from "./comparison.js";
import { verdictView } from "./verdict.js";

export function whyView(loss) {
  const draft = draftOf(["losses", loss.name]);
  const [call, own, printing] = [callForm(loss, draft), ownForm(loss, draft), printingFields(draft)];
  const [[output], [prediction]] = [loss.outputs, loss.example.grad];

  async function answer(signal) {
    const { inputs, params } = call.read();
    // The right answer comes first, since its shape says how to read a line of cells.
    const right = await compute(loss.name, { ...printing.request(inputs, {}), params }, signal);
    const request = { ...printing.request(inputs, own.read(inputs, right.outputs)), params };
    const verdict = request.candidate && (await verify(loss.name, request, signal));
    const dtype = verdict ? Object.values(verdict.checks)[0].dtype : request.dtype;
    const frameworks =
      loss.related.length > 0 &&
      (await compare(loss.name, { ...request, dtype, grad: gradientsOf(request, prediction) }, signal).then(
        (reply) => comparisonView(reply, loss, () => ({ inputs: call.texts(), draft })),
        (error) => hint(error.message),
      ));
    return [
      h(
        "section",
        { class: "card", "aria-label": "Verdict" },
        tensorView(`${loss.name} gives`, right.outputs[output]),
        verdict ? verdictView(verdict) : [warnings(right), hint("Paste what your code gave for these inputs, above.")],
      ),
      frameworks &&
        h(
          "section",
          { class: "card", "aria-label": "Frameworks" },
          h("h3", {}, "The same call in each framework"),
          frameworks,
        ),
    ];
  }

  const above = h(
    "section",
    { class: "card own", "aria-label": "Your numbers" },
    own.element,
    h("div", { class: "printing" }, elements(printing.fields)),
    own.more,
  );
  const fields = { ...call.fields, ...own.fields, ...printing.fields };
  return callView({ form: call.form, above, fields, draft }, answer);
}

const gradientsOf = ({ candidate }, prediction) => [...new Set([prediction, ...Object.keys(candidate?.grads ?? {})])];

/** The main output and the prediction's gradient, and behind `more` the other derivatives. */
function ownForm(loss, draft) {
  const [[output], [prediction]] = [loss.outputs, loss.example.grad];
  const differentiable = filterValues(loss.inputs, (input) => input.differentiable);
  const boxes = (section, named, label, description) =>
    mapValues(named, (_, name) => tensorField(`candidate.${section}.${name}`, label + name, description, draft));
  const sections = {
    outputs: boxes("outputs", { [output]: null }, "Your ", "As your code printed it."),
    grads: boxes("grads", differentiable, "Your gradient by ", "Optional."),
    hessians: boxes("hessians", loss.framework ? {} : differentiable, "Your second derivatives by ", "The diagonal."),
  };
  const others = [
    ...Object.values(filterValues(sections.grads, (_, name) => name !== prediction)),
    ...Object.values(sections.hessians),
  ];
  const open = others.some((each) => each.control.value);

  function read(inputs, outputs) {
    const readBox = (due) => (box, name) => box.read({ axes: due[name]?.shape.length });
    return mapValues(sections, (named, section) =>
      defined(mapValues(named, readBox(section === "outputs" ? outputs : inputs))),
    );
  }

  return {
    read,
    fields: Object.assign({}, ...Object.entries(sections).map(([name, named]) => under(`candidate.${name}`, named))),
    element: elements([sections.outputs[output], sections.grads[prediction]]),
    more: others.length > 0 && h("details", { open }, h("summary", {}, "Other derivatives"), elements(others)),
  };
}
