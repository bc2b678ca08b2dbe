// The queue tree, with each queue's usage against its guarantee and maximum.

import { h, setChildren } from "../dom.js";
import {
  formatAmount,
  formatNumber,
  getAmount,
  getResourceLabel,
  listResourceNames,
} from "../format.js";
import { buildLink } from "../route.js";
import { readQueues } from "../source.js";
import {
  createBadge,
  createBar,
  createCard,
  createEmptyState,
  createFilters,
  createHeading,
  createLegend,
  createLoadingIndicator,
  createTable,
  toCssPercent,
} from "../widgets.js";

const MAX_ROWS = 300;
const LEGEND_LABELS = {
  allocated: "Allocated",
  borrowed: "Beyond the guarantee",
  pending: "Waiting",
  guarantee: "Guarantee",
  "over-max": "Beyond the maximum",
};

export function createQueuesView() {
  const body = createLoadingIndicator();
  body.classList.add("stack");
  // Whether the user expanded or collapsed a queue, by `getQueueKey`. It overrides the default.
  const expandedByKey = new Map();

  async function loadQueues({ at, params }) {
    const { cluster, queues } = await readQueues(at);
    const search = params.search?.toLowerCase();
    const renderTrees = () => {
      const trees = Object.entries(cluster.partitions).map(([name, totals]) => {
        const partitionQueues = queues.filter((queue) => queue.partition === name);
        return createCard(
          `Partition ${name}`,
          createTree(partitionQueues, totals, search, expandedByKey, renderTrees),
          createLegend(LEGEND_LABELS),
        );
      });
      setChildren(
        body,
        trees.length ? trees : h("div.card", createEmptyState("No queues at this position")),
      );
    };
    renderTrees();
  }

  const search = createFilters({ search: { text: "Find a queue" } });
  return { element: h("div.stack", createHeading("Queues", search), body), loaders: [loadQueues] };
}

const getDepth = (queue) => queue.path.split(".").length - 1;
const getQueueKey = (queue) => `${queue.partition} ${queue.path}`;

function createTree(queues, totals, search, expandedByKey, redraw) {
  const isExpanded = (queue) =>
    expandedByKey.get(getQueueKey(queue)) ?? (queues.length <= MAX_ROWS || !getDepth(queue));
  const rows = search
    ? queues.filter((queue) => queue.path.includes(search))
    : listVisibleQueues(queues, isExpanded);
  if (!rows.length) return createEmptyState("No queue matches");
  const createToggleHandler = (queue) => () => {
    expandedByKey.set(getQueueKey(queue), !isExpanded(queue));
    redraw();
  };
  const renderName = (queue) =>
    h(
      "div.tree-row",
      { style: { paddingLeft: `${search ? 0 : getDepth(queue) * 1.1}rem` } },
      queue.leaf || search
        ? h("span.tree-toggle")
        : h("button.tree-toggle", {
            "aria-expanded": `${isExpanded(queue)}`,
            "aria-label": queue.path,
            onclick: createToggleHandler(queue),
          }),
      h(
        "a",
        { href: buildLink("applications", { queue: queue.path }), title: queue.path },
        search ? queue.path : queue.path.split(".").at(-1),
      ),
      queue.state !== "active" && createBadge(queue.state),
      queue.dynamic && h("span.chip", "dynamic"),
    );
  const meters = listResourceNames(
    totals.capacity,
    totals.pending,
    ...rows.map((queue) => queue.guaranteed),
  ).map((resource) => [
    `${getResourceLabel(resource)} `,
    (queue) => createMeter(queue, resource, totals.capacity),
  ]);
  const columns = {
    Queue: renderName,
    ...Object.fromEntries(meters),
    "Apps running#": (queue) => formatNumber(queue.running_applications),
    "Apps pending#": (queue) => formatNumber(queue.applications - queue.running_applications),
    Order: (queue) => queue.leaf && queue.sort,
  };
  const hiddenCount = rows.length - MAX_ROWS;
  return [
    createTable(columns, rows.slice(0, MAX_ROWS)),
    hiddenCount > 0 &&
      h("p.note", `${formatNumber(hiddenCount)} more: collapse a parent queue, or search.`),
  ];
}

/** `queues` is in pre-order, so a collapsed queue hides the following ones with its prefix. */
function listVisibleQueues(queues, isExpanded) {
  let collapsedPrefix = null;
  return queues.filter((queue) => {
    if (collapsedPrefix && queue.path.startsWith(collapsedPrefix)) return false;
    collapsedPrefix = queue.leaf || isExpanded(queue) ? null : `${queue.path}.`;
    return true;
  });
}

/** The bar's scale is the partition's capacity, or smaller for a queue under a tenth of it. */
function createMeter(queue, resource, capacity) {
  const [used, pending, guarantee] = ["allocated", "pending", "guaranteed"].map((field) =>
    getAmount(queue[field], resource),
  );
  const max = queue.max && Object.hasOwn(queue.max, resource) ? queue.max[resource] : null;
  const extent = Math.max(used + pending, guarantee, max ?? 0);
  const total = getAmount(capacity, resource) || extent;
  const scale = extent < total / 10 ? extent * 4 : total;
  const borrowed = guarantee ? Math.max(0, used - guarantee) : 0;
  const createMarker = (kind, value) =>
    h("u", { "data-state": kind, style: { left: toCssPercent(value / scale) } });
  const formatValue = (value) => formatAmount(resource, value);
  const limits = [
    guarantee > 0 && `${formatValue(guarantee)} guaranteed`,
    max !== null && `${formatValue(max)} max`,
  ];
  return h(
    "div.meter",
    h(
      "div",
      h("b", formatValue(used)),
      pending > 0 && h("span.waiting", ` +${formatValue(pending)} waiting`),
    ),
    createBar(
      {
        allocated: (used - borrowed) / scale,
        borrowed: borrowed / scale,
        pending: pending / scale,
      },
      max !== null && max < scale && createMarker("over-max", max),
      guarantee > 0 && createMarker("guarantee", guarantee),
    ),
    h("small", limits.filter(Boolean).join(" · ") || "\u00a0"),
  );
}
