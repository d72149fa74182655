// The stored networks: their layers, shapes and versions.

import { describeNetwork, listNetworks } from "../api.js";
import { code, h, hint, scroller, table } from "../dom.js";
import { address, lossLink } from "../links.js";
import { asCurl } from "../snippets.js";

const SOURCES = { layers: "JSON layers", onnx: "ONNX" };
const ORIGINS = { put: "defined", weights: "weights loaded", train: "trained" };
const EXAMPLE = { inputs: { x: { shape: [4] } }, layers: [{ name: "dense", type: "dense", units: 3 }] };

export async function networksView() {
  const networks = await listNetworks();
  const heading = h("h1", {}, "Networks");
  if (!networks.length) {
    const command = asCurl("v1/networks/first", EXAMPLE, "PUT");
    return [
      heading,
      h("p", { class: "lead" }, "None is stored yet. This stores one:"),
      h("div", { class: "card" }, scroller("curl", h("pre", {}, command))),
    ];
  }
  const row = ({ name, error, version, source, parameter_count: size, created }) => [
    h("a", { href: address(["networks", name]) }, code(name)),
    ...(error
      ? ["", h("span", { class: "error" }, error), "", ""]
      : [version, SOURCES[source], counted(size), when(created)]),
  ];
  return [heading, table("Networks", ["Name", "Version", "Made from", "Parameters", "Changed"], networks.map(row))];
}

export async function networkView(name, version) {
  const network = await describeNetwork(name, version);
  const size = `${counted(network.parameter_count)} parameters`;
  const shape = (lengths) => shapeCode(lengths && network.batched ? ["batch", ...lengths] : lengths);
  const tensors = (kind, named, show) =>
    Object.entries(named).map(([key, tensor]) => [code(key), kind, tensor.dtype, show(tensor.shape)]);
  const layerRow = ({ name, type, from, shape: lengths, ...options }) => [
    code(name),
    type,
    from.join(", "),
    shape(lengths),
    optionsText(options),
  ];
  const ports = ["Name", "Kind", "Type", "Shape"];
  return [
    h("h1", { class: "name" }, network.name),
    h(
      "p",
      { class: "lead" },
      `Version ${network.version}, from ${SOURCES[network.source]}, with ${size}.`,
      network.loss && [" Its loss is ", lossLink(network.loss.name), "."],
    ),
    section("Inputs and outputs", ports, [
      ...tensors("input", network.inputs, shape),
      ...tensors("output", network.outputs, shape),
    ]),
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
  const label = version === shown ? [version, h("span", { class: "badge mine" }, "shown")] : versionLink(name, version);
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
const counted = (number) => number.toLocaleString("en");
const when = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

function optionsText(options) {
  const set = Object.entries(options).filter(([, value]) => value !== null);
  return set.length === 0 ? "" : hint(set.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(", "));
}
