// A heat map of all nodes, and a table that lists unavailable, reserved and loaded nodes first.

import { h, setChildren } from "../dom.js";
import * as format from "../format.js";
import { buildLink, navigateTo } from "../route.js";
import { readNodes } from "../source.js";
import * as widgets from "../widgets.js";
import { HeatMap } from "./heatmap.js";

const {
  formatAmount,
  formatCount,
  formatNumber,
  formatPercent,
  getAmount,
  getNodeStatus,
  getResourceLabel,
  listResourceNames,
  sumValues,
} = format;
const {
  createBadge,
  createBar,
  createCard,
  createChips,
  createChoiceGroup,
  createEmptyState,
  createLegend,
  createNodeLink,
  createTable,
} = widgets;

const MAX_TABLE_ROWS = 25;
// A label with more distinct values, such as a host name, is not offered for grouping.
const MAX_GROUPS = 200;
const DOMINANT_RESOURCE = "*";
const LEGEND_LABELS = {
  heat: "Idle to full",
  reserved: "Reserved",
  draining: "Draining",
  lost: "Lost, disconnected or with a problem",
};
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;

export function createNodesView() {
  const [controls, summary, list] = [h("div.controls"), widgets.createLoadingIndicator(), h("div")];
  const heatMap = new HeatMap(renderTooltip, (node) =>
    location.assign(buildLink(`nodes/${node.id}`)),
  );
  let cached = {};

  async function loadNodes({ at, head, params }) {
    // A change of color, grouping or search reuses the cached nodes.
    if (cached.position !== (at ?? head))
      cached = { position: at ?? head, nodes: await readNodes(at) };
    const { nodes } = cached;
    const names = listResourceNames(Object.assign({}, ...nodes.map((node) => node.capacity)));
    const resource = names.includes(params.resource) ? params.resource : DOMINANT_RESOURCE;
    const cells = nodes
      .filter((node) => matchesSearch(node, params.search?.toLowerCase()))
      .map((node) => ({ node, load: getLoad(node, resource) }))
      .sort((left, right) => compareNames(left.node.id, right.node.id));
    const resourceOptions = [
      [DOMINANT_RESOURCE, "Fullest"],
      ...names.map((name) => [name, getResourceLabel(name)]),
    ];
    setChildren(
      controls,
      nodes.length > 0 && [
        createChoiceGroup("resource", resourceOptions, resource),
        createGroupSelect(nodes, params.group),
      ],
    );
    setChildren(summary, createSummary(cells, nodes.length));
    heatMap.setGroups(groupCells(cells, params.group));
    setChildren(list, cells.length > 0 && createNodeTable(cells, names));
  }

  const search = widgets.createFilters({ search: { text: "Id, state or label=value" } });
  const heatMapCard = createCard(
    "Heat map",
    [summary, heatMap.element],
    createLegend(LEGEND_LABELS),
  );
  return {
    element: h("div.stack", widgets.createHeading("Nodes", controls, search), heatMapCard, list),
    loaders: [loadNodes],
  };
}

const getUtilization = (node, name) => 1 - getAmount(node.available, name) / node.capacity[name];

function getLoad(node, resource) {
  const names = Object.keys(node.capacity).filter(
    (name) => node.capacity[name] && [name, DOMINANT_RESOURCE].includes(resource),
  );
  return names.length ? Math.max(...names.map((name) => getUtilization(node, name))) : null;
}

function matchesSearch(node, search) {
  if (!search) return true;
  const labels = Object.entries(node.labels).map(([key, value]) => `${key}=${value}`);
  const texts = [
    node.id,
    node.state,
    getNodeStatus(node),
    node.partition,
    node.reservations ? "reserved" : "",
    ...labels,
  ];
  return texts.some((text) => text.toLowerCase().includes(search));
}

function getGroupName(node, by) {
  if (by === "state") return getNodeStatus(node);
  if (by === "partition") return node.partition;
  return getAmount(node.labels, by.replace(/^label:/, "")) || "(none)";
}

