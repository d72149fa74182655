// One loss in a plot: its controls, and the points that they give.

import { traceCurve } from "../api.js";
import { fill, h, hint } from "../dom.js";
import { elements, placeError, textOf } from "../fields.js";
import { lossLink } from "../links.js";
import { filterValues, mapValues, under } from "../objects.js";
import { alternatives, choicesOf, paramField, paramText, readParams } from "../params.js";
import { startingText } from "../views/call-form.js";

// These say how a batch is laid out or combined, which the server decides for a curve.
const OF_THE_BATCH = ["reduction", "size_average", "num_items_in_batch", "dtype"];

/** `given` maps the name of a parameter or a held input to its text, where that is not the usual one. */
export function curve(loss, given, remove) {
  const params = mapValues(shapingParams(loss), (schema, name) =>
    paramField(`params.${name}`, name, schema, { text: given(name) ?? startingText(loss, name), sliding: true }),
  );
  const held = mapValues(loss.curve.held, (value, name) =>
    paramField(`held.${name}`, name, { type: "number", default: value }, { text: given(name) }),
  );
  const byPath = { ...under("params", params), ...under("held", held) };
  const [notes, problem] = [h("div"), h("p", { class: "error", role: "alert" })];
  const [count, button] = [h("span", { class: "hint" }), remove && h("button", { onclick: remove }, "×")];
  const element = h(
    "section",
    { class: "card curve" },
    h("h3", {}, h("span", {}, lossLink(loss.name), count), button),
    elements(params),
    h("div", { class: "held" }, elements(held)),
    notes,
    problem,
  );
  const line = {};

  /** `style` numbers its colour and dashes, and `copy` counts the curves of this loss, from 1. */
  function place(style, copy) {
    count.textContent = copy > 1 ? ` (${copy})` : "";
    Object.assign(line, { style, name: loss.name + count.textContent });
    element.style.setProperty("--line", `var(--line-${style})`);
    element.ariaLabel = line.name;
    button?.setAttribute("aria-label", `Remove ${line.name}`);
  }

  /** The texts that are not at their defaults. */
  function settings() {
    const defaults = { ...loss.defaults, ...loss.curve.held };
    const texts = mapValues({ ...params, ...held }, (each) => textOf(each.control).trim());
    return filterValues(texts, (text, name) => text && !(name in defaults && text === paramText(defaults[name])));
  }

  /** Undefined if the server refuses this curve alone. The card then says why. */
  async function points(range, signal) {
    try {
      const hidden = filterValues(loss.example.params, (_, name) => !(name in loss.defaults || name in params));
      const request = { ...range, params: { ...hidden, ...readParams(params) }, held: readParams(held) };
      const reply = await traceCurve(loss.name, request, signal);
      placeError(byPath, null);
      problem.textContent = "";
      const handed = reply.given && `It is given ${reply.given}; the derivatives are by the ${loss.curve.label}.`;
      fill(
        notes,
        [handed, ...reply.warnings.map(({ message }) => message)].filter(Boolean).map((text) => hint(text)),
      );
      return { ...line, ...reply };
    } catch (error) {
      if (!error.field) throw error;
      fill(notes);
      problem.textContent = placeError(byPath, error) ? "" : error.message;
      return undefined;
    }
  }
  return { loss, element, place, settings, points };
}

/** Switches, choices and real numbers. A whole number is an id, an axis or a count. */
function shapingParams(loss) {
  const ofTheBatch = OF_THE_BATCH.map((option) => loss.options[option]);
  const shapes = (each) => each.type === "number" || (each.type !== "null" && choicesOf(each));
  return filterValues(loss.params, (schema, name) => !ofTheBatch.includes(name) && alternatives(schema).some(shapes));
}
