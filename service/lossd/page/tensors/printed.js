// Tensors in brackets: JSON lists, and what numpy, torch, JAX, TensorFlow and Paddle print.

import { cited, Unreadable } from "./numbers.js";

// dtype=torch.float16, np.float32(
const DTYPE = /dtype=['"]?(?:\w+\.)?(\w+)|\b(?:np|numpy)\.((?:b?float|u?int)\d+)\(/g;
const WRAPPER = /\b(?:tensor|(?:device)?array|variable|(?:b?float|u?int)\d+)\(/gi;
// shape=[2], place=Place(cpu), grad_fn=<AddBackward0>, device='cuda:0'
const KEYWORD = /(?<!^)\b(?!numpy=|data=)\w+=(?:\[[^\]]*\]|\w*\([^)]*\)|<[^>]*>|[^,)\s]*),?/g;
// What stands before the tensor, such as `logits =`.
const TITLE = /^(?:Parameter containing:|<tf\.Tensor:|Out ?\[\d+\]:|\w[\w ./-]*?[=:](?=\s*[\w.]*[[(]))/;
const MOST_AXES = 32;

export const looksPrinted = (text) =>
  /[[(]\s*(?:[-+.\d[\]"]|nan|inf|true|false|shape=)/i.test(text) && /[\])>],?$/.test(text);

/** Nested lists of words, and the dtype if one is named. */
export function readPrinted(text) {
  if (/\.\.\.|…/.test(text)) {
    throw new Unreadable("“...” stands for values that were not printed; print x.tolist() to get them all");
  }
  if (/^\([\d.]+\)/.test(text))
    throw new Unreadable("parentheses may mean a minus sign; write the number without them");
  const dtypes = [...text.matchAll(DTYPE)].map((match) => match[1] ?? match[2]);
  const tokens = withoutWrappers(text).match(/[[\],]|[^\s[\],]+/g) ?? [];
  const words = nest(tokens.map((token) => token.replace(/^"(.*)"$/, "$1")));
  return { words, dtype: new Set(dtypes).size === 1 ? dtypes[0] : undefined };
}

/** `tensor(` and its like are dropped with their keywords. Other parentheses are a tuple's, and count as brackets. */
function withoutWrappers(text) {
  const closers = [];
  const bare = text
    .replace(TITLE, "")
    .replace(KEYWORD, "")
    .replace(/(?:numpy|data)=|>$/g, "")
    .replace(/\b[a-z]+\.(?=[a-z])/gi, "");
  return bare.replace(WRAPPER, "\0").replace(/[\0(]|(?:,\s*)?\)/g, (mark) => {
    if (mark.endsWith(")")) return closers.pop() ?? "]";
    closers.push(mark === "(" ? "]" : " ");
    return mark === "(" ? "[" : " ";
  });
}

function nest(tokens) {
  const open = [[]];
  for (const [index, token] of tokens.entries()) {
    if (token === "[") {
      if (open.push([]) > MOST_AXES) throw new Unreadable("the brackets are nested too deeply");
    } else if (token === "]") {
      if (open.length === 1) throw new Unreadable("a bracket closes that was never opened");
      open.at(-2).push(open.pop());
    } else if (token !== ",") open.at(-1).push(token);
    else if ([",", "["].includes(tokens[index - 1])) {
      throw new Unreadable(
        `a value is missing at [${open
          .slice(1)
          .map((list) => list.length)
          .join(", ")}]`,
      );
    }
  }
  if (open.length > 1) throw new Unreadable("a bracket is never closed");
  const [outermost] = open;
  if (!outermost.length) throw new Unreadable("no values were found; print x.tolist() to get them");
  const stray = outermost.length > 1 && outermost.find((item) => !Array.isArray(item));
  if (stray) throw new Unreadable(`${cited(stray)} stands outside the brackets`);
  return outermost.length === 1 ? outermost[0] : outermost;
}
