// Cluster totals, and charts of allocated and pending resources over time.

import { getJson } from "../api.js";
import { Chart } from "../chart.js";
import { h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { markAsReport } from "../refresh-scheduler.js";
import { buildLink, navigateTo } from "../route.js";
import { readCluster } from "../source.js";
import {
  createCard,
  createEmptyState,
  createGauge,
  createHeading,
  createLegend,
  createLoadingIndicator,
} from "../widgets.js";
import { getSelectedRange, getSinceParam } from "./ranges.js";

const BUCKET_COUNT = 240;
// The minimum width of a bucket that is appended between two timeline requests.
const MIN_APPEND_SECONDS = 5;
const ANNOTATION_LABELS = {
  restart: "Restart",
  config: "Configuration change",
  preemption: "Preemption",
};
const SERIES_LABELS = { allocated: "Allocated", pending: "Waiting", capacity: "Capacity" };

export function createOverviewView() {
  const [ranges, tiles, plots] = [h("div"), createLoadingIndicator(), h("div")];
  const legend = createLegend({ ...SERIES_LABELS, ...ANNOTATION_LABELS });
  const history = createCard("Use and backlog", plots, legend);
  const chartsByResource = new Map();
  let displayed = {};
  history.hidden = true;

  async function loadTotals(viewState) {
    const cluster = await readCluster(viewState.at);
    setChildren(tiles, createTotals(cluster));
    if (!viewState.at && displayed.isLive && appendLiveBucket(displayed, cluster))
      drawAll(viewState);
  }

  function drawAll(viewState) {
    for (const [name, charts] of chartsByResource)
      drawCharts(charts, name, displayed.timeline, viewState);
  }

  async function loadHistory(viewState) {
    const { length, links } = getSelectedRange(viewState, "24h");
    setChildren(ranges, links);
    const period = computePeriod(viewState, length);
    // Dragging the slider within one period reuses the timeline, and only moves the cursor line.
    const cacheKey = JSON.stringify([period, viewState.head, !viewState.at]);
    if (!viewState.at || displayed.cacheKey !== cacheKey) {
      const requestedAt = performance.now();
      const timeline = await getJson("v1/timeline", { ...period, buckets: BUCKET_COUNT });
      const isLive = !(viewState.at || viewState.isReadOnly);
      displayed = { cacheKey, timeline, isLive, extendedAt: requestedAt };
    }
    const names = format.listResourceNames(displayed.timeline.capacity);
    history.hidden = !names.length;
    if (names.join() !== [...chartsByResource.keys()].join()) {
      chartsByResource.clear();
      for (const name of names) chartsByResource.set(name, [new Chart(), new Chart()]);
      plots.replaceChildren(...[...chartsByResource].map(createChartRow));
    }
    drawAll(viewState);
  }

  const element = h("div.stack", createHeading("Overview", ranges), tiles, history);
  return { element, loaders: [loadTotals, markAsReport(loadHistory)] };
}

/** Append the current totals as a bucket if one is due, and return whether it was appended. */
function appendLiveBucket(displayed, cluster) {
  const { timeline } = displayed;
  const elapsed = performance.now() - displayed.extendedAt;
  if (elapsed < 1000 * Math.max(MIN_APPEND_SECONDS, timeline.bucket_seconds)) return false;
  displayed.extendedAt += elapsed;
  timeline.times.push(timeline.until);
  timeline.until = new Date(Date.parse(timeline.until) + elapsed).toISOString();
  for (const seriesName of Object.keys(SERIES_LABELS)) {
    for (const [name, values] of Object.entries(timeline[seriesName])) {
      values.push(format.getAmount(cluster[seriesName], name));
    }
  }
  return true;
}

/** Return the chart's `since` and `until`. It ends now, or shortly after the selected time. */
function computePeriod({ at, time, logStartTime, isReadOnly }, length) {
  if (length === Infinity) return {};
  const half = length / 2;
  const end = at ? Math.min(Date.now(), Math.ceil(time / half + 0.5) * half) : time;
  const isOpen = !isReadOnly && end >= Date.now() - 1000;
  const start = Math.floor((end - length) / 60_000) * 60_000;
  return {
    since: getSinceParam(start, logStartTime),
    until: at && !isOpen ? new Date(end).toISOString() : null,
  };
}

function createTotals(cluster) {
  const { nodes, containers } = cluster;
  const nodeCount = format.sumValues(Object.values(nodes));
  if (!nodeCount && !cluster.applications) {
    const hint = "Start an agent on each machine that should run work, this one included.";
    return h("div.card", createEmptyState("No nodes yet", hint, "clew agent"));
  }
  const pendingCount = containers.pending + containers.reserved;
  const allocatedCount = format.sumValues(Object.values(containers)) - pendingCount;
  const unavailableNodes = {
    draining: nodes.draining,
    disconnected: cluster.disconnected_nodes,
    "with a problem": cluster.problem_nodes,
    lost: nodes.lost,
  };
  const formatCounts = (counts, names) =>
    names
      .filter((name) => counts[name])
      .map((name) => `${format.formatNumber(counts[name])} ${name}`);
  const createTile = (title, href, count, notes, defaultNote) =>
    h(
      "a.tile",
      { href },
      h("h2", title),
      h("b", format.formatNumber(count)),
      h("small", notes.join(" · ") || defaultNote),
    );
  return h(
    "div.tiles",
    format
      .listResourceNames(cluster.capacity, cluster.pending)
      .map((name) => createGauge(name, cluster)),
    createTile(
      "Nodes",
      buildLink("nodes"),
      nodeCount,
      formatCounts(unavailableNodes, Object.keys(unavailableNodes)),
      nodeCount ? "all active" : "none yet",
    ),
    createTile(
      "Containers",
      buildLink("applications"),
      allocatedCount,
      formatCounts(containers, ["preempting", "stopping"]),
      `in ${format.formatCount(cluster.applications, "live application")}`,
    ),
    createTile(
      "Waiting",
      buildLink("queues"),
      pendingCount,
      formatCounts(containers, ["reserved"]),
      "containers",
    ),
  );
}

function createChartRow([name, [usageChart, backlogChart]]) {
  const createFigure = (caption, chart) =>
    h(
      "figure",
      h("figcaption", h("b", format.getResourceLabel(name)), ` ${caption}`),
      chart.element,
    );
  return h(
    "div.chart-row",
    createFigure("allocated", usageChart),
    createFigure("waiting", backlogChart),
  );
}

function drawCharts([usageChart, backlogChart], name, timeline, viewState) {
  const toSeconds = (timestamp) => Date.parse(timestamp) / 1000;
  // Repeat the last bucket's value at `until`, so that the bucket is drawn at full width.
  const times = [...timeline.times, timeline.until].map(toSeconds);
  const getValues = (seriesName) => [
    ...timeline[seriesName][name],
    timeline[seriesName][name].at(-1),
  ];
  const valuesBySeries = Object.fromEntries(
    Object.keys(SERIES_LABELS).map((seriesName) => [seriesName, getValues(seriesName)]),
  );
  const buildSeries = (seriesName, shape) => ({
    values: valuesBySeries[seriesName],
    color: seriesName,
    shape,
  });
  // A tolerance of two buckets makes an annotation easy to hover.
  const findAnnotationsNear = (index) =>
    timeline.marks.filter(
      (annotation) =>
        Math.abs(toSeconds(annotation.at) - times[index]) < 2 * timeline.bucket_seconds,
    );
  const annotations = timeline.marks.map(({ at, kind }) => ({
    time: toSeconds(at),
    color: kind,
    hasLine: kind !== "preemption" || timeline.marks.length < 20,
  }));
  const common = {
    times,
    annotations,
    selectedTime: viewState.at && viewState.time / 1000,
    isBinary: format.isByteResource(name),
    format: (value) => format.formatAmount(name, value),
    renderTooltip: (index) => [
      h("b", format.formatTime(times[index] * 1000)),
      Object.entries(SERIES_LABELS).map(([seriesName, text]) =>
        h("div", `${text}: ${format.formatAmount(name, valuesBySeries[seriesName][index])}`),
      ),
      findAnnotationsNear(index).map((annotation) =>
        h(
          "div",
          ANNOTATION_LABELS[annotation.kind],
          annotation.by && ` by ${annotation.by}`,
          annotation.count > 1 && ` × ${annotation.count}`,
        ),
      ),
    ],
    onSelect(index) {
      const [annotation] = findAnnotationsNear(index);
      const timestamp = annotation ? Date.parse(annotation.at) + 1 : times[index] * 1000;
      navigateTo({ at: annotation?.position ?? new Date(timestamp).toISOString() });
    },
  };
  usageChart.setSpec({
    ...common,
    series: [buildSeries("capacity", "limit"), buildSeries("allocated", "area")],
  });
  backlogChart.setSpec({ ...common, series: [buildSeries("pending", "area")] });
}
