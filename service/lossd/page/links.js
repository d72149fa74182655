// The page's own addresses, which all lie in the fragment: #/losses/NAME/TAB?QUERY and #/networks/NAME/TAB?version=N.

import { code, h } from "./dom.js";

export function address(parts, query = {}) {
  const search = new URLSearchParams(query).toString().replaceAll("%2C", ",").replaceAll("%7E", "~");
  return `#/${parts.map(encodeURIComponent).join("/")}${search && `?${search}`}`;
}

export function here() {
  const [path, search] = location.hash.slice(2).split("?");
  const [section, name, tab] = path.split("/").map(decodeURIComponent);
  return { section, name, tab, query: new URLSearchParams(search) };
}

export const lossLink = (name) => h("a", { href: address(["losses", name]) }, code(name));

/** Each tab is `{id, title}`, and lies under `parts`. */
export function tabBar(label, tabs, open, parts, query) {
  const link = (tab) =>
    h("a", { href: address([...parts, tab.id], query), "aria-current": tab === open && "page" }, tab.title);
  return h("nav", { class: "tabs", "aria-label": label }, tabs.map(link));
}
