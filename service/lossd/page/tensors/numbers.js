// One pasted number.

export class Unreadable extends Error {}

const DECIMAL = /^[-+]?(?=\.?\d)(\d*)(?:\.(\d*))?(?:e([-+]?\d+))?$/i;
const WORDS = [
  [/^[-+]?nan$/i, "NaN"],
  [/^\+?(inf|infinity|∞)$/i, "Infinity"],
  [/^-(inf|infinity|∞)$/i, "-Infinity"],
  [/^true$/i, true],
  [/^false$/i, false],
];

export const isNumber = (word) => DECIMAL.test(word) || WORDS.some(([pattern]) => pattern.test(word));
export const cited = (word) => `“${word.length > 24 ? `${word.slice(0, 24)}…` : word}”`;

/** The word's value as a request spells it, which for one that is not finite is a string. */
export function valueOf(word) {
  if (!isNumber(word)) throw new Unreadable(word ? `${cited(word)} is not a number` : "a value is missing");
  if (!DECIMAL.test(word)) return WORDS.find(([pattern]) => pattern.test(word))[1];
  const value = Number(word);
  if (!Number.isFinite(value)) throw new Unreadable(`${cited(word)} is too large for float64`);
  if (/^[-+]?\d{16,19}$/.test(word) && BigInt(word) !== BigInt(value)) {
    throw new Unreadable(`${cited(word)} is too large for this page to keep exact; use the Python client`);
  }
  return value;
}

/** How finely these words were printed: the most significant digits in any, and the smallest last place. */
export function fineness(words) {
  let [digits, place] = [0, Infinity];
  for (const [, whole, fraction = "", exponent = 0] of words.map((word) => DECIMAL.exec(word)).filter(Boolean)) {
    digits = Math.max(digits, (whole + fraction).replace(/^0+/, "").length);
    place = Math.min(place, 10 ** (exponent - fraction.length));
  }
  return { digits, place };
}