function createGroupSelect(nodes, selected = "") {
  const keys = [...new Set(nodes.flatMap((node) => Object.keys(node.labels)))].sort().slice(0, 50);
  const hasFewGroups = (by) =>
    new Set(nodes.map((node) => getGroupName(node, by))).size <= MAX_GROUPS;
  const createOption = (value) =>
    h(
      "option",
      { value, selected: value === selected },
      value ? `By ${value.replace(/^label:/, "")}` : "Not grouped",
    );
  const options = [
    "",
    "partition",
    "state",
    ...keys.map((key) => `label:${key}`).filter(hasFewGroups),
  ];
  const onchange = (event) => navigateTo({ group: event.target.value });
  return h("select", { "aria-label": "Group", onchange }, options.map(createOption));
}

function groupCells(cells, by) {
  const groups = by ? [...Map.groupBy(cells, (cell) => getGroupName(cell.node, by))] : [];
  if (!by || groups.length > MAX_GROUPS) return [{ cells }];
  return groups
    .sort(([left], [right]) => compareNames(left, right))
    .map(([name, members]) => ({
      title: `${name} · ${formatCount(members.length, "node")}`,
      cells: members,
    }));
}

function createSummary(cells, total) {
  if (!total)
    return createEmptyState("No nodes", "An agent adds the machine that it runs on.", "clew agent");
  if (!cells.length) return createEmptyState("No node matches");
  const countCells = (predicate) => cells.filter(predicate).length;
  const counts = {
    full: countCells(({ load }) => load >= 0.995),
    idle: countCells(({ node, load }) => load === 0 && getNodeStatus(node) === "active"),
    reserved: countCells(({ node }) => node.reservations),
    draining: countCells(({ node }) => node.state === "draining"),
    disconnected: countCells(({ node }) => getNodeStatus(node) === "disconnected"),
    "with a problem": countCells(({ node }) => getNodeStatus(node) === "problem"),
    lost: countCells(({ node }) => node.state === "lost"),
  };
  const mean =
    sumValues(cells.map((cell) => cell.load ?? 0)) / (countCells(({ load }) => load !== null) || 1);
  const notes = Object.entries(counts)
    .filter(([, n]) => n)
    .map(([name, n]) => `${formatNumber(n)} ${name}`);
  return h(
    "p.note",
    [formatCount(cells.length, "node"), `${formatPercent(mean)} used on average`, ...notes].join(
      " · ",
    ),
  );
}

function formatUsage(node, name) {
  const capacity = getAmount(node.capacity, name);
  return `${formatAmount(name, getAmount(node.allocated, name) + getAmount(node.occupied, name))} of ${formatAmount(name, capacity)}`;
}

function renderTooltip(node) {
  return [
    h("b", node.id, getNodeStatus(node) !== "active" && ` (${getNodeStatus(node)})`),
    node.problem && h("div", node.problem),
    listResourceNames(node.capacity).map((name) =>
      h("div", `${getResourceLabel(name)}: ${formatUsage(node, name)}`),
    ),
    h(
      "div",
      formatCount(node.containers, "container"),
      node.reservations > 0 && `, ${node.reservations} reserved`,
    ),
  ];
}

function createNodeTable(cells, names) {
  const getSortScore = ({ node, load }) =>
    4 * (getNodeStatus(node) !== "active") + 2 * (node.reservations > 0) + load;
  const nodes = cells
    .toSorted((left, right) => getSortScore(right) - getSortScore(left))
    .slice(0, MAX_TABLE_ROWS)
    .map((cell) => cell.node);
  const createMeterColumn = (name) => (node) => {
    const toFraction = (amounts) => getAmount(amounts, name) / node.capacity[name];
    return (
      getAmount(node.capacity, name) > 0 &&
      h(
        "div.meter",
        createBar({ allocated: toFraction(node.allocated), foreign: toFraction(node.occupied) }),
        h("small", formatUsage(node, name)),
      )
    );
  };
  const columns = {
    Node: (node) => createNodeLink(node.id),
    State: (node) => [
      createBadge(getNodeStatus(node)),
      node.reservations > 0 && createBadge("reserved"),
    ],
    ...Object.fromEntries(
      names.map((name) => [`${getResourceLabel(name)} `, createMeterColumn(name)]),
    ),
    "Containers#": (node) => formatNumber(node.containers),
    Labels: (node) => createChips(node.labels).slice(0, 4),
  };
  const title =
    cells.length > MAX_TABLE_ROWS
      ? `The first ${MAX_TABLE_ROWS}: unavailable, reserved, then most utilized`
      : "Nodes";
  return createCard(title, createTable(columns, nodes));
}
