// Keeping a view true to its controls while replies are still on their way.

/**
 * Gives a function that runs `work` and hands the outcome to `show` or `fail`, with `element` marked busy meanwhile.
 * Only one run is in flight, so a slider cannot flood the server. An outcome that a later call has overtaken is
 * dropped, unless `interim` asks for it.
 */
export function newest(element, work, show, fail, { interim = false } = {}) {
  let wanted = 0;
  let running = false;
  return async () => {
    wanted += 1;
    if (running) return;
    running = true;
    element.setAttribute("aria-busy", "true");
    while (running) {
      const started = wanted;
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
