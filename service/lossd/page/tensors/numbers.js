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

/** The `decimals` that all the words show, if they show the same, and whether any is `padded` with zeros. */
export function printOf(words) {
  const numbers = words.map((word) => DECIMAL.exec(word)).filter(Boolean);
  const counts = new Set(numbers.map(([, , fraction = "", exponent]) => (exponent ? undefined : fraction.length)));
  const padded = numbers.some(([, , fraction]) => fraction?.endsWith("0"));
  return { decimals: counts.size === 1 ? [...counts][0] : undefined, padded };
}
