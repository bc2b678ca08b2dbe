// A timeline with one row for each container attempt of an application.

import { h } from "../dom.js";
import { formatDuration, formatNumber, formatTime } from "../format.js";
import { buildLinkWithParams } from "../route.js";
import { createBadge, createNodeLink, createPager, toCssPercent } from "../widgets.js";

const PAGE_SIZE = 100;

export const PHASE_LABELS = {
  pending: "Waiting",
  reserved: "Reserved",
  running: "Running",
  preempting: "Warned",
  preempted: "Preempted",
};

/**
 * Create the timeline. `fetchedAttempts` starts at offset `params.from` and may exceed one page. A
 * phase that has not ended is drawn until `now`.
 */
export function createAttemptTimeline(fetchedAttempts, now, params) {
  const attempts = fetchedAttempts.slice(0, PAGE_SIZE);
  const offset = Number(params.from) || 0;
  const pager = createPager(
    "from",
    params.from,
    fetchedAttempts.length > PAGE_SIZE ? offset + PAGE_SIZE : null,
  );
  if (!attempts.length) return pager;
  const instants = attempts.flatMap((attempt) => [
    Date.parse(attempt.requested_at),
    Date.parse(attempt.ended_at) || now,
  ]);
  const startTime = Math.min(...instants);
  const spanMs = Math.max(1, Math.max(...instants) - startTime);
  const toFraction = (instant) => (instant - startTime) / spanMs;

  function createRow(attempt) {
    const segments = computePhases(attempt, now).map(({ phase, from, to }) =>
      h("i", {
        "data-state": phase,
        title: `${PHASE_LABELS[phase]} for ${formatDuration((to - from) / 1000)} from ${formatTime(from)}`,
        style: { left: toCssPercent(toFraction(from)), width: toCssPercent((to - from) / spanMs) },
      }),
    );
    const preemptionMarker =
      attempt.state === "preempted" &&
      h("u", {
        "data-state": "preempted",
        title: `Preempted for ${attempt.by ?? "its queue's maximum"}`,
        style: { left: toCssPercent(toFraction(Date.parse(attempt.ended_at))) },
      });
    return h(
      "div.attempt",
      { "aria-current": attempt.id === params.container },
      h(
        "span",
        h("a", { href: buildLinkWithParams({ container: attempt.id }) }, attempt.id),
        attempt.master && h("span.chip", "master"),
        attempt.attempt > 1 &&
          h("span.chip", { title: `Replaces ${attempt.replaces}` }, `attempt ${attempt.attempt}`),
      ),
      h("span", createNodeLink(attempt.node)),
      h("div.phase-track", segments, preemptionMarker),
      h("span", createBadge(attempt.state === "released" ? attempt.reason : attempt.state)),
    );
  }

  const scale = h(
    "div.scale",
    h("span", formatTime(startTime)),
    h("span", formatDuration(spanMs / 1000)),
    h("span", formatTime(startTime + spanMs)),
  );
  return [
    h("div.attempts", attempts.map(createRow)),
    h("div.attempt", h("span"), h("span"), scale, h("span")),
    pager &&
      h(
        "p.note",
        `Containers ${formatNumber(offset + 1)} to ${formatNumber(offset + attempts.length)}`,
      ),
    pager,
  ];
}

function computePhases(attempt, now) {
  const starts = [
    ["pending", attempt.requested_at],
    ["reserved", attempt.reserved_at],
    ["running", attempt.allocated_at],
    ["preempting", attempt.warned_at],
  ].filter(([, at]) => at);
  return starts
    .map(([phase, at], index) => ({
      phase,
      from: Date.parse(at),
      to: Date.parse(starts[index + 1]?.[1] ?? attempt.ended_at) || now,
    }))
    .filter(({ from, to }, index) => to > from || index === starts.length - 1);
}
