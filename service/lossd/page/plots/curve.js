// One loss in a plot: its controls, and the points that they give.

import { h, hint } from "../dom.js";
import { placeError } from "../fields.js";
import { lossLink } from "../links.js";
import { paramField, readParams } from "../params.js";
import { shapingParams, sweep } from "./sweeps.js";

/** `style` numbers its colour and dashes. `query` may set parameters, as in `huber_loss.delta=2`. */
export function curve(loss, style, query, remove) {
  const initial = (name, schema) =>
    query.get(`${loss.name}.${name}`) ?? ("default" in schema ? schema.default : loss.example.params[name]);
  const fields = Object.fromEntries(
    shapingParams(loss).map(([name, schema]) => [
      name,
      paramField(name, schema, { value: initial(name, schema), sliding: true }),
    ]),
  );
  const byPath = Object.fromEntries(Object.entries(fields).map(([name, each]) => [`params.${name}`, each]));
  const note = hint();
  const problem = h("p", { class: "error", role: "alert" });
  const element = h(
    "section",
    { class: "card curve", "aria-label": loss.name },
    h(
      "h3",
      {},
      lossLink(loss.name),
      remove && h("button", { "aria-label": `Remove ${loss.name}`, onclick: remove }, "×"),
    ),
    Object.values(fields).map((each) => each.element),
    note,
    problem,
  );
  element.style.setProperty("--line", `var(--line-${style})`);

  /** Undefined if the call is refused. The card then says why. */
  async function points(xs) {
    try {
      const params = readParams(fields);
      const { handed, ...swept } = await sweep(loss, params, xs);
      placeError(byPath, null);
      problem.textContent = "";
      note.textContent = handed ? `It is handed ${handed}; the gradient is still by the logit.` : "";
      return { name: loss.name, style, params, ...swept };
    } catch (error) {
      problem.textContent = placeError(byPath, error) ? "" : error.message;
      return undefined;
    }
  }
  return { name: loss.name, style, element, points };
}
