// Numeric ranges and color scales.

/** Return whether `a` and `b` are equal up to floating-point rounding. */
export const isClose = (a, b) =>
  Math.abs(a - b) <= 1e-9 * Math.max(Math.abs(a), Math.abs(b)) + 1e-14;

/** Return [min, max] of the non-null `numbers`, widened if the two are nearly equal. */
export function computeExtent(numbers) {
  const nonNull = numbers.filter((value) => value !== null);
  if (!nonNull.length) return [0, 1];
  const [low, high] = [Math.min(...nonNull), Math.max(...nonNull)];
  const padding = isClose(low, 0) ? 1 : Math.abs(low) / 2;
  return isClose(low, high) ? [low - padding, high + padding] : [low, high];
}

/** Interpolate linearly through the #rrggbb `colors`, at `fraction` from 0 to 1. */
export function interpolateColor(colors, fraction) {
  const position = fraction * (colors.length - 1);
  const [from, to] = [colors[Math.floor(position)], colors[Math.ceil(position)]];
  const channels = [1, 3, 5].map((offset) => {
    const [start, end] = [from, to].map((hex) => parseInt(hex.slice(offset, offset + 2), 16));
    return Math.round(start + (end - start) * (position % 1));
  });
  return `#${channels.map((channel) => channel.toString(16).padStart(2, "0")).join("")}`;
}
