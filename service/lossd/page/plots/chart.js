// One chart of lines, drawn by uPlot in the colours of the style sheet.

import { h } from "../dom.js";
import { numberText } from "../tensors/display.js";

// Dashes keep curves apart where they coincide, and for those who cannot tell the colours.
const DASHES = [[], [9, 6], [2, 5], [14, 5, 3, 5], [5, 5], [1, 9]];
export const MOST_LINES = DASHES.length;

const dark = matchMedia("(prefers-color-scheme: dark)");
const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export function chart(title, xLabel) {
  const holder = h("div", { class: "chart" });
  let [plot, names, shown] = [null, null, false];
  const size = () => ({ width: holder.clientWidth, height: Math.min(300, Math.max(220, 0.62 * holder.clientWidth)) });
  const repaint = () => plot?.redraw(false);
  const observer = new ResizeObserver(() => {
    shown ||= holder.isConnected;
    if (holder.isConnected || !shown) return plot?.setSize(size());
    observer.disconnect();
    dark.removeEventListener("change", repaint);
    plot?.destroy();
  });
  observer.observe(holder);
  dark.addEventListener("change", repaint);

  /** Each line is `{name, style, ys}`. */
  function draw(xs, lines) {
    const data = [xs, ...lines.map(({ ys }) => ys.map(plottable))];
    const drawn = lines.map(({ name, style }) => [name, style]).join();
    if (drawn === names) return plot.setData(data);
    names = drawn;
    plot?.destroy();
    plot = new uPlot({ ...size(), ...options(xLabel, lines) }, data, holder);
    const ariaLabel = `${title} against the ${xLabel}, for ${lines.map(({ name }) => name).join(", ")}`;
    Object.assign(plot.ctx.canvas, { role: "img", ariaLabel });
  }
  return { element: h("figure", {}, h("figcaption", {}, title), holder), draw };
}

/** What is beyond any axis leaves a gap. Without its last digits, a constant is drawn flat. */
const plottable = (y) => (Math.abs(y) < 1e30 ? Number(y.toPrecision(12)) : null);

function options(xLabel, lines) {
  const font = "12px system-ui, sans-serif";
  const rule = { stroke: colour("rule"), width: 1 };
  const axis = {
    stroke: colour("faint"),
    font,
    grid: rule,
    ticks: { ...rule, size: 4 },
    values: (_, ticks) => ticks.map(tickText),
  };
  const value = (_, number) => (number == null ? "" : numberText(number, 5));
  return {
    scales: { x: { time: false } },
    axes: [
      { ...axis, label: xLabel, labelFont: font, labelSize: 18, size: 28, space: (_, __, ...ends) => tickSpace(ends) },
      { ...axis, size: (_, labels) => 16 + 7.5 * longest(labels ?? []) },
    ],
    cursor: { y: false, drag: { x: false }, sync: { key: "curves" } },
    legend: {
      markers: { dash: (_, index) => ["solid", "dashed", "dotted"][lines[index - 1].style] ?? "dashed", width: 2 },
    },
    series: [
      { label: xLabel, value },
      ...lines.map(({ name, style }) => ({
        label: name,
        value,
        stroke: colour(`line-${style}`),
        width: 2.25,
        dash: DASHES[style].map((length) => length * devicePixelRatio),
        points: { show: false },
        pxAlign: 0,
      })),
    ],
  };
}

const longest = (labels) => Math.max(3, ...labels.map((label) => label.length));
const tickSpace = ([from, to]) => 26 + 7.5 * longest([from, to].map(tickText));

/** With every digit that a tick has. */
export function tickText(tick) {
  const rounded = Number(tick.toPrecision(12));
  return Math.abs(rounded) >= 1e7 ? rounded.toExponential() : numberText(rounded, 12);
}
