// The usage report: a chart by day or month, a ranking, and CSV downloads.

import { downloadFile, getJson } from "../api.js";
import { Chart } from "../chart.js";
import { h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { markAsReport } from "../refresh-scheduler.js";
import * as widgets from "../widgets.js";
import { getSelectedRange, getSinceParam } from "./ranges.js";

const { alertOnError, createBar, createCard, createChoiceGroup, createEmptyState, createTable } =
  widgets;
const { formatNumber, getAmount } = format;

const DIMENSIONS = ["user", "queue", "group", "application", "partition", "node"];
const [MAX_ROWS, MAX_RANKED_ROWS, MAX_COLORED_ROWS] = [10_000, 50, 6];
const SECONDS_PER_DAY = 86_400;
// A longer report is charted by month.
const MAX_DAILY_CHART_DAYS = 120;
const timezone = Intl.DateTimeFormat().resolvedOptions().timeZone;

export function createUsageView() {
  const [controls, ranking, title, legend] = [
    h("div.controls"),
    widgets.createLoadingIndicator(),
    h("span"),
    h("div"),
  ];
  const [chart, exports] = [new Chart(), h("div.controls")];
  const chartCard = createCard(title, chart.element, legend);
  chartCard.hidden = true;

  async function loadUsage(viewState) {
    const { length, links } = getSelectedRange(viewState, "30d");
    const by = viewState.params.by ?? "user";
    const period =
      Math.min(length, viewState.time - viewState.logStartTime) >
      MAX_DAILY_CHART_DAYS * SECONDS_PER_DAY * 1000
        ? "month"
        : "day";
    const query = {
      by,
      timezone,
      since: getSinceParam(viewState.time - length, viewState.logStartTime),
      until: viewState.at,
    };
    const usage = await getJson("v1/usage", { ...query, limit: MAX_ROWS });
    const names = format.listResourceNames(usage.total.resource_seconds);
    const resource = names.includes(viewState.params.resource)
      ? viewState.params.resource
      : names[0];
    const getUsedHours = (row) => toHours(resource, row.resource_seconds);
    const rows = usage.items.toSorted((left, right) => getUsedHours(right) - getUsedHours(left));
    const createCsvButton = (text, extraParams) =>
      h(
        "button",
        {
          onclick: alertOnError(() =>
            downloadFile("v1/usage", { ...query, ...extraParams, format: "csv" }, "clew-usage.csv"),
          ),
        },
        text,
      );
    setChildren(
      controls,
      createChoiceGroup(
        "by",
        DIMENSIONS.slice(0, 3).map((name) => [name, `By ${name}`]),
        by,
      ),
      names.length > 1 &&
        createChoiceGroup(
          "resource",
          names.map((name) => [name, format.getResourceLabel(name)]),
          resource,
        ),
      links,
    );
    setChildren(
      exports,
      resource && [
        createCsvButton("Download CSV"),
        createCsvButton(`CSV by ${period}`, { period }),
      ],
    );
    chartCard.hidden = !resource;
    if (!resource)
      return setChildren(
        ranking,
        createEmptyState(
          "No usage in this period",
          "It is counted from when a container is placed.",
        ),
      );
    setChildren(ranking, createRanking(usage, rows, by, resource));

    let periods = await getJson("v1/usage", { ...query, period, limit: MAX_ROWS });
    const isSplit = !periods.next;
    if (!isSplit) periods = await getJson("v1/usage", { ...query, by: null, period });
    const topNames = isSplit ? rows.slice(0, MAX_COLORED_ROWS).map(getRowName) : [];
    const remainderLayers = rows.length > topNames.length ? [isSplit ? "Others" : "All"] : [];
    const layers = [...topNames, ...remainderLayers];
    setChildren(title, `${formatUnit(resource)} by ${period}`);
    setChildren(
      legend,
      widgets.createLegend(
        Object.fromEntries(layers.map((name, index) => [`series-${index}`, name])),
      ),
    );
    chart.setSpec(buildStackedChart(periods.items, topNames, layers, getUsedHours, period));
  }

  const by = widgets.createFilters({ by: { text: "By tag:team, node…", suggestions: DIMENSIONS } });
  const element = h(
    "div.stack",
    widgets.createHeading("Usage", by, controls),
    chartCard,
    createCard("Totals", ranking, exports),
  );
  return { element, loaders: [markAsReport(loadUsage)] };
}

const getRowName = (row) =>
  Object.values(row.key)
    .map((value) => value ?? "(none)")
    .join(" · ");
const formatUnit = (resource) =>
  format.isByteResource(resource)
    ? `${format.getResourceLabel(resource)} GiB-hours`
    : `${format.getResourceLabel(resource)}-hours`;
const toHours = (resource, seconds) =>
  getAmount(seconds, resource) / 3600 / (format.isByteResource(resource) ? 2 ** 30 : 1);

function createRanking(usage, rows, by, resource) {
  const getUsedHours = (row) => toHours(resource, row.resource_seconds);
  const total = getUsedHours(usage.total);
  const createWaitColumn = (name) => (row) => row.waits && format.formatDuration(row.waits[name]);
  const getSeriesColor = (row) => `series-${Math.min(rows.indexOf(row), MAX_COLORED_ROWS)}`;
  const columns = {
    [`By ${by}`]: (row) => (row === usage.total ? h("b", "Total") : getRowName(row)),
    Share: (row) =>
      row !== usage.total &&
      h(
        "div.meter",
        createBar({ [getSeriesColor(row)]: getUsedHours(row) / total }),
        h("small", format.formatPercent(getUsedHours(row) / total || 0)),
      ),
    [`${formatUnit(resource)}#`]: (row) => formatNumber(getUsedHours(row)),
    "Of it preempted#": (row) => formatNumber(toHours(resource, row.preempted_resource_seconds)),
    "Containers#": (row) => formatNumber(row.attempts),
    "Median wait#": createWaitColumn("p50"),
    "Longest wait#": createWaitColumn("max"),
  };
  const scope = usage.next
    ? `of the first ${formatNumber(MAX_ROWS)} by name`
    : `of ${formatNumber(rows.length)}`;
  return [
    createTable(columns, [...rows.slice(0, MAX_RANKED_ROWS), usage.total]),
    h(
      "p.note",
      `From ${format.formatTime(usage.since)} to ${format.formatTime(usage.until)}.`,
      rows.length > MAX_RANKED_ROWS &&
        ` These are the ${MAX_RANKED_ROWS} largest ${scope}; the CSV has all.`,
    ),
  ];
}

function buildStackedChart(items, topNames, layers, getUsedHours, period) {
  const periods = [...Map.groupBy(items, (row) => row.period)].map(([name, rows]) => {
    const amounts = layers.map(() => 0);
    for (const row of rows) {
      const layer = topNames.indexOf(getRowName(row));
      amounts[layer < 0 ? layers.length - 1 : layer] += getUsedHours(row);
    }
    return { name, amounts, time: Date.parse(`${`${name}-01`.slice(0, 10)}T00:00`) / 1000 };
  });
  const series = layers.map((_, layer) => ({
    values: periods.map(({ amounts }) => format.sumValues(amounts.slice(0, layer + 1))),
    color: `series-${layer}`,
    shape: "bars",
  }));
  const times = periods.map(({ time }) => time);
  const step = period === "day" ? SECONDS_PER_DAY : 30 * SECONDS_PER_DAY;
  return {
    times,
    range: [Math.min(times[0], times.at(-1) - 6 * step) - step / 2, times.at(-1) + step / 2],
    axis: {
      space: 50,
      incrs: [1, 2, 7, 15, 30, 60, 180, 365].map((days) => days * SECONDS_PER_DAY),
    },
    // Values are cumulative, so the tallest series is drawn first and each lower one over it.
    series: series.reverse(),
    format: formatNumber,
    renderTooltip: (index) => [
      h("b", periods[index].name),
      layers.map((name, layer) =>
        h("div", `${name}: ${formatNumber(periods[index].amounts[layer])}`),
      ),
    ],
  };
}
