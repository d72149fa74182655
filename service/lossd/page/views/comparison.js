// One call in every framework that has the loss. Which of them agree, and which match the user's, is the server's word.

import { badge, bullets, code, h, hint, table } from "../dom.js";
import { draftOf } from "../drafts.js";
import { address, lossLink } from "../links.js";
import { defined, mapValues, under } from "../objects.js";
import { paramText } from "../params.js";
import { fullText } from "../tensors/display.js";

const MOST_VALUES = 4;

/** `pasted` gives the texts of the loss's `inputs`, and its `draft`. */
export function comparisonView({ results, skipped }, loss, pasted) {
  const rows = results.map((result, index) => {
    const [{ dtype, data }] = Object.values(result.outputs);
    const [differs] = result.differs_in;
    const badges = [
      index === 0 ? badge("reference") : !differs ? badge("same", "good") : badge(`${differs} differs`, "warning"),
      result.matches && badge("matches yours", "mine"),
    ];
    const values = data.slice(0, MOST_VALUES).map(fullText).join(", ") + (data.length > MOST_VALUES ? ", …" : "");
    return [
      [link(result, loss, pasted), hint(code(result.call.text)), result.reasons.length > 0 && bullets(result.reasons)],
      [h("div", { class: "value" }, values), h("span", { class: "hint" }, dtype), badges],
    ];
  });
  return [
    table("Frameworks", ["Call", "Value"], rows, "comparison"),
    skipped.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, `${skipped.length} cannot take this call`),
        bullets(skipped.map(({ name, reason }) => `\`${name}\`: ${reason}`)),
      ),
  ];
}

/** Where a framework takes the inputs as they are, its link takes what was pasted along. */
function link({ name, call, outputs }, loss, pasted) {
  if (name === loss.name) return code(name);
  if (call.then || !Object.values(call.inputs).every((origin) => origin in loss.inputs)) return lossLink(name);
  function carry() {
    const { inputs, draft } = pasted();
    const own = (section) => (origin) => draft.get(`candidate.${section}.${origin}`);
    const texts = {
      ...Object.fromEntries(["computed", "decimals", "input_decimals"].map((key) => [key, draft.get(key)])),
      ...under(
        "inputs",
        mapValues(call.inputs, (origin) => inputs[origin]),
      ),
      ...under("params", mapValues(call.params, paramText)),
      ...under(
        "candidate.outputs",
        mapValues(outputs, (_, output) => own("outputs")(output)),
      ),
      ...under("candidate.grads", mapValues(call.inputs, own("grads"))),
    };
    draftOf(["losses", name]).offer(defined(texts));
  }
  return h("a", { href: address(["losses", name, "why"]), onclick: carry }, code(name));
}
