// The event log, newest first.

import { getJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { EVENT_TYPES, formatEvent } from "../event-messages.js";
import { formatNumber, formatTime } from "../format.js";
import { buildLink } from "../route.js";
import { getUntilPosition } from "../source.js";
import * as widgets from "../widgets.js";

const {
  createApplicationLink,
  createBadge,
  createEmptyState,
  createNodeLink,
  createPager,
  createPositionLink,
  createTable,
} = widgets;

const PAGE_SIZE = 100;
const TYPE_WILDCARDS = [...new Set(EVENT_TYPES.map((type) => type.replace(/\..*/, ".*")))];
const FILTERS = {
  type: { text: "Type", suggestions: [...TYPE_WILDCARDS, ...EVENT_TYPES] },
  application: { text: "Application" },
  container: { text: "Container" },
  node: { text: "Node" },
  queue: { text: "Queue" },
  user: { text: "User" },
};

export function createEventsView() {
  const body = widgets.createLoadingIndicator();
  // Positions of the events whose JSON is expanded.
  const expandedPositions = new Set();

  async function loadEvents({ at, params }) {
    const filters = Object.fromEntries(Object.keys(FILTERS).map((name) => [name, params[name]]));
    const upperBounds = [getUntilPosition(at), Number(params.before)].filter(Boolean);
    const until = upperBounds.length ? Math.min(...upperBounds) : null;
    const { items } = await getJson("v1/events", {
      ...filters,
      until,
      last: PAGE_SIZE,
      limit: PAGE_SIZE,
    });
    const olderCursor = items.length === PAGE_SIZE ? items[0].position : null;
    const renderTable = () =>
      setChildren(
        body,
        items.length
          ? createTable(
              buildColumns(expandedPositions, renderTable),
              items.toReversed(),
              (event) => ({
                "aria-current": event.position === at,
              }),
            )
          : createEmptyState("No event matches", "Filters take whole ids and names."),
        createPager("before", params.before, olderCursor, ["Newest", "Older"]),
      );
    renderTable();
  }

  const header = widgets.createHeading("Events", widgets.createFilters(FILTERS, ["before"]));
  return { element: h("div.stack", header, h("div.card.events", body)), loaders: [loadEvents] };
}

function buildColumns(expandedPositions, redraw) {
  function renderDescription(event) {
    const isExpanded = expandedPositions.has(event.position);
    const onclick = () => {
      expandedPositions[isExpanded ? "delete" : "add"](event.position);
      redraw();
    };
    return [
      h(
        "div.tree-row",
        h("button.tree-toggle", {
          "aria-expanded": `${isExpanded}`,
          "aria-label": "All fields",
          onclick,
        }),
        formatEvent(event),
      ),
      isExpanded && h("pre.output", JSON.stringify(event, null, 2)),
    ];
  }

  return {
    "Event#": (event) =>
      h(
        "a",
        {
          href: buildLink("overview", { at: event.position }),
          title: "The overview as it was then",
        },
        formatNumber(event.position),
      ),
    Time: (event) => createPositionLink(event.position, formatTime(event.at)),
    Type: (event) =>
      createBadge(
        event.type === "service.started" ? "restart" : (event.state ?? event.type.split(".")[1]),
        event.type,
      ),
    "What happened": renderDescription,
    Application: (event) =>
      event.application &&
      event.type !== "application.rejected" &&
      createApplicationLink(event.application, event.container, event.application),
    Node: (event) => createNodeLink(event.node),
    Cause: (event) => h("small", `${event.cause.kind} ${event.cause.name}`),
  };
}
