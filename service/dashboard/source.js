// Data sources for views. Live data is read from the service's memory, past data from a replay.

import { getJson } from "./api.js";

// Small enough that serving one page does not delay scheduling.
const PAGE_SIZE = 1000;

export async function readCluster(at) {
  return at ? (await getJson("v1/state", { at, parts: "cluster" })).cluster : getJson("v1/cluster");
}

/** Return the cluster totals and the queues of all partitions. */
export async function readQueues(at) {
  if (at) return getJson("v1/state", { at, parts: "cluster,queues" });
  const cluster = await getJson("v1/cluster");
  const lists = Object.keys(cluster.partitions).map((partition) =>
    readAllPages("v1/queues", { partition }),
  );
  return { cluster, queues: (await Promise.all(lists)).flat() };
}

export async function readNodes(at) {
  return at ? (await getJson("v1/state", { at, parts: "nodes" })).nodes : readAllPages("v1/nodes");
}

/** Return the node, or undefined if it does not exist at position `at`. */
export async function readNode(at, id) {
  if (at) return (await getJson("v1/state", { at, parts: "nodes", node: id })).nodes[0];
  return getJson(`v1/nodes/${encodeURIComponent(id)}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
}

/** Return `{ items, next }`: a page of "applications" or "containers" that are live at `at`. */
export async function readWorkloadPage(at, kind, { cursor, ...params }) {
  if (!at) return getJson(`v1/${kind}`, { cursor, ...params });
  const offset = Number(cursor ?? 0);
  const state = await getJson("v1/state", { at, parts: kind, offset, ...params });
  const end = offset + state[kind].length;
  return { items: state[kind], next: end < state.totals[kind] ? end : null };
}

/** Return the last event at or before `pointInTime`, a position or a timestamp. */
export async function readEvent(pointInTime) {
  const until = /^\d+$/.test(pointInTime) ? Number(pointInTime) + 1 : pointInTime;
  return (await getJson("v1/events", { until, last: 1 })).items[0];
}

/** Return the exclusive `until` bound that includes position `at`. */
export const getUntilPosition = (at) => (at ? at + 1 : null);

async function readAllPages(path, params = {}) {
  const items = [];
  let cursor = null;
  do {
    const page = await getJson(path, { ...params, limit: PAGE_SIZE, cursor });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return items;
}
