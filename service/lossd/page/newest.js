// Keeping a view true to its controls while replies are still on their way.

/**
 * Gives a function that runs `work` and hands the outcome to `show` or `fail`, with `element` marked busy meanwhile.
 * Only one run is in flight, so a slider cannot flood the server. An outcome that a later call has overtaken is
 * dropped, unless `interim` asks for it. Each run but the first waits until the calls have stopped for `pauseMs`.
 */
export function newest(element, work, show, fail, { interim = false, pauseMs = 0 } = {}) {
  let wanted = 0;
  let running = false;
  return async () => {
    wanted += 1;
    if (running) return;
    running = true;
    element.setAttribute("aria-busy", "true");
    while (running) {
      const started = wanted;
      if (pauseMs && started > 1) await new Promise((resolve) => setTimeout(resolve, pauseMs));
      if (started !== wanted) continue;
      const finish = await work().then(
        (result) => () => show(result),
        (error) => () => fail(error),
      );
      running = started !== wanted;
      if (!running || interim) finish();
    }
    element.removeAttribute("aria-busy");
  };
}
