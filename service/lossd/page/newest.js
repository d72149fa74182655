// Keeping a view true to its controls while replies are still on their way.

import { h, notice } from "./dom.js";

const PATIENCE_MS = 3000;

/** Stands in for an outcome that is late, and may yet come. */
export class Late extends Error {
  message = "The server has not answered yet.";
}

/**
 * Gives a function that runs `work` and hands the outcome to `show` or `fail`, with `element` marked busy meanwhile.
 * Only one run is in flight, so a slider cannot flood the server; a late one is given up for the next, by the signal
 * that `work` gets. An outcome that a later call has overtaken is dropped, unless `interim` asks for it. Each run but
 * the first waits until the calls have stopped for `pauseMs`.
 */
export function newest(element, work, show, fail, { interim = false, pauseMs = 0 } = {}) {
  let [wanted, running, late] = [0, false, null];

  async function run(started) {
    const controller = new AbortController();
    const timer = setTimeout(() => {
      late = controller;
      fail(new Late());
      if (started !== wanted) controller.abort();
    }, PATIENCE_MS);
    const finish = await work(controller.signal).then(
      (result) => () => show(result),
      (error) => () => fail(error),
    );
    clearTimeout(timer);
    late = null;
    if (!controller.signal.aborted && (interim || started === wanted)) finish();
  }

  return async () => {
    wanted += 1;
    late?.abort();
    if (running) return;
    running = true;
    element.setAttribute("aria-busy", "true");
    try {
      for (let started; started !== wanted;) {
        started = wanted;
        if (pauseMs && started > 1) await new Promise((resolve) => setTimeout(resolve, pauseMs));
        if (started === wanted) await run(started);
      }
    } finally {
      running = false;
      element.removeAttribute("aria-busy");
    }
  };
}

/** An error that no field is to blame for. The button is about to go, so it hands the focus to what holds it. */
export function failure(error, again) {
  function retry({ target }) {
    target.closest("[tabindex]")?.focus({ preventScroll: true });
    again();
  }
  return [
    notice(error instanceof Late ? "waiting" : "bad", error.message),
    h("button", { onclick: retry }, "Try again"),
  ];
}
