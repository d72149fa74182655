// Allowing for the digits that printing leaves off: torch shows 0.17529 as 0.1753.

// One digit, as in 0.5 or 2, is more likely exact than rounded.
const FEWEST_DIGITS = 2;

/** Whether `exact` could have been printed as `printed`, in a tensor of this fineness. */
export function printsAs(exact, printed, { digits, place }) {
  if (exact === printed) return true;
  if (digits < FEWEST_DIGITS) return false;
  const lastPlace = Math.max(place, 10 ** (Math.floor(Math.log10(Math.abs(printed))) - digits + 1));
  return Math.abs(exact - printed) <= lastPlace / 2;
}

/** The pasted values, with the missing digits put back wherever they are just the right values, rounded. */
export function unrounded({ data, fineness }, right) {
  return data.map((value, index) => (printsAs(right.data[index], value, fineness) ? right.data[index] : value));
}

/** The widest float type that these digits can stand for. */
export function typeOfDigits({ data, fineness: { digits } }) {
  if (digits >= 15) return "float64";
  if (digits >= 7) return "float32";
  return digits >= 4 && data.every((value) => !(Math.abs(value) > 65504)) ? "float16" : "bfloat16";
}
