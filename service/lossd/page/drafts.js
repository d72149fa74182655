// What was typed or pasted into a form, kept for the life of the tab: through a reload, and whatever the server does.

const held = new Map();

/** The texts of one form's controls, by their names. `scope` says which form, as in `["losses", name]`. */
export function draftOf(scope) {
  const key = JSON.stringify(["lossd", location.pathname, ...scope]);
  if (!held.has(key)) held.set(key, JSON.parse(sessionStorage.getItem(key)) ?? { texts: {}, edited: false });
  const state = held.get(key);

  /** Whether the browser had room for it. If not, it lasts only until a reload. */
  function save(changes) {
    sessionStorage.removeItem(key);
    try {
      sessionStorage.setItem(key, JSON.stringify(Object.assign(state, changes)));
      return true;
    } catch {
      return false;
    }
  }

  return {
    get: (name) => state.texts[name],
    set: (name, text) => save({ texts: { ...state.texts, [name]: text }, edited: true }),
    clear: () => save({ texts: {}, edited: false }),
    /** Fills the form, unless that would replace something that was typed into it. */
    offer: (texts) => state.edited || save({ texts }),
  };
}
