// The list of losses at the side, and its search.

import { fill, h } from "./dom.js";
import { frameworkName } from "./frameworks.js";
import { address } from "./links.js";

const [drawer, search, found, matches] = ["catalogue", "search", "found", "matches"].map((id) =>
  document.getElementById(id),
);
const narrow = matchMedia("(width < 56rem)");
let shown = { losses: [] };

/** Links lead to the tab that is open, so that one loss after another can be plotted or tried. */
export function showCatalogue(losses, current, tab) {
  shown = { losses, current, tab };
  drawer.open = !narrow.matches;
  render();
  const link = matches.querySelector("[aria-current]");
  if (link && drawer.open) link.scrollIntoView({ block: "nearest" });
}

function render() {
  const words = search.value.split(/\s+/).map(squeezed).filter(Boolean);
  const having = (text) => shown.losses.filter((loss) => words.every((word) => text(loss).includes(word)));
  const byName = having(names);
  const chosen = [...new Set([...byName, ...having((loss) => `${names(loss)} ${squeezed(loss.summary)}`)])];
  const frameworks = [...new Set(chosen.map((loss) => loss.framework))];
  found.textContent = words.length ? `${chosen.length} of ${shown.losses.length} match` : `${chosen.length} losses`;
  fill(
    matches,
    frameworks.map((framework) => [
      h("h2", {}, frameworkName(framework)),
      h("ul", {}, chosen.filter((loss) => loss.framework === framework).map(entry)),
    ]),
  );
}

function entry({ name, summary, framework }) {
  const href = address(["losses", name, shown.tab].filter(Boolean));
  const attributes = { href, title: summary, "aria-label": name, "aria-current": name === shown.current && "page" };
  return h("li", {}, h("a", attributes, framework ? name.slice(framework.length + 1) : name));
}

const squeezed = (text) => text.toLowerCase().replace(/[^\p{L}\d]/gu, "");

/** With the initials, so that `bce` finds binary_cross_entropy and `mae` finds keras.MeanAbsoluteError. */
function names({ name, like, framework }) {
  const initials = name
    .split(".")
    .at(-1)
    .match(/^.|(?<=_).|[A-Z]/g)
    .join("");
  return [name, like ?? "", framework ? frameworkName(framework) : "", initials].map(squeezed).join(" ");
}

search.addEventListener("input", render);
narrow.addEventListener("change", () => (drawer.open = !narrow.matches));
drawer.addEventListener("keydown", (event) => {
  const stops = [search, ...matches.querySelectorAll("a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Enter" && event.target === search) stops[1]?.click();
  if (step) {
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  }
});
