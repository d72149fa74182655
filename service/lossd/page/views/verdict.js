// The server's verdict on someone's numbers, with its causes.

import { code, h, hint, prose, scroller, table, warnings } from "../dom.js";
import { numberText, shapeText } from "../tensors/display.js";

const VERDICTS = {
  pass: ["good", "Yours agrees."],
  suspect: ["warning", "Yours is within tolerance, but may be wrong all the same."],
  fail: ["bad", "Yours differs."],
};
const SUBJECTS = { outputs: "The ", grads: "The gradient by ", hessians: "The second derivative by " };

/** `lines` follow the verdict's own sentence. By default there is one for each check. */
export function verdictView(reply, lines = Object.entries(reply.checks).map(([path, each]) => checkText(path, each))) {
  const { verdict, causes, tiebreak, undetectable } = reply;
  const [tone, sentence] = VERDICTS[verdict];
  return [
    h(
      "div",
      { class: `notice verdict ${tone}`, role: "status" },
      h("strong", {}, sentence),
      lines.map((line) => h("div", {}, line)),
    ),
    causes.map(causeView),
    warnings(reply),
    tiebreak && tiebreakView(tiebreak),
    undetectable.length > 0 &&
      h("details", {}, h("summary", {}, "Faults that these inputs cannot reveal"), hint(undetectable.join(", "))),
  ];
}

const subjectOf = (path) => path.replace(/^(\w+)\./, (_, section) => SUBJECTS[section]);

export function checkText(path, check, what = subjectOf(path)) {
  const { ok, dtype, shape, want_shape: wanted, index, wrong, count, allowed, sum } = check;
  if (!ok && !index)
    return `${what} ${shapeClause(shape, "is", "has")}, but should ${shapeClause(wanted, "be", "have")}.`;
  if (ok)
    return `${what} is within the tolerance of ${dtype}${count === 1 ? `, here ± ${numberText(allowed, 2)}` : ""}.`;
  const where = count === 1 ? what : `${what} is wrong in ${wrong} of ${count} places. At [${index.join(", ")}] it`;
  const inSum = sum ? ` Its sum along axis ${sum.axis} ${gapText(sum)}` : "";
  return `${where} ${gapText(check)}${inSum}`;
}

const shapeClause = (shape, be, have) => `${shape.length ? have : be} ${shapeText(shape)}`;

/** With as many digits as it takes to tell the two apart. */
function gapText({ got, want, allowed }) {
  const digits = [7, 10, 13].find((each) => numberText(got, each - 2) !== numberText(want, each - 2)) ?? 17;
  const margin = Number.isFinite(want) ? ` ± ${numberText(allowed, 2)}` : "";
  return `is ${numberText(got, digits)}, but should be ${numberText(want, digits)}${margin}.`;
}

function causeView({ slug, explanation, fix, detail, layer, before, after }) {
  // The explanation quotes both lines, for readers who get only text.
  const words = explanation.replace(
    `the formula has \`${before}\`; your numbers come from \`${after}\`.`,
    "this line differs:",
  );
  return h(
    "div",
    { class: "cause" },
    h("h3", {}, code(slug), h("span", { class: "hint" }, layer ? ["at ", code(layer), detail && ", "] : "", detail)),
    h("p", {}, prose(words)),
    before && editView(before, after),
    h("p", {}, h("strong", {}, "Fix: "), prose(fix)),
  );
}

/** Both lines, with the words between their common start and their common end marked. */
function editView(before, after) {
  const [old, edited] = [before, after].map((line) => line.match(/\w+|\s+|./g) ?? []);
  const shared = (one, other) => one.findIndex((word, at) => word !== other[at]);
  const start = Math.max(0, shared([...old, null], edited));
  const end = Math.max(0, shared([...old.slice(start).reverse(), null], edited.slice(start).reverse()));
  const line = (label, tag, words) => {
    const cuts = [[0, start], [start, words.length - end], [words.length - end]];
    const [head, middle, tail] = cuts.map((cut) => words.slice(...cut).join(""));
    return [h("dt", {}, label), h("dd", {}, h("code", {}, head, h("mark", { class: tag }, middle), tail))];
  };
  return h("dl", { class: "edit" }, line("The formula", "good", old), line("Yours", "bad", edited));
}

function tiebreakView({ request, results }) {
  const paths = Object.keys(results[0] ?? {}).filter((key) => key.includes("."));
  const rounded = (_, value) => (typeof value === "number" ? Number(value.toPrecision(7)) : value);
  const { inputs, params, ...others } = request;
  const settings = Object.entries({ ...inputs, ...params, ...others }).map(
    ([name, value]) => `${name} = ${JSON.stringify(value)}`,
  );
  const row = (result) => [code(result.slug), ...paths.map((path) => code(JSON.stringify(result[path], rounded)))];
  return h(
    "details",
    { open: true },
    h("summary", {}, "Run your code on this, to tell the causes apart"),
    scroller("The input that tells them apart", h("pre", {}, settings.join("\n"))),
    table("What each cause would give", ["Cause", ...paths.map(subjectOf)], results.map(row), "stacking tiebreak"),
  );
}
