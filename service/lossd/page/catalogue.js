// The list of losses at the side, and its search.

import { searchLosses } from "./api.js";
import { fill, h } from "./dom.js";
import { address } from "./links.js";
import { newest } from "./newest.js";

const [drawer, search, found, matches] = ["catalogue", "search", "found", "matches"].map((id) =>
  document.getElementById(id),
);
const narrow = matchMedia("(width < 56rem)");
let shown = { listing: { losses: [] } };
let [results, opensFirst] = [null, false];

export const frameworkTitle = (loss) => loss.framework_title ?? "Plain names";

/** Links lead to the tab that is open, so that one loss after another can be plotted or tried. */
export function showCatalogue(listing, current, tab) {
  shown = { listing, current, tab };
  drawer.open = !narrow.matches;
  render();
  const link = matches.querySelector("[aria-current]");
  if (link && drawer.open) matches.scrollTop += overhang(link);
}

// scrollIntoView would also move the place from which Tab starts.
function overhang(link) {
  const [inner, outer] = [link, matches].map((each) => each.getBoundingClientRect());
  return inner.top < outer.top || inner.bottom > outer.bottom ? inner.top - outer.top - outer.height / 3 : 0;
}

function render() {
  const all = shown.listing.losses;
  const chosen = results ?? all;
  found.textContent = results ? `${chosen.length} of ${all.length} match` : `${all.length} losses`;
  fill(
    matches,
    [...Map.groupBy(chosen, frameworkTitle)].map(([title, losses]) => [
      h("h2", {}, title),
      h("ul", {}, losses.map(entry)),
    ]),
  );
  // The list is one stop for Tab, and the arrow keys move within it.
  (matches.querySelector("[aria-current]") ?? matches.querySelector("a"))?.removeAttribute("tabindex");
}

function entry({ name, summary, framework }) {
  const href = address(["losses", name, shown.tab].filter(Boolean));
  const current = name === shown.current && "page";
  const attributes = { href, title: summary, tabindex: -1, "aria-label": name, "aria-current": current };
  return h("li", {}, h("a", attributes, framework ? name.replace(`${framework}.`, "") : name));
}

function show(losses) {
  results = losses;
  render();
  if (opensFirst) matches.querySelector("a")?.click();
  opensFirst = false;
}

function fail(error) {
  fill(matches);
  found.textContent = error.message;
}

const find = async (signal) => (search.value.trim() ? (await searchLosses(search.value, signal)).losses : null);
const refresh = newest(matches, find, show, fail);

search.addEventListener("input", () => {
  opensFirst = false;
  refresh();
});
narrow.addEventListener("change", () => (drawer.open = !narrow.matches));
drawer.addEventListener("keydown", (event) => {
  const stops = [search, ...matches.querySelectorAll("a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Enter" && event.target === search) {
    opensFirst = true;
    refresh();
  }
  if (step) {
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  }
});
