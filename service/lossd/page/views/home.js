// What lossd is, and where to begin.

import { describeLoss } from "../api.js";
import { code, h } from "../dom.js";
import { address } from "../links.js";
import { plotView } from "./plot.js";

const STARTS = [
  [
    "See",
    "Huber against smooth L1, with a slider for each.",
    ["huber_loss", "plot"],
    { with: "smooth_l1_loss", "huber_loss.delta": 2 },
  ],
  ["Try", "Paste your tensors. Get the loss, its gradient and the code.", ["cross_entropy", "try"]],
  ["Why is mine different?", "Paste your own number, and learn the cause.", ["cross_entropy", "why"]],
];
const SHOWCASE = { with: "paddle.cross_entropy,keras.CategoricalCrossentropy", from: -90, to: 10 };

export async function homeView(query, signal) {
  return [
    h("h1", {}, "Loss functions, over HTTP"),
    h(
      "p",
      { class: "lead" },
      ["A plain name such as ", code("cross_entropy"), " gives the mathematically right value and gradient. "],
      ["A prefixed one such as ", code("paddle.cross_entropy"), " gives that framework's own answer, quirks included."],
    ),
    h("div", { class: "cards" }, STARTS.map(start)),
    h("h2", {}, "One loss, three answers"),
    h(
      "p",
      {},
      "When a model is confidently wrong, PyTorch's cross-entropy keeps growing, Paddle's stops at 64, and Keras's, given probabilities, stops at 16.1 and loses its gradient.",
    ),
    await plotView(await describeLoss("torch.cross_entropy", signal), {
      query: query.size ? query : new URLSearchParams(SHOWCASE),
      parts: [],
      signal,
    }),
  ];
}

function start([title, text, path, query]) {
  return h("a", { class: "card start", href: address(["losses", ...path], query) }, h("strong", {}, title), text);
}
