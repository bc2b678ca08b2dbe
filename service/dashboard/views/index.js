// Maps a route to its view.

import { h } from "../dom.js";
import { createEmptyState } from "../widgets.js";
import { createApplicationView } from "./application.js";
import { createApplicationsView } from "./applications.js";
import { createEventsView } from "./events.js";
import { createNodeView } from "./node.js";
import { createNodesView } from "./nodes.js";
import { createOverviewView } from "./overview.js";
import { createQueuesView } from "./queues.js";
import { createUsageView } from "./usage.js";

export const SECTIONS = {
  overview: "Overview",
  queues: "Queues",
  nodes: "Nodes",
  applications: "Applications",
  events: "Events",
  usage: "Usage",
};

const VIEW_FACTORIES = new Map([
  ["overview", createOverviewView],
  ["queues", createQueuesView],
  ["nodes", (id) => (id ? createNodeView(id) : createNodesView())],
  ["applications", (id) => (id ? createApplicationView(id) : createApplicationsView())],
  ["events", createEventsView],
  ["usage", createUsageView],
]);

export function createView({ view, id }) {
  if (VIEW_FACTORIES.has(view))
    return { title: id || SECTIONS[view], ...VIEW_FACTORIES.get(view)(id) };
  const element = h("div.card", createEmptyState("There is no such page", "Pick a view above."));
  return { title: "Not found", element, loaders: [] };
}
