// A form beside its answer, which is worked out anew whenever something is typed.

import { fill, h, hint, notice } from "../dom.js";
import { placeError, textOf } from "../fields.js";
import { failure, newest } from "../newest.js";

const TYPING_PAUSE_MS = 250;

/**
 * `form` stands on the left, and `above` over the elements that `answer` gives. `fields` are keyed by their paths in
 * the request. What is typed into a control with a name is kept in `draft`.
 */
export function callView({ form, above, fields, draft }, answer) {
  const result = h("div", { class: "result", tabindex: -1 });
  const unsaved = h("div");

  function show(content) {
    placeError(fields, null);
    fill(result, content);
  }

  function fail(error) {
    const placed = placeError(fields, error);
    fill(result, placed ? hint("There is no answer until the marked field is put right.") : failure(error, refresh));
  }

  function changed({ target }) {
    const saved = !target.name || draft.set(target.name, textOf(target));
    fill(unsaved, !saved && notice("warning", "This is more than the browser will keep, so a reload will lose it."));
    refresh();
  }

  const refresh = newest(result, answer, show, fail, { pauseMs: TYPING_PAUSE_MS });
  refresh();
  return h("div", { class: "call", oninput: changed }, h("div", {}, unsaved, form), h("div", {}, above, result));
}

export function resetButton(text, draft) {
  function reset() {
    draft.clear();
    dispatchEvent(new HashChangeEvent("hashchange"));
  }
  return h("button", { class: "quiet", onclick: reset }, text);
}
