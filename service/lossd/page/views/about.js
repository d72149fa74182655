// A loss's arguments, and how each framework differs.

import { describeLoss } from "../api.js";
import { bullets, code, h, hint, prose, table } from "../dom.js";
import { lossLink } from "../links.js";
import { alternatives, choicesOf } from "../params.js";

const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
const SHAPE_NOTATION =
  "A letter is the length of one axis, `*` marks any number of axes, and nothing after the colon is one number. " +
  "An input marked `~` is broadcast to the shape that follows. Those marked `&` are broadcast against each other.";

export async function aboutView(loss, { signal }) {
  const related = await Promise.all(loss.related.map((name) => describeLoss(name, signal)));
  const params = Object.entries(loss.params);
  return [
    loss.description
      .split("\n\n")
      .slice(1)
      .map((paragraph) => h("p", {}, prose(paragraph))),
    loss.source && hint(`${loss.framework ? "It answers as" : "Its arguments follow"} ${loss.source}.`),
    loss.aliases.length > 0 && hint(`Also known as ${loss.aliases.join(", ")}.`),
    loss.quirks.length > 0 && [h("h2", {}, "Quirks"), bullets(loss.quirks)],
    h("h2", {}, "Inputs"),
    table("Inputs", ["Name", "Meaning", "Gradient"], Object.entries(loss.inputs).map(inputRow)),
    loss.shapes.length > 0 && shapes(loss.shapes),
    params.length > 0 && [
      h("h2", {}, "Parameters"),
      table("Parameters", ["Name", "Default", "Values", "Meaning"], params.map(paramRow)),
    ],
    related.length > 0 && [
      h("h2", {}, "How each framework differs"),
      h("div", { class: "cards wide" }, related.map(relative)),
    ],
  ];
}

function inputRow([name, { description, domain, required, differentiable }]) {
  const meaning = [!required && "Optional.", description, domain && `Must be ${domain}.`].filter(Boolean).join(" ");
  return [code(name), prose(meaning), differentiable ? "yes" : "no"];
}

function shapes(signatures) {
  return h(
    "details",
    {},
    h("summary", {}, "Shapes"),
    h(
      "ul",
      {},
      signatures.map((signature) => h("li", {}, code(signature))),
    ),
    hint(prose(SHAPE_NOTATION)),
  );
}

function paramRow([name, schema]) {
  const fallback = "default" in schema ? code(JSON.stringify(schema.default)) : "required";
  return [code(name), fallback, alternatives(schema).map(valuesText).join(", "), prose(schema.description ?? "")];
}

function valuesText(schema) {
  if (choicesOf(schema)) return choicesOf(schema).map(String).join(", ");
  const bounds = Object.entries(BOUNDS)
    .filter(([key]) => key in schema)
    .map(([key, sign]) => `${sign}\u00a0${schema[key]}`);
  return `${schema.type ?? ""} ${bounds.join(" and ")}`.trim();
}

function relative({ name, framework, source, quirks }) {
  const plainly = framework ? "No known difference." : "The mathematically right value and the true derivative.";
  return h(
    "section",
    { class: "card" },
    h("h3", {}, lossLink(name), framework && h("span", { class: "hint" }, source)),
    quirks.length ? bullets(quirks) : hint(plainly),
  );
}
