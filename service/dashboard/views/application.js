// The view of one application: its containers' timeline, explanation and output.

import { getJson, sendRequest } from "../api.js";
import { h, setChildren } from "../dom.js";
import { formatResources, formatTime } from "../format.js";
import { buildLink, buildLinkWithParams } from "../route.js";
import { getUntilPosition } from "../source.js";
import * as widgets from "../widgets.js";
import { createAttemptTimeline, PHASE_LABELS } from "./attempts.js";
import { OutputViewer } from "./output.js";

const {
  alertOnError,
  createBadge,
  createCard,
  createChips,
  createEmptyState,
  createLegend,
  createLoadingIndicator,
  createPositionLink,
  createPropertyList,
  createQueueLink,
} = widgets;

const MAX_STEPS = 200;

export function createApplicationView(id) {
  const path = `v1/applications/${encodeURIComponent(id)}`;
  const [header, summaryPanel, timelinePanel, explanationPanel] = [
    h("div", widgets.createHeading(id)),
    createLoadingIndicator(),
    h("div"),
    h("div"),
  ];
  const [output, outputTitle] = [new OutputViewer(), h("span", "Output")];
  const outputCard = createCard(outputTitle, output.element);
  const details = h(
    "div.stack",
    { hidden: true },
    createCard("Containers", timelinePanel, createLegend(PHASE_LABELS)),
    explanationPanel,
    outputCard,
  );
  outputCard.hidden = true;

  async function loadApplication(viewState) {
    const { at, params } = viewState;
    const info = await getJson(path);
    // /explain returns 404 for a position before the submission.
    const isSubmitted = await hasEventBy({ application: id, type: "application.submitted" }, at);
    const explanation =
      isSubmitted && (await getJson(`${path}/explain`, { at, offset: params.from }));
    details.hidden = !explanation;
    setChildren(
      header,
      widgets.createHeading(
        [id, explanation && createBadge(info.stopping && !at ? "stopping" : explanation.state)],
        createActions(info, viewState, path),
      ),
    );
    if (!explanation)
      return setChildren(
        summaryPanel,
        createEmptyState(
          "It had not been submitted yet",
          `It was submitted at ${formatTime(info.submitted_at)}.`,
        ),
      );
    setChildren(
      summaryPanel,
      h("p.summary", explanation.summary),
      createProperties(info, viewState),
    );

    const { attempts } = explanation;
    const hasAttempts = attempts.length > 0 || params.from;
    setChildren(
      timelinePanel,
      hasAttempts
        ? createAttemptTimeline(attempts, viewState.time, params)
        : createEmptyState("It has requested no containers"),
    );

    const selectedId =
      params.container &&
      (await hasEventBy({ container: params.container }, at)) &&
      params.container;
    const getContainerPath = (containerId) => `v1/containers/${encodeURIComponent(containerId)}`;
    setChildren(
      explanationPanel,
      createExplanationCard(
        selectedId ? await getJson(`${getContainerPath(selectedId)}/explain`, { at }) : explanation,
      ),
    );

    const outputContainerId = selectedId || attempts[0]?.id;
    outputCard.hidden = !outputContainerId;
    if (!outputContainerId) return;
    setChildren(outputTitle, `Output of ${outputContainerId}`, at && ", as it is now");
    await output.refreshOutput(await getJson(getContainerPath(outputContainerId)));
  }

  return {
    element: h("div.stack", header, h("div.card", summaryPanel), details),
    loaders: [loadApplication],
  };
}

async function hasEventBy(filter, at) {
  return (
    !at ||
    (await getJson("v1/events", { ...filter, until: getUntilPosition(at), limit: 1 })).items
      .length > 0
  );
}

function createActions(info, { at, identity, isReadOnly, reload }, path) {
  const canModify =
    identity.role === "admin" || (identity.role === "user" && identity.user === info.user);
  const cancelApplication = alertOnError(async () => {
    if (!confirm(`Cancel ${info.id} and stop all its containers?`)) return;
    await sendRequest("DELETE", path);
    reload();
  });
  return h(
    "div.controls",
    h("a.button", { href: buildLink("events", { application: info.id }) }, "Its events"),
    canModify &&
      !(at || isReadOnly || info.ended_at || info.stopping) &&
      h("button.danger", { onclick: cancelApplication }, "Cancel"),
  );
}

function createProperties(info, viewState) {
  const formatIfPast = (timestamp) =>
    timestamp &&
    (!viewState.at || Date.parse(timestamp) <= viewState.time) &&
    formatTime(timestamp);
  return createPropertyList({
    Name: info.name,
    [viewState.at ? "Queue (latest)" : "Queue"]: createQueueLink(info.queue),
    User: info.user,
    Priority: info.priority,
    Submitted: formatTime(info.submitted_at),
    Started: formatIfPast(info.started_at),
    Ended: formatIfPast(info.ended_at),
    Allocated: !viewState.at && !info.ended_at && formatResources(info.allocated),
    Tags: createChips(info.tags),
  });
}

function createExplanationCard({ id, kind, summary, story }) {
  const isContainer = kind === "container";
  const createStep = ({ position, at, type, text }) =>
    h("li", { "data-type": type }, createPositionLink(position, formatTime(at)), h("span", text));
  const body = [
    isContainer && h("p.summary", summary),
    story.length > MAX_STEPS && h("p.note", `The last ${MAX_STEPS} steps:`),
    h("ol.steps", story.slice(-MAX_STEPS).map(createStep)),
  ];
  const backLink =
    isContainer &&
    h("a", { href: buildLinkWithParams({ container: null }) }, "The whole application");
  return createCard(`Explanation of ${id}`, body, backLink);
}
