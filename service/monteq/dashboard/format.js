// Formatting of numbers and times.

import { isClose } from "./scales.js";

export const EMPTY_CELL = "–";

const createFormatter = (options) => {
  const { format } = new Intl.NumberFormat("en", { signDisplay: "negative", ...options });
  return (value) => format(value).replaceAll("-", "−");
};
const createSignificantFormatter = (digits) =>
  createFormatter({
    maximumSignificantDigits: digits,
    maximumFractionDigits: 2,
    roundingPriority: "morePrecision",
  });
const [formatFourDigits, formatSixDigits] = [
  createSignificantFormatter(4),
  createSignificantFormatter(6),
];
const formatScientific = createFormatter({ notation: "scientific", maximumSignificantDigits: 3 });
const FORMATTERS_BY_DECIMALS = Array.from({ length: 7 }, (_, digits) =>
  createFormatter({ minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const isExtreme = (value) => value !== 0 && (Math.abs(value) >= 1e12 || Math.abs(value) < 1e-5);

export const formatInteger = FORMATTERS_BY_DECIMALS[0];
export const formatPercent = createFormatter({ style: "percent", maximumFractionDigits: 1 });
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatInteger(count)} ${count === 1 ? singular : plural}`;

export function formatNumber(value, format = formatFourDigits) {
  if (value === null) return EMPTY_CELL;
  return isExtreme(value) ? formatScientific(value).replace("E", "e") : format(value);
}

/** Round `value` to the second significant digit of `scale`, its uncertainty or range. */
export function formatRounded(value, scale) {
  if (value === null || scale === null || Math.abs(value) >= 1e12) return formatNumber(value);
  const format = FORMATTERS_BY_DECIMALS[Math.max(0, 1 - Math.floor(Math.log10(scale)))];
  const isNearlyExact = !format || scale < Math.min(1e-4 * Math.abs(value), 0.1);
  return isNearlyExact ? formatNumber(value, formatSixDigits) : format(value);
}

export function formatStandardError(value, standardError) {
  if (value === null || standardError === null) return "";
  if (isClose(value, value + standardError)) return " ± 0";
  const isTiny = standardError < (Math.abs(value) < 1 ? 1e-4 : 1e-3);
  return ` ± ${isTiny ? standardError.toExponential(0).replace("-", "−") : formatRounded(standardError, standardError)}`;
}

export const formatEstimate = (value, standardError) =>
  formatRounded(value, standardError) + formatStandardError(value, standardError);

/** Return [value, "lower to upper"], rounded to the precision of the interval. */
export function formatIntervalParts(value, lower, upper) {
  const [center, ...bounds] = [value, lower, upper].map((number) =>
    formatRounded(number, (upper - lower) / 2),
  );
  return [center, bounds.join(" to ")];
}

export function formatWithInterval(value, lower, upper) {
  if (value === null) return EMPTY_CELL;
  if (lower === null || upper === null) return `${formatNumber(value)} (no interval)`;
  const [valueText, interval] = formatIntervalParts(value, lower, upper);
  return `${valueText} (${interval})`;
}

/** Capitalize and punctuate `clause`, such as an API `reason`. */
export const formatSentence = (clause) => `${clause[0].toUpperCase()}${clause.slice(1)}.`;

const DATE_TIME_FORMAT = new Intl.DateTimeFormat("en", {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});
export const formatTime = (timestamp) => DATE_TIME_FORMAT.format(new Date(timestamp));

const RELATIVE_TIME_FORMAT = new Intl.RelativeTimeFormat("en");
const SECONDS_PER_UNIT = { day: 86_400, hour: 3600, minute: 60 };

export function formatRelativeTime(timestamp) {
  if (timestamp === null) return "never";
  const seconds = (Date.now() - new Date(timestamp)) / 1000;
  const unit = Object.keys(SECONDS_PER_UNIT).find((name) => seconds >= SECONDS_PER_UNIT[name]);
  return unit
    ? RELATIVE_TIME_FORMAT.format(-Math.floor(seconds / SECONDS_PER_UNIT[unit]), unit)
    : "just now";
}
