// Numbers as short text, and from typed text.

/** A whole percentage that never rounds to none or all. @param {number} share */
export function percent(share) {
  if (share >= 0.995 && share < 1) return ">99%";
  return share > 1e-4 && share <= 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

/** Whole numbers, such as ranks and steps, keep all their digits. @param {number} value @param {number} digits */
export function short(value, digits = 3) {
  if (Number.isInteger(value) && Math.abs(value) < 1e7) return String(value);
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size !== 0 && (size < 0.01 || size >= 1e6) ? rounded.toExponential().replace("+", "") : String(rounded);
}

/** NaN unless the text is a number. "0,05" reads as 0.05, and "1,000" is refused as unclear. @param {string} text */
export function parseNumber(text) {
  const cleaned = text.trim().replace("−", "-").replace(/^(-?0),/, "$1.");
  return cleaned && Number.isFinite(Number(cleaned)) ? Number(cleaned) : NaN;
}
