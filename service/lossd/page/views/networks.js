// The list of stored networks, which keeps up with the store.

import { listNetworks } from "../api.js";
import { code, fill, h, scroller, table } from "../dom.js";
import { address } from "../links.js";
import { failure, newest } from "../newest.js";
import { asCurl } from "../snippets.js";

const POLL_MS = 3000;
const EXAMPLE = { inputs: { x: { shape: [4] } }, layers: [{ name: "dense", type: "dense", units: 3 }] };

export const SOURCES = { layers: "JSON layers", onnx: "ONNX" };
export const counted = (number) => number.toLocaleString("en");
export const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export async function networksView(signal) {
  const [list, problem] = [h("div"), h("div", { tabindex: -1 })];
  let shown;

  // Only a list that has changed is drawn again, so that the focus and any selection stay.
  function show({ networks }) {
    fill(problem);
    if (JSON.stringify(networks) !== shown) fill(list, networks.length ? listView(networks) : emptyView());
    shown = JSON.stringify(networks);
  }

  show(await listNetworks(signal));
  const refresh = newest(problem, listNetworks, show, (error) => fill(problem, failure(error, refresh)));
  const timer = setInterval(() => {
    if (!list.isConnected) clearInterval(timer);
    else if (!document.hidden && !problem.hasAttribute("aria-busy") && !problem.contains(document.activeElement))
      refresh();
  }, POLL_MS);
  return [h("h1", {}, "Networks"), problem, list];
}

function emptyView() {
  return [
    h("p", { class: "lead" }, "None is stored yet. This stores one:"),
    h("div", { class: "card" }, scroller("curl", h("pre", {}, asCurl("v1/networks/first", EXAMPLE, "PUT")))),
  ];
}

function listView(networks) {
  const row = ({ name, error, version, source, parameter_count: size, created }) => [
    h("a", { href: address(["networks", name]) }, code(name)),
    ...(error
      ? ["", h("span", { class: "error" }, error), "", ""]
      : [version, SOURCES[source], counted(size), when(created)]),
  ];
  return table("Networks", ["Name", "Version", "Made from", "Parameters", "Changed"], networks.map(row));
}
