// Losses and their gradients, overlaid.

import { describeLoss, listLosses, Refusal } from "../api.js";
import { fill, h, hint, notice, table } from "../dom.js";
import { field } from "../fields.js";
import { frameworkName } from "../frameworks.js";
import { address } from "../links.js";
import { newest } from "../newest.js";
import { chart, MOST_LINES } from "../plots/chart.js";
import { curve } from "../plots/curve.js";
import { kindOf } from "../plots/sweeps.js";
import { numberText } from "../tensors/display.js";

const STEPS = 400;
const STEPS_A_ROW = 20;

/** `query` may name further losses (`with`), their parameters, and the range (`from`, `to`). */
export async function plotView(loss, query) {
  const axis = kindOf(loss)?.axis;
  if (!axis)
    return hint(
      "This loss is not a function of one error or one logit, so it has no curve. Try it on tensors instead.",
    );
  const peers = (await listLosses()).filter((other) => kindOf(other)?.axis === axis);
  const curves = [curve(loss, 0, query)];
  const charts = { values: chart("Loss", axis.label), slopes: chart("Gradient", axis.label) };
  const ends = ["from", "to"].map((name, end) =>
    h("input", { type: "number", step: "any", value: query.get(name) ?? axis.range[end] }),
  );
  const [cards, problem, numbers] = [h("div", { class: "cards" }), h("div"), h("div")];
  const link = h("a", {}, "Link to this plot");
  const picker = h("select");
  const add = h("button", { onclick: () => overlay(picker.value).then(changed, complain) }, "Add");
  const view = h(
    "div",
    { class: "plot", oninput: (event) => event.target !== picker && changed() },
    h(
      "div",
      { class: "charts card" },
      Object.values(charts).map((each) => each.element),
    ),
    problem,
    cards,
    h(
      "div",
      { class: "toolbar" },
      field("Overlay", picker).element,
      add,
      field("From", ends[0]).element,
      field("To", ends[1]).element,
    ),
    hint(`${axis.meaning} The server computes every point. `, link),
    h("details", {}, h("summary", {}, "The points, as a table"), numbers),
  );

  async function overlay(name) {
    const other = await describeLoss(name);
    const style = [...Array(MOST_LINES).keys()].find((free) => curves.every((each) => each.style !== free));
    if (style === undefined || kindOf(other)?.axis !== axis || curves.some((each) => each.name === name)) return;
    const added = curve(other, style, query, () => {
      curves.splice(curves.indexOf(added), 1);
      arrange();
      picker.focus();
      changed();
    });
    curves.push(added);
    arrange();
  }

  function arrange() {
    fill(
      cards,
      curves.map((each) => each.element),
    );
    fill(
      picker,
      choices(
        peers.filter((other) => curves.every((each) => each.name !== other.name)),
        loss.related,
      ),
    );
    add.disabled = curves.length === MOST_LINES;
  }

  async function points() {
    const [from, to] = ends.map((end) => end.valueAsNumber);
    if (!(from < to && to - from < 1e30)) throw new Refusal("From and To must be numbers, and From the smaller");
    const xs = Array.from({ length: STEPS + 1 }, (_, step) => (from * (STEPS - step) + to * step) / STEPS);
    return { xs, lines: (await Promise.all(curves.map((each) => each.points(xs)))).filter(Boolean) };
  }

  function draw({ xs, lines }) {
    fill(problem);
    fill(numbers, pointsTable(axis, xs, lines));
    for (const [part, each] of Object.entries(charts))
      each.draw(
        xs,
        lines.map((line) => ({ ...line, ys: line[part] })),
      );
    link.href = addressOf(loss, xs, lines);
  }

  const complain = (error) => fill(problem, notice("bad", error.message));
  const changed = newest(view, points, draw, complain, { interim: true });
  for (const name of query.get("with")?.split(",") ?? []) await overlay(name);
  arrange();
  changed();
  return view;
}

function addressOf(loss, xs, lines) {
  const others = lines.map(({ name }) => name).filter((name) => name !== loss.name);
  const settings = lines.flatMap(({ name, params }) =>
    Object.entries(params).map(([key, value]) => [`${name}.${key}`, Array.isArray(value) ? `[${value}]` : value]),
  );
  return address(
    ["losses", loss.name, "plot"],
    [...(others.length ? [["with", others]] : []), ...settings, ["from", xs[0]], ["to", xs.at(-1)]],
  );
}

/** The same loss in other frameworks comes first. */
function choices(losses, related) {
  const groupOf = (loss) => (related.includes(loss.name) ? "The same loss elsewhere" : frameworkName(loss.framework));
  const ordered = [...losses.filter((loss) => related.includes(loss.name)), ...losses];
  return [...new Set(ordered.map(groupOf))].map((label) =>
    h(
      "optgroup",
      { label },
      losses.filter((loss) => groupOf(loss) === label).map((loss) => h("option", {}, loss.name)),
    ),
  );
}

function pointsTable(axis, xs, lines) {
  const columns = [xs, ...lines.flatMap((line) => [line.values, line.slopes])];
  const rows = [...xs.keys()]
    .filter((step) => step % STEPS_A_ROW === 0)
    .map((step) => columns.map((column) => numberText(column[step])));
  return table("Points", [axis.label, ...lines.flatMap((line) => [line.name, "gradient"])], rows, "numbers");
}
