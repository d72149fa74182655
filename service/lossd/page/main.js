// Showing the view that the address names.

import { listLosses } from "./api.js";
import { showCatalogue } from "./catalogue.js";
import { fill, h } from "./dom.js";
import { here } from "./links.js";
import { failure, Late, newest } from "./newest.js";
import { homeView } from "./views/home.js";
import { lossView } from "./views/loss.js";
import { networkView } from "./views/network.js";
import { networksView } from "./views/networks.js";

const main = document.querySelector("main");
let arrived = false;

async function build(signal) {
  const { section, name, tab, query } = here();
  const inNetworks = section === "networks";
  document.getElementById("to-networks").ariaCurrent = inNetworks;
  document.getElementById("to-losses").ariaCurrent = !inNetworks;
  showCatalogue(await listLosses(signal), ...(inNetworks ? [] : [name, tab]));
  if (inNetworks) return name ? networkView(name, tab, query, signal) : networksView(signal);
  return name ? lossView(name, tab, query, signal) : homeView(query, signal);
}

function show(view) {
  const onTabs = document.activeElement.closest(".tabs");
  fill(main, view);
  document.title = `${main.querySelector("h1").textContent} · lossd`;
  if (onTabs) main.querySelector(".tabs [aria-current]")?.focus();
  else if (arrived) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  arrived = true;
}

function fail(error) {
  const view = [h("h1", {}, error instanceof Late ? "Waiting" : "This cannot be shown"), failure(error, navigate)];
  if (error instanceof Late) fill(main, view);
  else show(view);
}

const navigate = newest(main, build, show, fail);

document.getElementById("skip").addEventListener("click", () => main.focus());
// A link to the view that is shown changes no address, but should show it afresh.
addEventListener("click", ({ target }) => target.closest("a")?.href === location.href && navigate());
addEventListener("hashchange", navigate);
navigate();
