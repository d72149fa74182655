// A loss as a function of one number: the request that gives all the points of its curve.

import { compute, Refusal } from "../api.js";

const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const logSigmoid = (x) => Math.min(x, 0) - Math.log1p(Math.exp(-Math.abs(x)));

// What a loss is handed for x, and the derivative of that by x.
const SCORE = { of: (x) => x, slope: () => 1 };
const PROBABILITY = { of: sigmoid, slope: (x) => sigmoid(x) * sigmoid(-x), name: "probabilities" };
const LOG_PROBABILITY = { of: logSigmoid, slope: (x) => sigmoid(-x), name: "log-probabilities" };

export const ERROR = { label: "error", meaning: "The error is the prediction minus the target.", range: [-4, 4] };
export const LOGIT = {
  label: "logit",
  meaning: "The logit is the true class's score, with one other class at 0.",
  range: [-6, 6],
};

// Each kind of curve, with the losses that have it. A framework's loss goes with the plain one that it is like.
// `others` holds the inputs after the prediction, in order. With `classes` there are two, and the first is the true one.
const KINDS = [
  {
    axis: ERROR,
    others: [0],
    link: SCORE,
    losses: ["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "log_cosh_loss", "quantile_loss"],
  },
  { axis: ERROR, others: [0, 1], link: SCORE, losses: ["gaussian_nll_loss"] },
  { axis: LOGIT, others: [0, 1], link: SCORE, losses: ["margin_ranking_loss"] },
  { axis: LOGIT, others: [0, 0, 0], link: SCORE, losses: ["dpo_loss"] },
  { axis: LOGIT, others: [1], link: PROBABILITY, losses: ["binary_cross_entropy", "BinaryFocalCrossentropy"] },
  {
    axis: LOGIT,
    others: [1],
    link: SCORE,
    losses: [
      "binary_cross_entropy_with_logits",
      "sigmoid_focal_loss",
      "soft_margin_loss",
      "multilabel_soft_margin_loss",
      "hinge_loss",
      "Hinge",
      "SquaredHinge",
    ],
  },
  {
    axis: LOGIT,
    classes: true,
    link: SCORE,
    losses: [
      "cross_entropy",
      "focal_loss",
      "multi_margin_loss",
      "CategoricalHinge",
      "CategoricalFocalCrossentropy",
      "SparseCategoricalFocalCrossentropy",
    ],
  },
  { axis: LOGIT, classes: true, link: LOG_PROBABILITY, losses: ["nll_loss"] },
];

// These say how a batch is laid out or combined, which the sweep decides.
const LAYOUT_PARAMS = ["reduction", "axis", "ignore_index", "ignore_class", "soft_label"];

/** Undefined for a loss that has no curve. A line of the listing is enough. */
export const kindOf = ({ name, like }) =>
  KINDS.find(({ losses }) => losses.includes(name.split(".").at(-1))) ??
  KINDS.find(({ losses }) => losses.includes(like));

export const shapingParams = (loss) => Object.entries(loss.params).filter(([name]) => !LAYOUT_PARAMS.includes(name));

/** The loss and its derivative at each x, and what the loss was `handed` if that was not x itself. */
export async function sweep(loss, params, xs) {
  const kind = kindOf(loss);
  const link = linkOf(kind, { ...loss.defaults, ...params });
  const [prediction] = loss.example.grad;
  const others = Object.keys(loss.inputs).filter((name) => name !== prediction);
  const rows = kind.classes
    ? [loss.inputs[others[0]].kind === "integer" ? 0 : [1, 0]]
    : kind.others.map((value) => [value]);
  const reply = await compute(loss.name, {
    inputs: {
      [prediction]: xs.map((x) => (kind.classes ? [link.of(x), link === SCORE ? 0 : link.of(-x)] : [link.of(x)])),
      ...Object.fromEntries(rows.map((row, index) => [others[index], xs.map(() => row)])),
    },
    params: { ...params, ...("reduction" in loss.params && { reduction: "none" }) },
    grad: [prediction],
  });
  const terms = reply.outputs.loss.data.map(Number);
  const perClass = terms.length === 2 * xs.length;
  if (terms.length !== xs.length && !perClass) throw new Refusal(`${loss.name} does not give a loss for each point`);
  const values = perClass ? xs.map((_, row) => terms[2 * row] + terms[2 * row + 1]) : terms;
  const grads = reply.grads[prediction].data.map(Number);
  const slopes = xs.map((x, row) => {
    if (!kind.classes) return grads[row] * link.slope(x);
    return grads[2 * row] * link.slope(x) - (link === SCORE ? 0 : grads[2 * row + 1] * link.slope(-x));
  });
  return { values, slopes, handed: link.name };
}

function linkOf(kind, params) {
  const takesLogits = params.from_logits ?? params.with_logits ?? params.use_softmax;
  if (takesLogits === undefined) return kind.link;
  return takesLogits ? SCORE : PROBABILITY;
}
