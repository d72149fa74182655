// Losses and their derivatives, overlaid. The address always says what is drawn.

import { describeLoss, listLosses, Refusal } from "../api.js";
import { frameworkTitle } from "../catalogue.js";
import { fill, h, hint, notice, table } from "../dom.js";
import { field } from "../fields.js";
import { address } from "../links.js";
import { failure, newest } from "../newest.js";
import { chart, MOST_LINES } from "../plots/chart.js";
import { curve } from "../plots/curve.js";
import { numberText } from "../tensors/display.js";

const POINTS_A_ROW = 20;
const SLIDER_PAUSE_MS = 150; // browsers refuse an address that changes too often
const CHARTS = { values: "Loss", slopes: "Gradient", second_derivatives: "Second derivative" };

/**
 * `query` may name further losses (`with`), the range (`from`, `to`) and settings, such as `huber_loss.delta=2`, or
 * `huber_loss~2.delta=3` for a second curve of that loss. `parts` is the address that it follows.
 */
export async function plotView(loss, { query, signal, parts = ["losses", loss.name, "plot"] }) {
  if (!loss.curve) return hint("This loss is not a function of one number, so it has no curve. Try it on tensors.");
  const { label, meaning, start, stop } = loss.curve;
  const listing = await listLosses(signal);
  const peers = listing.losses.filter((other) => other.plotted_against === label);
  const curves = [curve(loss, (name) => query.get(`${loss.name}.${name}`) ?? undefined)];
  const charts = Object.entries(CHARTS).map(([part, title]) => ({ part, ...chart(title, label) }));
  const ends = Object.entries({ from: start, to: stop }).map(([name, value]) =>
    h("input", { type: "number", step: "any", value: query.get(name) ?? value }),
  );
  const [cards, problem, leftOut, numbers] = [h("div", { class: "cards" }), h("div"), h("div"), h("div")];
  const link = h("a", {}, "Link to this plot");
  const picker = h("select", {}, choices(peers, loss));
  const add = h("button", { onclick: () => addPicked().catch(complain) }, "Add");
  const drawing = h(
    "div",
    { class: "charts card" },
    charts.map((each) => each.element),
  );
  const view = h(
    "div",
    { class: "plot", tabindex: -1, oninput: ({ target }) => target !== picker && changed(target) },
    leftOut,
    problem,
    drawing,
    cards,
    h(
      "div",
      { class: "toolbar" },
      field("Overlay", picker).element,
      add,
      field("From", ends[0]).element,
      field("To", ends[1]).element,
    ),
    hint(`${meaning} The server computes every point. `, link),
    h("details", {}, h("summary", {}, "The points, as a table"), numbers),
  );
  let pause;

  const keyOf = (name, copy) => (copy > 1 ? `${name}~${copy}` : name);
  const copies = (name, before = curves.length) =>
    curves.slice(0, before).filter((each) => each.loss.name === name).length;

  function overlay(other, given) {
    // What an overlay must be given, it takes from the first curve, so that the two differ only as the losses do.
    const inherited = (name) => (name in other.params && !(name in other.defaults) ? firstText(name) : undefined);
    const added = curve(
      other,
      (name) => given(name) ?? inherited(name),
      () => {
        curves.splice(curves.indexOf(added), 1);
        picker.focus();
        changed();
      },
    );
    curves.push(added);
  }

  const firstText = (name) => curves[0].settings()[name] ?? loss.defaults[name]?.toString();

  async function addPicked() {
    const other = await describeLoss(picker.value);
    const alike = other === loss || loss.related.includes(other.name);
    if (curves.length < MOST_LINES) overlay(other, (name) => (alike ? curves[0].settings()[name] : undefined));
    changed();
  }

  function arrange() {
    for (const [index, each] of curves.entries()) each.place(index, copies(each.loss.name, index) + 1);
    fill(
      cards,
      curves.map((each) => each.element),
    );
    add.disabled = curves.length === MOST_LINES;
  }

  function currentAddress() {
    const others = curves.slice(1).map((each) => each.loss.name);
    const settings = curves.flatMap(({ loss: { name }, settings }, index) =>
      Object.entries(settings()).map(([key, text]) => [`${keyOf(name, copies(name, index) + 1)}.${key}`, text]),
    );
    return address(parts, [
      ...(others.length ? [["with", others]] : []),
      ...settings,
      ["from", ends[0].value],
      ["to", ends[1].value],
    ]);
  }

  /** Without a `control`, it is the set of curves that has changed. */
  function changed(control) {
    if (!control) arrange();
    link.href = currentAddress();
    const follow = () => view.isConnected && history.replaceState(null, "", link.href);
    clearTimeout(pause);
    if (control?.type === "range") pause = setTimeout(follow, SLIDER_PAUSE_MS);
    else follow();
    redraw();
  }

  async function points(signal) {
    const [from, to] = ends.map((end) => end.valueAsNumber);
    if (!(from < to && Math.max(-from, to) < 1e30))
      throw new Refusal("From and To must be numbers, and From the smaller");
    const lines = await Promise.all(curves.map((each) => each.points({ start: from, stop: to }, signal)));
    return lines.filter(Boolean);
  }

  function draw(lines) {
    fill(problem);
    drawing.classList.remove("stale");
    const xs = lines[0]?.x ?? [];
    fill(numbers, pointsTable(label, xs, lines));
    for (const { part, element, draw } of charts) {
      const drawn = lines.filter((line) => line[part]).map((line) => ({ ...line, ys: line[part] }));
      element.hidden = part === "second_derivatives" && !drawn.length;
      draw(xs, drawn);
    }
  }

  function complain(error) {
    fill(problem, failure(error, redraw));
    fill(numbers);
    drawing.classList.add("stale");
  }

  const redraw = newest(view, points, draw, complain, { interim: true });
  const unknown = [];
  for (const name of query.get("with")?.split(",").filter(Boolean) ?? []) {
    const key = keyOf(name, copies(name) + 1);
    if (curves.length === MOST_LINES || !peers.some((each) => each.name === name)) unknown.push(name);
    else overlay(await describeLoss(name, signal), (setting) => query.get(`${key}.${setting}`));
  }
  const why = `a plot holds ${MOST_LINES} curves, of losses that are functions of the ${label}`;
  fill(leftOut, unknown.length > 0 && notice("warning", `Left out: ${unknown.join(", ")}; ${why}.`));
  charts.at(-1).element.hidden = curves.every((each) => each.loss.framework);
  changed();
  return view;
}

/** The same loss in other frameworks comes first, and then the loss itself, to be given other parameters. */
function choices(losses, loss) {
  const rank = ({ name }) => (loss.related.includes(name) ? 0 : name === loss.name ? 1 : 2);
  const groupOf = (each) =>
    ["The same loss elsewhere", "With other parameters", frameworkTitle(each)][rank(each)];
  const groups = Map.groupBy(
    losses.toSorted((one, other) => rank(one) - rank(other)),
    groupOf,
  );
  return [...groups].map(([label, group]) =>
    h(
      "optgroup",
      { label },
      group.map(({ name }) => h("option", {}, name)),
    ),
  );
}

function pointsTable(label, xs, lines) {
  const columns = [xs, ...lines.flatMap((line) => [line.values, line.slopes])];
  const rows = [...xs.keys()]
    .filter((step) => step % POINTS_A_ROW === 0)
    .map((step) => columns.map((column) => numberText(column[step])));
  return table("Points", [label, ...lines.flatMap((line) => [line.name, "gradient"])], rows, "numbers");
}
