// The answer to a call, and the same call as code.

import { compute, lossPath } from "../api.js";
import { h, notice, scroller } from "../dom.js";
import { asCurl, asPython } from "../snippets.js";
import { tensorView } from "../tensors/display.js";
import { callView } from "./call.js";

export const warnings = (reply) =>
  reply.warnings.map(({ message }) => notice("warning", h("strong", {}, "Warning: "), message));

export function tryView(loss) {
  return callView(loss, async (request) => {
    const reply = await compute(loss.name, request);
    return [
      h(
        "section",
        { class: "card", "aria-label": "Result" },
        Object.entries(reply.outputs).map(([name, tensor]) => tensorView(name, tensor)),
        warnings(reply),
        Object.entries(reply.grads ?? {}).map(([name, tensor]) => tensorView(`gradient by ${name}`, tensor)),
      ),
      snippet("curl", asCurl(lossPath(loss.name), request)),
      snippet("Python", asPython(loss.name, request)),
    ];
  });
}

function snippet(title, text) {
  const listing = h("pre", {}, text);
  const button = h("button", { onclick: copy, "aria-label": `Copy the ${title}` }, "Copy");
  async function copy() {
    getSelection().selectAllChildren(listing);
    // Browsers lend the clipboard only to HTTPS and localhost.
    button.textContent = await (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
      () => "Copied",
      () => "Selected",
    );
  }
  return h("section", { class: "card snippet" }, h("h3", {}, title, button), scroller(title, listing));
}
