// A request as the curl command and the Python that make the same call.

import { storedToken } from "./token.js";

const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const server = () => new URL(".", location).href;

/** The token is named, never written out. */
export function asCurl(path, body, method = "POST") {
  return [
    `curl ${method === "POST" ? "" : `-X ${method} `}${quoted(server() + path)}`,
    ...(storedToken() ? ['-H "Authorization: Bearer $LOSSD_TOKEN"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${quoted(written(body, JSON.stringify))}`,
  ].join(" \\\n  ");
}

export function asPython(name, { inputs, ...options }, output = "loss") {
  const python = (value) => written(value, pythonScalar);
  const keywords = Object.entries(options).map(([keyword, value]) => `${keyword}=${python(value)}`);
  return [
    "from lossd_client import Client",
    "",
    `with Client(${python(server().slice(0, -1))}) as lossd:${storedToken() ? "  # the token comes from LOSSD_TOKEN" : ""}`,
    "    result = lossd.compute(",
    ...[python(name), python(inputs), ...keywords].map((argument) => `        ${argument},`),
    "    )",
    `print(${output === "loss" ? "result.loss" : "result.outputs"}, result.grads${options.hessian ? ", result.hessians" : ""})`,
  ].join("\n");
}

const PYTHON_WORDS = new Map([
  [true, "True"],
  [false, "False"],
  [null, "None"],
  ["NaN", 'float("nan")'],
  ["Infinity", 'float("inf")'],
  ["-Infinity", 'float("-inf")'],
]);

// A JSON string or number is also a Python one.
const pythonScalar = (value) => PYTHON_WORDS.get(value) ?? JSON.stringify(value);

function written(value, scalar) {
  if (Array.isArray(value)) return `[${value.map((item) => written(item, scalar)).join(", ")}]`;
  if (value === null || typeof value !== "object") return scalar(value);
  const pairs = Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${written(item, scalar)}`);
  return `{${pairs.join(", ")}}`;
}
