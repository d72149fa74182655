// Labelled controls, each with a place for its own error.

import { h, prose } from "./dom.js";

let made = 0;

/** `beside` stands between the label and the control, as a slider does beside its number. */
export function field(label, control, description = "", beside = null) {
  const id = (control.id = `field-${(made += 1)}`);
  const note = h("p", { class: "hint note" });
  const error = h("p", { class: "error", id: `${id}-error`, role: "alert" });
  control.setAttribute("aria-describedby", `${id}-error ${id}-hint`);
  const heading = [h("label", { for: id }, label), h("span", { class: "hint", id: `${id}-hint` }, prose(description))];
  return {
    element: h("div", { class: "field" }, heading, beside, control, note, error),
    control,
    note: (text) => (note.textContent = text),
    complain(message) {
      error.textContent = message;
      control.ariaInvalid = Boolean(message);
      if (message) control.closest("details")?.setAttribute("open", "");
    },
  };
}

export const textOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);

export function select(options, chosen, name) {
  return h(
    "select",
    { name },
    options.map((option) => h("option", { selected: option === chosen }, option)),
  );
}

export const elements = (fields) => Object.values(fields).map((each) => each.element);

/** Shows `error` at the field whose path it names, clears the other fields, and tells whether there was one. */
export function placeError(fields, error) {
  const within = (path) => `${error?.field}.`.replace("[", ".").startsWith(`${path}.`);
  const named = Object.hasOwn(fields, error?.field) ? error.field : Object.keys(fields).find(within);
  for (const [path, each] of Object.entries(fields)) each.complain(path === named ? error.message : "");
  return Boolean(named);
}
