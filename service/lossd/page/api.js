// The server's routes. Paths are relative, so the page also works behind a proxy that adds a prefix.

import { askForToken, storedToken } from "./token.js";

/** What the server, or the page on its behalf, will not take. `field` is a path such as `inputs.target`. */
export class Refusal extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

export const lossPath = (name) => `v1/losses/${encodeURIComponent(name)}`;
export const networkPath = (name, version, action = "") =>
  `v1/networks/${encodeURIComponent(name)}${action}${version ? `?${new URLSearchParams({ version })}` : ""}`;

// Each takes a signal last, by which the request can be given up.
export const listLosses = (signal) => remembered("v1/losses", signal);
export const searchLosses = (search, signal) => call(`v1/losses?${new URLSearchParams({ search })}`, null, signal);
export const describeLoss = (name, signal) => remembered(lossPath(name), signal);
export const compute = (name, request, signal) => call(lossPath(name), request, signal);
export const traceCurve = (name, request, signal) => call(`${lossPath(name)}/curve`, request, signal);
export const verify = (name, request, signal) => call(`${lossPath(name)}/verify`, request, signal);
export const compare = (name, request, signal) => call(`${lossPath(name)}/compare`, request, signal);
export const listNetworks = (signal) => call("v1/networks", null, signal);
export const describeNetwork = (name, version, signal) => call(networkPath(name, version), null, signal);
export const verifyNetwork = (name, version, request, signal) =>
  call(networkPath(name, version, "/verify"), request, signal);

const replies = new Map();

async function remembered(path, signal) {
  if (!replies.has(path)) replies.set(path, await call(path, null, signal));
  return replies.get(path);
}

async function call(path, body, signal) {
  const token = storedToken();
  const response = await send(path, body, token, signal);
  if (response.status === 401) {
    if (token !== storedToken() || (await askForToken())) return call(path, body, signal);
    throw new Refusal("this server answers only with its token");
  }
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw new Refusal(
    reply?.error ?? `the answer (status ${response.status}) is not lossd's; is it running?`,
    reply?.field,
  );
}

/** A file is posted as it is. */
async function send(path, body, token, signal) {
  const headers = { Accept: "application/json" };
  // A header holds bytes, and the server compares them with the token's UTF-8.
  if (token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  if (body) headers["Content-Type"] = body.type ?? "application/json";
  const post = body && { method: "POST", body: body instanceof Blob ? body : JSON.stringify(body) };
  try {
    return await fetch(path, { headers, signal, ...post });
  } catch {
    throw new Refusal("the server does not answer; check that it is still running");
  }
}
