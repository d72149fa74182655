// Keeping a view true to its controls while replies are still on their way.

/**
 * Gives a function that runs `work` and hands the outcome to `show` or `fail`, with `element` marked busy meanwhile.
 * An outcome that a later call has overtaken is dropped. Only one run is in flight, so a slider cannot flood the server.
 */
export function newest(element, work, show, fail) {
  let wanted = 0;
  let running = false;
  return async () => {
    wanted += 1;
    if (running) return;
    running = true;
    element.setAttribute("aria-busy", "true");
    let started, finish;
    do {
      started = wanted;
      finish = await work().then((result) => () => show(result), (error) => () => fail(error));
    } while (started !== wanted);
    running = false;
    element.removeAttribute("aria-busy");
    finish();
  };
}
