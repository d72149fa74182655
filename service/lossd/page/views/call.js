// A call's form beside its answer, which is worked out anew whenever something is typed.

import { fill, h, hint, notice } from "../dom.js";
import { placeError } from "../fields.js";
import { newest } from "../newest.js";
import { callForm } from "./call-form.js";

const TYPING_PAUSE_MS = 250;

/** `answer` turns the request into elements. `extra` is `{element, fields}`, for further controls above the answer. */
export function callView(loss, answer, extra) {
  const form = callForm(loss);
  const fields = { ...form.fields, ...extra?.fields };
  const result = h("div", { class: "result" });

  function show(content) {
    placeError(fields, null);
    fill(result, content);
  }

  function fail(error) {
    const placed = placeError(fields, error);
    fill(
      result,
      placed ? hint("There is no answer until the marked field is put right.") : notice("bad", error.message),
    );
  }

  const refresh = newest(result, async () => answer(form.read()), show, fail, { pauseMs: TYPING_PAUSE_MS });
  refresh();
  return h("div", { class: "call", oninput: refresh }, form.element, h("div", {}, extra?.element, result));
}
