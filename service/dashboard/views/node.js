// The view of one node: its containers, reservations, devices and foreign allocations.

import { h, setChildren } from "../dom.js";
import {
  formatDuration,
  formatPercent,
  formatResources,
  getNodeStatus,
  listResourceNames,
} from "../format.js";
import { buildLink } from "../route.js";
import { readNode, readWorkloadPage } from "../source.js";
import * as widgets from "../widgets.js";

const {
  createApplicationLink,
  createBadge,
  createBar,
  createCard,
  createChips,
  createEmptyState,
  createGauge,
  createPropertyList,
  createQueueLink,
  createTable,
} = widgets;

const PAGE_SIZE = 500;

export function createNodeView(id) {
  const [header, body] = [h("div", widgets.createHeading(id)), widgets.createLoadingIndicator()];
  body.classList.add("stack");

  async function loadNode({ at, time, params: { cursor } }) {
    const node = await readNode(at, id);
    const eventsLink = h("a.button", { href: buildLink("events", { node: id }) }, "Its events");
    setChildren(
      header,
      widgets.createHeading([id, node && createBadge(getNodeStatus(node))], eventsLink),
    );
    if (!node)
      return setChildren(
        body,
        h("div.card", createEmptyState("There is no such node at this position")),
      );
    const page = await readWorkloadPage(at, "containers", { node: id, limit: PAGE_SIZE, cursor });
    const { reserved = [], allocated = [] } = Object.groupBy(page.items, (item) =>
      item.state === "reserved" ? "reserved" : "allocated",
    );
    setChildren(
      body,
      h(
        "div.tiles",
        listResourceNames(node.capacity).map((name) => createGauge(name, node)),
      ),
      h("div.card", createProperties(node)),
      reserved.length > 0 && createCard("Reserved for", createContainerTable(reserved, time)),
      createCard("Containers", [
        allocated.length
          ? createContainerTable(allocated, time)
          : createEmptyState("Nothing runs here"),
        widgets.createPager("cursor", cursor, page.next),
      ]),
      node.devices.length > 0 && createCard("GPUs", createDeviceTiles(node, allocated)),
      node.foreign.length > 0 && createCard("Foreign allocations", createForeignTable(node)),
    );
  }

  return { element: h("div.stack", header, body), loaders: [loadNode] };
}

function createProperties(node) {
  return createPropertyList({
    Problem: node.problem,
    Partition: node.partition,
    "Managed by": node.agent ? "an agent" : node.confirms ? "a client that confirms" : "the API",
    "Heartbeat timeout": node.heartbeat_timeout && formatDuration(node.heartbeat_timeout),
    Available: formatResources(node.available),
    Labels: createChips(node.labels),
    Taints: node.taints.map(({ key, value, effect = "NoSchedule" }) =>
      h("span.chip", `${key}${value ? `=${value}` : ""}:${effect}`),
    ),
  });
}

function createContainerTable(rows, time) {
  const getAge = (item) => (time - Date.parse(item.allocated_at ?? item.requested_at)) / 1000;
  return createTable(
    {
      Container: (item) => [
        createApplicationLink(item.application, item.id),
        item.master && h("span.chip", "master"),
      ],
      Application: (item) => createApplicationLink(item.application),
      State: (item) => createBadge(item.state),
      Resources: (item) => formatResources(item.resources),
      Queue: (item) => createQueueLink(item.queue),
      User: (item) => item.user,
      "For#": (item) => formatDuration(getAge(item)),
      Note(item) {
        const note = item.waiting?.summary ?? (item.by && `Being preempted for ${item.by}`);
        return note && h("div.wrapped", note);
      },
    },
    rows,
  );
}

function createDeviceTiles(node, allocated) {
  const createTile = ({ index, healthy, used }) => {
    const usesDevice = (allocation) => allocation.devices.includes(index);
    const deviceUsers = [
      ...allocated
        .filter(usesDevice)
        .map((item) => createApplicationLink(item.application, item.id)),
      ...node.foreign.filter(usesDevice).map((item) => item.key),
    ];
    return h(
      "div.tile",
      h("h2", `GPU ${index} `, !healthy && createBadge("lost", "unhealthy")),
      h("b", formatPercent(used)),
      createBar({ allocated: used }),
      deviceUsers.length
        ? deviceUsers.map((allocation) => h("small", allocation))
        : h("small", healthy ? "free" : "withdrawn"),
    );
  };
  return h("div.tiles.devices", node.devices.map(createTile));
}

function createForeignTable(node) {
  return createTable(
    {
      Key: (item) => item.key,
      Resources: (item) => formatResources(item.resources),
      Kind: (item) => (item.static ? "static" : "placed by another scheduler"),
      GPUs: (item) => item.devices.join(", "),
    },
    node.foreign,
  );
}
