// The answer to a call, and the same call as code.

import { compute, lossPath } from "../api.js";
import { h, scroller, warnings } from "../dom.js";
import { draftOf } from "../drafts.js";
import { field, select } from "../fields.js";
import { defined, mapValues } from "../objects.js";
import { asCurl, asPython } from "../snippets.js";
import { tensorView } from "../tensors/display.js";
import { FLOAT_TYPES } from "../tensors/printing.js";
import { callForm } from "./call-form.js";
import { callView } from "./call.js";

export function tryView(loss) {
  const draft = draftOf(["losses", loss.name]);
  const dtype = field("Float type", select(["automatic", ...FLOAT_TYPES], draft.get("dtype"), "dtype"));
  const call = callForm(loss, draft, { dtype });
  const grad = inputChoice("Gradient by", "grad", loss, draft, loss.example.grad);
  const hessian = inputChoice("Second derivatives by", "hessian", loss, draft, []);
  const above = h("section", { class: "card derivatives" }, grad.element, !loss.framework && hessian.element);

  async function answer(signal) {
    const { inputs, params } = call.read();
    const request = defined({
      inputs: mapValues(inputs, (pasted) => pasted.tensor),
      params: Object.keys(params).length ? params : undefined,
      grad: grad.read(),
      hessian: hessian.read(),
      dtype: dtype.control.selectedIndex ? dtype.control.value : undefined,
    });
    const reply = await compute(loss.name, request, signal);
    const tensors = (label, named = {}) => Object.entries(named).map(([name, each]) => tensorView(label + name, each));
    return [
      h(
        "section",
        { class: "card", "aria-label": "Result" },
        tensors("", reply.outputs),
        warnings(reply),
        tensors("gradient by ", reply.grads),
        tensors("second derivatives by ", reply.hessians),
      ),
      snippet("curl", asCurl(lossPath(loss.name), request)),
      snippet("Python", asPython(loss.name, request, loss.outputs[0])),
    ];
  }
  return callView({ form: call.form, above, fields: { ...call.fields, grad, hessian }, draft }, answer);
}

/** A box to tick for each differentiable input. */
function inputChoice(legend, path, loss, draft, ticked) {
  const boxes = Object.keys(loss.inputs)
    .filter((name) => loss.inputs[name].differentiable)
    .map((value) => {
      const name = `${path}.${value}`;
      const checked = (draft.get(name) ?? String(ticked.includes(value))) === "true";
      return h("input", { type: "checkbox", name, value, checked, "aria-label": `${legend} ${value}` });
    });
  const error = h("p", { class: "error", role: "alert" });
  const labelled = boxes.map((box) => h("label", {}, box, box.value));
  return {
    element: h("fieldset", {}, h("legend", {}, legend), labelled, error),
    complain: (message) => (error.textContent = message),
    read() {
      const names = boxes.filter((box) => box.checked).map((box) => box.value);
      return names.length ? names : undefined;
    },
  };
}

function snippet(title, text) {
  const listing = h("pre", {}, text);
  const button = h("button", { onclick: copy, "aria-label": `Copy the ${title}` }, "Copy");
  async function copy() {
    getSelection().selectAllChildren(listing);
    // Browsers lend the clipboard only to HTTPS and localhost.
    button.textContent = await (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
      () => "Copied",
      () => "Selected",
    );
  }
  return h("section", { class: "card snippet" }, h("h3", {}, title, button), scroller(title, listing));
}
