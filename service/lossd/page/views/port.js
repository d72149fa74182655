// A port's values beside the network's: the first layer that is wrong, and why.

import { Refusal, verifyNetwork } from "../api.js";
import { badge, code, fill, h, hint, table } from "../dom.js";
import { draftOf } from "../drafts.js";
import { elements, field } from "../fields.js";
import { defined, mapValues, under } from "../objects.js";
import { numberText, shapeText } from "../tensors/display.js";
import { PASTING, tensorField } from "../tensors/field.js";
import { printingFields } from "../tensors/printing.js";
import { callView, resetButton } from "./call.js";
import { checkText, verdictView } from "./verdict.js";

const FILE = "A request as JSON, or safetensors with keys such as `inputs.x` and `candidate.outputs.conv1`.";

export function portView(network) {
  const draft = draftOf(["networks", network.name]);
  const shapes = { ...Object.fromEntries(network.layers.map((layer) => [layer.name, layer])), ...network.outputs };
  const shapeOf = ({ shape }) => (shape && network.batched ? ["batch", ...shape] : shape);
  const box = (path, label, declared) =>
    tensorField(path, label, declared.shape ? shapeText(shapeOf(declared).map((size) => size ?? "any")) : "", draft);
  const inputs = mapValues(network.inputs, (declared, name) => box(`inputs.${name}`, name, declared));
  const [values, valueBoxes] = [Object.create(null), h("div")];
  const printing = printingFields(draft);
  const file = field("A saved case", h("input", { type: "file", accept: ".json,.safetensors" }), FILE);
  const layer = field("Add a layer", h("input", { list: "layers", autocomplete: "off", oninput: stop, onkeydown }));
  const fields = { ...under("inputs", inputs), ...printing.fields };

  function addBox(name) {
    const path = `candidate.outputs.${name}`;
    fields[path] = values[name] = box(path, `Your ${name}`, shapes[name]);
    const inOrder = Object.keys(shapes).filter((each) => values[each]);
    fill(
      valueBoxes,
      inOrder.map((each) => values[each].element),
    );
  }

  function addChosen() {
    const name = layer.control.value.trim();
    const known = Object.hasOwn(shapes, name);
    layer.complain(known ? "" : "no layer has that name; About lists them");
    if (!known) return;
    if (!values[name]) addBox(name);
    layer.control.value = "";
    values[name].control.focus();
  }

  function onkeydown(event) {
    if (event.key !== "Enter") return;
    event.preventDefault();
    addChosen();
  }

  function typedRequest() {
    const read = (declared) => (each, name) => each.read({ axes: shapeOf(declared[name])?.length });
    const [given, outputs] = [mapValues(inputs, read(network.inputs)), defined(mapValues(values, read(shapes)))];
    if (!Object.keys(outputs).length) return undefined;
    for (const name of Object.keys(given).filter((key) => !given[key])) {
      throw new Refusal(`${name} is required`, `inputs.${name}`);
    }
    return printing.request(given, { outputs });
  }

  async function answer(signal) {
    const [saved] = file.control.files;
    typed.disabled = Boolean(saved);
    drop.hidden = !saved;
    const request = saved ? asBody(saved) : typedRequest();
    if (!request) return h("section", { class: "card" }, hint(INVITATION));
    const reply = await verifyNetwork(network.name, network.version, request, signal).catch((error) => {
      throw saved ? new Refusal(`${saved.name}: ${error.message}`) : error;
    });
    return replyView(reply);
  }

  function dropFile() {
    file.control.value = "";
    file.control.focus();
    file.control.dispatchEvent(new Event("input", { bubbles: true }));
  }

  for (const name of Object.keys(shapes)) {
    if (Object.hasOwn(network.outputs, name) || draft.get(`candidate.outputs.${name}`)) addBox(name);
  }
  const drop = h("button", { onclick: dropFile, hidden: true }, "Paste instead");
  const typed = h(
    "fieldset",
    { class: "card typed", "aria-label": "Pasted values" },
    elements(inputs),
    valueBoxes,
    h("div", { class: "toolbar" }, layer.element, h("button", { onclick: addChosen }, "Add")),
    h(
      "datalist",
      { id: "layers" },
      Object.keys(shapes).map((value) => h("option", { value })),
    ),
    h("div", { class: "printing" }, elements(printing.fields)),
    hint(PASTING, " ", resetButton("Clear", draft)),
  );
  return callView({ form: [typed, h("section", { class: "card" }, file.element, drop)], fields, draft }, answer);
}

const INVITATION =
  "Paste the inputs, and what your port gives for them. The output is enough to start with. With the values of " +
  "layers too, lossd names the first one that is wrong. For tensors too large to paste, choose a saved case.";

const stop = (event) => event.stopPropagation();

const asBody = (file) =>
  file.slice(0, file.size, /\.safetensors$/i.test(file.name) ? "application/x-safetensors" : "application/json");

function replyView(reply) {
  const { first, checks, unmatched } = reply;
  const entries = Object.entries(checks);
  const failed = entries.filter(([, check]) => !check.ok);
  const [path, check] = failed.find(([each]) => each === `outputs.${first}`) ?? failed[0] ?? [];
  const lines = [
    first && ["The first wrong layer is ", code(first), "."],
    path
      ? checkText(path, check, path === `outputs.${first}` ? "Its value" : undefined)
      : `Checked: ${entries.length} ${entries.length === 1 ? "tensor" : "tensors"}.`,
  ];
  const row = ([each, { ok, wrong, count, got, want }]) => [
    code(each.replace(/^outputs\./, "").replace(/^grads\./, "gradient by ")),
    ok ? badge("right", "good") : badge(each === `outputs.${first}` ? "first wrong" : "wrong", "bad"),
    `${wrong} of ${count}`,
    ...[got, want].map((value) => (value === undefined ? "" : numberText(value))),
  ];
  return [
    h("section", { class: "card", "aria-label": "Verdict" }, verdictView(reply, lines.filter(Boolean))),
    h(
      "section",
      { class: "card" },
      h("h3", {}, "Each value, given your own inputs to it"),
      table("Checks", ["Value", "Verdict", "Wrong", "Yours, at the worst", "Right"], entries.map(row)),
      unmatched.length > 0 && hint("No layer has these names, so they were not checked: ", unmatched.join(", ")),
    ),
  ];
}
