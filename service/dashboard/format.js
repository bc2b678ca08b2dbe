// Formatting of amounts, times and durations for display.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
// A fraction within this distance of 0 or 1 differs from it only by floating-point error.
const EPSILON = 1e-9;
const BUILT_IN_RESOURCES = ["cpu", "memory", "gpu"];
const RESOURCE_LABELS = new Map([
  ["cpu", "CPU"],
  ["memory", "Memory"],
  ["gpu", "GPU"],
]);

const integerFormat = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const threeDigitFormat = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 3 });
const timeFormat = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

export const formatNumber = (value) =>
  (Math.abs(value) < 100 ? threeDigitFormat : integerFormat).format(value);
export const formatCount = (count, noun) =>
  `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sumValues = (values) => values.reduce((total, value) => total + value, 0);

/** Format `fraction` as a percentage. A partial value is never rounded to 0% or 100%. */
export function formatPercent(fraction) {
  const isPartial = fraction > EPSILON && fraction < 1 - EPSILON;
  return `${integerFormat.format(isPartial ? Math.min(99, Math.max(1, fraction * 100)) : fraction * 100)}%`;
}

export const getResourceLabel = (resource) => RESOURCE_LABELS.get(resource) ?? resource;
export const isByteResource = (resource) => /memory|storage|disk|hugepages/.test(resource);
/** Return `amounts[name]` or 0. Own properties only: a resource may be named `constructor`. */
export const getAmount = (amounts, name) =>
  amounts && Object.hasOwn(amounts, name) ? amounts[name] : 0;

export function formatAmount(resource, value) {
  if (!isByteResource(resource) || !value) return formatNumber(value);
  const power = Math.min(BYTE_UNITS.length - 1, Math.max(0, Math.floor(Math.log2(value) / 10)));
  return `${formatNumber(value / 1024 ** power)} ${BYTE_UNITS[power]}`;
}

/** Return the resource names in any of `maps`, built-in resources first. */
export function listResourceNames(...maps) {
  const names = new Set(maps.flatMap((map) => Object.keys(map ?? {})));
  return [...BUILT_IN_RESOURCES.filter((name) => names.delete(name)), ...[...names].sort()];
}

export function formatResources(amounts) {
  const formatUnit = (name) => (name === "memory" ? "" : ` ${getResourceLabel(name)}`);
  const nonZeroNames = listResourceNames(amounts).filter((name) => amounts[name]);
  return (
    nonZeroNames.map((name) => formatAmount(name, amounts[name]) + formatUnit(name)).join(" · ") ||
    "–"
  );
}

export function formatDuration(seconds) {
  if (seconds < 1) return `${integerFormat.format(Math.max(0, seconds) * 1000)} ms`;
  const [unit, size] = TIME_UNITS.find(([, size]) => seconds >= size);
  return `${(seconds / size).toFixed(seconds < 10 * size ? 1 : 0).replace(".0", "")} ${unit}`;
}

/** Format `timestamp` in the browser's time zone, with the date unless it is today. */
export function formatTime(timestamp) {
  const date = new Date(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday
    ? timeFormat.format(date)
    : `${dateFormat.format(date)} ${timeFormat.format(date)}`;
}

/** Format `timestamp` in local time as YYYY-MM-DDTHH:MM:SS. */
export function formatLocalTimestamp(timestamp) {
  const date = new Date(timestamp);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

/** Return a node's state, or "disconnected" or "problem" if its agent makes it unschedulable. */
export function getNodeStatus({ state, connected, problem }) {
  if (state === "lost") return state;
  if (!connected) return "disconnected";
  return problem ? "problem" : state;
}
