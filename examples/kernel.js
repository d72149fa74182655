// Softmax cross-entropy in float32, as `lossd check` talks to it: a request a line in, an answer a line out.
//
//   lossd check cross_entropy --dtype float32 -- node examples/kernel.js

const readline = require("node:readline");

const f32 = Math.fround;

/** The losses of `rows` rows of logits, the weight of each row, and the slope of each loss. */
function crossEntropy(logits, targets, classWeights, ignoreIndex, rows, classes) {
  const losses = new Float32Array(rows);
  const weights = new Float32Array(rows);
  const slopes = new Float32Array(rows * classes);
  for (let row = 0; row < rows; row++) {
    const target = targets[row];
    if (target === ignoreIndex) continue;
    const x = logits.subarray(row * classes, (row + 1) * classes);
    const peak = x.reduce((a, b) => Math.max(a, b));
    const exps = x.map((value) => Math.exp(f32(value - peak)));
    const total = exps.reduce((a, b) => f32(a + b));
    weights[row] = classWeights ? classWeights[target] : 1;
    losses[row] = weights[row] * f32(Math.log(total) - f32(x[target] - peak));
    exps.forEach((exp, c) => (slopes[row * classes + c] = weights[row] * f32(exp / total - (c === target))));
  }
  return { losses, weights, slopes };
}

function answer({ inputs, params, grad, grad_outputs }) {
  const { input, target, weight } = inputs;
  const { reduction = "mean", ignore_index = -100, ...others } = params;
  const supported = input.dtype === "float32" && input.shape.length === 2 && target.dtype === "int64";
  if (!supported || Object.keys(others).length > 0) return { skip: true };

  const [rows, classes] = input.shape;
  const { losses, weights, slopes } = crossEntropy(
    read(input), target.data, weight && read(weight), ignore_index, rows, classes);
  const sum = (values) => values.reduce((a, b) => f32(a + b), 0);
  const divisor = reduction === "mean" ? sum(weights) : 1;
  const loss = reduction === "none" ? write(losses, [rows]) : write([f32(sum(losses) / divisor)], []);
  if (grad.length === 0) return { outputs: { loss } };

  const upstream = grad_outputs ? read(grad_outputs.loss) : [1];
  const scale = (row) => (divisor === 0 ? 0 : upstream[upstream.length > 1 ? row : 0] / divisor);
  const gradient = slopes.map((slope, index) => slope * scale(Math.floor(index / classes)));
  return { outputs: { loss }, grads: { input: write(gradient, input.shape) } };
}

// JSON has no NaN or Infinity, so they travel as strings, which Number and String convert.
const read = (tensor) => Float32Array.from(tensor.data, Number);
const write = (values, shape) => ({
  dtype: "float32",
  shape,
  data: Array.from(values, (value) => (Number.isFinite(value) ? value : String(value))),
});

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  console.log(JSON.stringify(answer(JSON.parse(line))));
});
