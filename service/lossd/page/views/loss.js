// One loss: its name and formula, above four tabs.

import { describeLoss } from "../api.js";
import { h, prose } from "../dom.js";
import { formula } from "../formula.js";
import { tabBar } from "../links.js";
import { aboutView } from "./about.js";
import { plotView } from "./plot.js";
import { tryView } from "./try.js";
import { whyView } from "./why.js";

const TABS = [
  { id: "about", title: "About", view: aboutView },
  { id: "plot", title: "Plot", view: plotView },
  { id: "try", title: "Try", view: tryView },
  { id: "why", title: "Why is mine different?", view: whyView },
];

export async function lossView(name, tabId, query, signal) {
  const loss = await describeLoss(name, signal);
  const open = TABS.find((tab) => tab.id === tabId) ?? TABS[0];
  return [
    h("h1", { class: "name" }, loss.name),
    h("p", { class: "lead" }, prose(loss.summary)),
    formula(loss),
    tabBar("Views of this loss", TABS, open, ["losses", name]),
    await open.view(loss, { query, signal }),
  ];
}
