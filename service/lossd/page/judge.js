// Getting a verdict on pasted numbers, which have often lost digits in printing.

import { verify } from "./api.js";
import { typeOfDigits, unrounded } from "./tensors/rounding.js";

const COARSE = ["float16", "bfloat16"];

/**
 * `mine` and `right` both have `outputs` and `grads`: pasted tensors, and the server's.
 * The reply gains `rounded` if it holds only as far as the digits go, and `slight` if the numbers differ by no more
 * than half precision would explain.
 */
export async function judge(name, request, mine, right) {
  const pasted = Object.values(mine).flatMap(Object.values);
  const ask = (typeOf) => verify(name, { ...request, grad: false, candidate: candidate(mine, right, typeOf) });
  const [{ dtype }] = Object.values(right.grads);
  const strict = await ask(() => dtype);
  const coarse = pasted.some((each) => COARSE.includes(typeOfDigits(each))) && !COARSE.includes(dtype);
  if (strict.verdict !== "fail") return { ...strict, rounded: coarse };
  if (!coarse || strict.causes.every(({ slug }) => slug !== "unexplained")) return strict;
  // A fault cannot match to seven digits what was printed with four, so the search is run again at that precision.
  const lenient = await ask((each) => (COARSE.includes(typeOfDigits(each)) ? typeOfDigits(each) : dtype));
  return lenient.verdict === "fail"
    ? { ...strict, rounded: true, causes: lenient.causes }
    : { ...strict, slight: true, causes: [] };
}

function candidate(mine, right, typeOf) {
  const section = (part) =>
    Object.entries(mine[part]).map(([name, pasted]) => {
      const comparable = pasted.shape.join() === right[part][name].shape.join();
      const data = comparable ? unrounded(pasted, right[part][name]) : pasted.data;
      return [name, { dtype: typeOf(pasted), shape: pasted.shape, data }];
    });
  return { outputs: Object.fromEntries(section("outputs")), grads: Object.fromEntries(section("grads")) };
}
