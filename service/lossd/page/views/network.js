// One stored network: its layers, losses, shapes and versions, and a tab for verifying a port of it.

import { describeNetwork } from "../api.js";
import { badge, code, h, hint, notice, table } from "../dom.js";
import { address, lossLink, tabBar } from "../links.js";
import { counted, SOURCES, when } from "./networks.js";
import { portView } from "./port.js";

const ORIGINS = { put: "defined", weights: "weights loaded", train: "trained" };
const MOST_CLASSES = 20;
const TABS = [
  { id: "about", title: "About", view: aboutView },
  { id: "verify", title: "Verify a port", view: portView },
];

export async function networkView(name, tabId, query, signal) {
  const version = query.get("version");
  const network = await describeNetwork(name, version, signal);
  const open = TABS.find((tab) => tab.id === tabId) ?? TABS[0];
  const size = `${counted(network.parameter_count)} parameters`;
  return [
    h("h1", { class: "name" }, network.name),
    h("p", { class: "lead" }, `Version ${network.version}, from ${SOURCES[network.source]}, with ${size}.`),
    network.runtime === "onnxruntime" &&
      notice("mine", h("strong", {}, "onnxruntime runs it, forward only: "), network.runtime_reason),
    tabBar("Views of this network", TABS, open, ["networks", name], version ? { version } : {}),
    open.view(network),
  ];
}

function aboutView(network) {
  const shape = (lengths) => shapeCode(lengths && network.batched ? ["batch", ...lengths] : lengths);
  const tensors = (kind, named, show) =>
    Object.entries(named).map(([key, each]) => [
      code(key),
      kind,
      each.dtype ?? "",
      show(each.shape),
      classesText(each),
    ]);
  const layerRow = ({ name, type, from, shape: lengths, ...options }) => [
    code(name),
    type,
    from.join(", "),
    shape(lengths),
    optionsText(options),
  ];
  const ports = ["Name", "Kind", "Type", "Shape", "Classes"];
  const losses = [network.loss ?? []].flat();
  return [
    section("Inputs and outputs", ports, [
      ...tensors("input", network.inputs, shape),
      ...tensors("output", network.outputs, shape),
    ]),
    section(losses.length > 1 ? "Losses" : "Loss", ["Name", "On", "Weight", "Parameters"], losses.map(lossRow)),
    section("Layers", ["Name", "Type", "From", "Output shape", "Options"], network.layers.map(layerRow)),
    section("Weights", ports, [
      ...tensors("parameter", network.parameters, shapeCode),
      ...tensors("buffer", network.buffers, shapeCode),
    ]),
    section(
      "Versions",
      ["Version", "How", "Training steps", "Created"],
      network.history.map((each) => versionRow(each, network.version)),
    ),
    olderVersions(network),
  ];
}

function lossRow({ name, output, weight = "", params }) {
  const on = typeof output === "string" ? code(output) : optionsText(output ?? {}, String);
  return [name ? lossLink(name) : "the output itself", on, weight, optionsText(params)];
}

function classesText({ classes }) {
  if (!classes) return "";
  const more = classes.length - MOST_CLASSES;
  return classes.slice(0, MOST_CLASSES).join(", ") + (more > 0 ? ` and ${counted(more)} more` : "");
}

/** Columns with nothing in them are left out: the nodes of an ONNX model have no options. */
function section(title, headings, rows) {
  const filled = (_, column) => rows.some((row) => row[column] !== "");
  return (
    rows.length > 0 && [
      h("h2", {}, title),
      table(
        title,
        headings.filter(filled),
        rows.map((row) => row.filter(filled)),
      ),
    ]
  );
}

function versionRow({ name, version, made_by: origin, optimizer, steps, created }, shown) {
  const label = version === shown ? [version, badge("shown", "mine")] : versionLink(name, version);
  return [label, ORIGINS[origin] + (optimizer ? ` with ${optimizer}` : ""), counted(steps), when(created)];
}

function olderVersions({ name, versions, history }) {
  const older = versions.filter((version) => version < history.at(-1)?.version).reverse();
  return (
    older.length > 0 &&
    h(
      "details",
      {},
      h("summary", {}, `${older.length} older`),
      hint(older.map((version) => [versionLink(name, version), " "])),
    )
  );
}

const versionLink = (name, version) =>
  h("a", { href: address(["networks", name], { version }), "aria-label": `Version ${version}` }, version);
const shapeCode = (lengths) => (lengths ? code(`[${lengths.map((length) => length ?? "any").join(", ")}]`) : "");

function optionsText(options, spelt = JSON.stringify) {
  const set = Object.entries(options).filter(([, value]) => value !== null);
  return set.length === 0 ? "" : hint(set.map(([key, value]) => `${key}=${spelt(value)}`).join(", "));
}
