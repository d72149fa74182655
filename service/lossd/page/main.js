// Showing the view that the address names.

import { listLosses } from "./api.js";
import { showCatalogue } from "./catalogue.js";
import { fill, h, notice } from "./dom.js";
import { here } from "./links.js";
import { newest } from "./newest.js";
import { homeView } from "./views/home.js";
import { lossView } from "./views/loss.js";
import { networksView, networkView } from "./views/networks.js";

const main = document.querySelector("main");
let arrived = false;

async function build() {
  const { section, name, tab, query } = here();
  const inNetworks = section === "networks";
  document.getElementById("to-networks").ariaCurrent = inNetworks;
  document.getElementById("to-losses").ariaCurrent = !inNetworks;
  showCatalogue(await listLosses(), inNetworks ? undefined : name, tab);
  if (inNetworks) return name ? networkView(name, query.get("version")) : networksView();
  return name ? lossView(name, tab, query) : homeView();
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
  const again = h("button", { onclick: navigate }, "Try again");
  show([h("h1", {}, "This cannot be shown"), notice("bad", error.message), again]);
}

const navigate = newest(main, build, show, fail);

document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", navigate);
navigate();
