// The searchable lists of live and finished applications.

import { getJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { formatDuration, formatNumber, formatResources, formatTime } from "../format.js";
import { getUntilPosition, readWorkloadPage } from "../source.js";
import * as widgets from "../widgets.js";

const {
  createApplicationLink,
  createBadge,
  createCard,
  createChips,
  createEmptyState,
  createLoadingIndicator,
  createPager,
  createQueueLink,
  createTable,
} = widgets;

const PAGE_SIZE = 20;
const LIVE_STATES = ["pending", "running"];
const FINISHED_STATES = ["succeeded", "failed", "cancelled"];

export function createApplicationsView() {
  const [live, finished] = [createLoadingIndicator(), createLoadingIndicator()];

  async function loadLive({ at, time: now, params }) {
    const page = await searchApplications(params, LIVE_STATES, (filters) =>
      readWorkloadPage(at, "applications", { ...filters, cursor: params.live }),
    );
    const columns = {
      ...COMMON_COLUMNS,
      "Containers#": (application) => formatNumber(application.live_containers),
      Allocated: (application) => formatResources(application.allocated),
      "Age#": (application) => formatDuration((now - Date.parse(application.submitted_at)) / 1000),
    };
    const emptyState = isFiltered(params)
      ? createEmptyState("No live application matches")
      : createEmptyState(
          "Nothing is running or waiting",
          "Run a command on the cluster:",
          "clew run -- echo hello",
        );
    setChildren(
      live,
      page.items.length ? createTable(columns, page.items) : emptyState,
      createPager("live", params.live, page.next),
    );
  }

  async function loadFinished({ at, params }) {
    const page = await searchApplications(params, FINISHED_STATES, (filters) =>
      getJson("v1/history/applications", {
        ...filters,
        until: getUntilPosition(at),
        cursor: params.finished,
      }),
    );
    const columns = {
      ...COMMON_COLUMNS,
      Ended: (application) => formatTime(application.ended_at),
      "Ran for#": (application) =>
        application.started_at &&
        formatDuration(
          (Date.parse(application.ended_at) - Date.parse(application.started_at)) / 1000,
        ),
    };
    const noMatchText = page.next
      ? "No match among the latest: the next page looks further back"
      : "No finished application matches";
    const emptyState = createEmptyState(
      isFiltered(params) ? noMatchText : "Nothing has finished yet",
    );
    setChildren(
      finished,
      page.items.length ? createTable(columns, page.items) : emptyState,
      createPager("finished", params.finished, page.next),
    );
  }

  const search = widgets.createFilters(
    {
      search: { text: "Id or name" },
      queue: { text: "Queue" },
      user: { text: "User" },
      state: { text: "State", suggestions: [...LIVE_STATES, ...FINISHED_STATES] },
    },
    ["live", "finished"],
  );
  const element = h(
    "div.stack",
    widgets.createHeading("Applications", search),
    createCard("Live", live),
    createCard("Finished", finished),
  );
  return { element, loaders: [loadLive, loadFinished] };
}

const COMMON_COLUMNS = {
  Application: (application) => [
    createApplicationLink(application.id),
    application.name && h("small.name", application.name),
  ],
  State: (application) => createBadge(application.stopping ? "stopping" : application.state),
  Queue: (application) => createQueueLink(application.queue),
  User: (application) => application.user,
  Tags: (application) => createChips(application.tags).slice(0, 3),
};

const isFiltered = ({ search, queue, user, state }) => Boolean(search || queue || user || state);

async function searchApplications({ search, queue, user, state }, states, readPage) {
  if (state && !states.includes(state)) return { items: [] };
  return readPage({ search, queue, user, state, limit: PAGE_SIZE });
}
