// The time range selector of charts and reports.

import { createChoiceGroup } from "../widgets.js";

const RANGE_MINUTES = {
  "15m": 15,
  "1h": 60,
  "24h": 1440,
  "7d": 10_080,
  "30d": 43_200,
  all: Infinity,
};

/**
 * Return the range's `length` in milliseconds and the `links` that change it. The default for a
 * read-only log is "all".
 */
export function getSelectedRange({ params, isReadOnly }, defaultRange) {
  const name = Object.hasOwn(RANGE_MINUTES, params.range)
    ? params.range
    : isReadOnly
      ? "all"
      : defaultRange;
  const options = Object.keys(RANGE_MINUTES).map((range) => [
    range,
    range === "all" ? "All" : range,
  ]);
  return { length: RANGE_MINUTES[name] * 60_000, links: createChoiceGroup("range", options, name) };
}

/** Return the `since` parameter for `timestamp`, or null if that precedes the log's start. */
export const getSinceParam = (timestamp, logStartTime) =>
  timestamp > logStartTime ? new Date(timestamp).toISOString() : null;
