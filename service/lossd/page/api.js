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

export const listLosses = async () => (await remembered("v1/losses")).losses;
export const describeLoss = (name) => remembered(lossPath(name));
export const compute = (name, request) => call(lossPath(name), request);
export const verify = (name, request) => call(`${lossPath(name)}/verify`, request);
export const compare = (name, request) => call(`${lossPath(name)}/compare`, request);
export const listNetworks = async () => (await call("v1/networks")).networks;
export const describeNetwork = (name, version) =>
  call(`v1/networks/${encodeURIComponent(name)}?${new URLSearchParams(version ? { version } : {})}`);

const replies = new Map();

async function remembered(path) {
  if (!replies.has(path)) replies.set(path, await call(path));
  return replies.get(path);
}

async function call(path, body) {
  const token = storedToken();
  const response = await send(path, body, token);
  if (response.status === 401) {
    if (token !== storedToken() || (await askForToken())) return call(path, body);
    throw new Refusal("this server answers only with its token");
  }
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw new Refusal(reply?.error ?? `the server's answer (status ${response.status}) cannot be read`, reply?.field);
}

async function send(path, body, token) {
  // A header holds bytes, and the server compares them with the token's UTF-8.
  const headers = token ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const post = { method: "POST", headers: { ...headers, "Content-Type": "application/json" } };
  try {
    return await fetch(path, body ? { ...post, body: JSON.stringify(body) } : { headers });
  } catch {
    throw new Refusal("the server does not answer; check that it is still running");
  }
}
