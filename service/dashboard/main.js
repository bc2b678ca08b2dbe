// Entry point: signs in, renders the view that the URL selects, and polls for changes.

import { ApiError, getJson, sendRequest, tokenStore } from "./api.js";
import { getById, h, setChildren } from "./dom.js";
import { formatTime } from "./format.js";
import { Page } from "./page.js";
import { buildLink, getCurrentRoute, navigateTo } from "./route.js";
import { createSignInForm, signInByLink } from "./session.js";
import { readEvent } from "./source.js";
import { toggleTheme } from "./theme.js";
import { goToLive, renderSlider, stepPosition } from "./timebar.js";
import { SECTIONS } from "./views/index.js";
import { createBadge } from "./widgets.js";

const POLL_INTERVAL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
const PAUSED_NOTICE =
  "The service is paused, because its log was restored. Nothing starts until an admin runs " +
  "`clew resume`.";

// The user's identity and the last /healthz fields. Null until the service has responded.
let serviceState = null;
let page = null;
let isUnavailable = false;
let lastResponseAt = null;

function getViewState() {
  const { params } = getCurrentRoute();
  const at = params.at ? Math.min(Math.max(1, Number(params.at)), serviceState.head) : null;
  return { ...serviceState, params, at, reload: renderRoute };
}

const isPosition = (at) => /^\d*$/.test(at ?? "");

async function renderRoute() {
  if (!serviceState) return;
  const route = getCurrentRoute();
  if (!isPosition(route.params.at)) {
    // Resolve a timestamp to the position of the last event before it.
    const at = await readEvent(route.params.at).then(
      (event) => event?.position ?? 1,
      () => null,
    );
    return getCurrentRoute().params.at === route.params.at && navigateTo({ at }, { replace: true });
  }
  if (page?.key !== `${route.view}/${route.id}`) {
    const hadFocus = getById("view").contains(document.activeElement);
    page = new Page(
      route,
      (failedPage, errorMessage) => failedPage === page && signOut(errorMessage),
    );
    if (hadFocus) getById("view").focus({ preventScroll: true });
  }
  const viewState = getViewState();
  renderHeader(route, viewState);
  page.render(viewState);
}

function renderHeader(route, viewState) {
  const createTab = ([view, title]) =>
    h("a", { href: buildLink(view), "aria-current": view === route.view && "page" }, title);
  setChildren(getById("views"), Object.entries(SECTIONS).map(createTab));
  for (const input of document.querySelectorAll(".filters input:not(:focus)")) {
    input.value = route.params[input.name] ?? "";
  }
  renderSlider(viewState);
  if (!isUnavailable) renderStatus(viewState);
}

function renderStatus({ at, isReadOnly, isPaused, isRebuildingHistory, writeError }) {
  const liveBadge = isPaused ? createBadge("draining", "Paused") : createBadge("running", "Live");
  const currentBadge = isReadOnly ? createBadge("idle", "Read-only") : liveBadge;
  setChildren(getById("status"), at ? createBadge("past", "Past") : currentBadge);
  const notices = [
    !isReadOnly && isPaused && PAUSED_NOTICE,
    !isReadOnly && writeError && `The service rejects writes: ${writeError}.`,
    isRebuildingHistory && "History is being rebuilt, so views of the past may fail for now.",
  ];
  setBanner(notices.filter(Boolean).join(" "));
}

/** Show that the pause suspends this token. An admin may sign out and use the new token. */
function renderSuspendedStatus() {
  setChildren(getById("status"), createBadge("draining", "Paused"));
  getById("sign-out").hidden = false;
  setBanner(`${PAUSED_NOTICE} Your token works again then.`);
}

function setBanner(text) {
  getById("banner").hidden = !text;
  setChildren(getById("banner"), text);
}

function setControlsVisible(isVisible) {
  for (const id of ["timebar", "share", "sign-out"]) getById(id).hidden = !isVisible;
}

/** Poll /healthz, which is cheap to serve, for the log's head position, and refresh the page. */
async function pollHealth() {
  if (!tokenStore.get()) return serviceState && signOut();
  try {
    const health = await sendRequest("GET", "healthz", { timeout: POLL_TIMEOUT_MS });
    const healthFields = {
      head: health.position,
      writeError: health.writes_refused,
      isReadOnly: health.read_only,
      isPaused: health.paused,
      isRebuildingHistory: health.rebuilding_history,
    };
    // /healthz needs no token, so it does not show whether the pause suspends this one.
    if (health.paused) await getJson("v1/whoami");
    const wasUnavailable = isUnavailable;
    [isUnavailable, lastResponseAt] = [false, Date.now()];
    if (!serviceState) return await startSession(healthFields);
    Object.assign(serviceState, healthFields);
    if (wasUnavailable) return await renderRoute();
    if (!page || !isPosition(getCurrentRoute().params.at)) return;
    const viewState = getViewState();
    renderSlider(viewState);
    renderStatus(viewState);
    page.refreshIfDue(viewState);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (!error.isOutage) return signOut(error.message);
    isUnavailable = true;
    if (error.code === "paused") return renderSuspendedStatus();
    const age = lastResponseAt ? ` The data shown is from ${formatTime(lastResponseAt)}.` : "";
    setChildren(getById("status"), createBadge("lost", "Unavailable"));
    setBanner(
      `The service is unavailable: ${error.message}.${age} This page reconnects automatically.`,
    );
  }
}

async function startSession(healthFields) {
  const [identity, firstEvent] = await Promise.all([getJson("v1/whoami"), readEvent(1)]);
  serviceState = { ...healthFields, identity, logStartTime: Date.parse(firstEvent.at) };
  getById("sign-out").title = `Signed in as ${identity.user} (${identity.role})`;
  setControlsVisible(true);
  await renderRoute();
}

function signOut(errorMessage) {
  tokenStore.remove();
  serviceState = page = null;
  setControlsVisible(false);
  setBanner(null);
  setChildren(getById("views"));
  setChildren(getById("status"));
  getById("view").replaceChildren(createSignInForm(errorMessage, pollHealth));
}

async function initializeSession() {
  const errorMessage = await signInByLink().catch((error) => error.message);
  if (!tokenStore.get()) return signOut(errorMessage);
  serviceState = null;
  await pollHealth();
}

async function copyLink() {
  // The clipboard API is available only in a secure context.
  if (!navigator.clipboard) return prompt("A link to this view:", location.href);
  await navigator.clipboard.writeText(location.href);
  getById("share").textContent = "Copied";
  setTimeout(() => (getById("share").textContent = "Copy link"), 1500);
}

const KEY_BINDINGS = new Map([
  ["[", () => stepPosition(-1)],
  ["]", () => stepPosition(1)],
  ["l", goToLive],
  ["t", toggleTheme],
  ["/", () => document.querySelector(".filters input")?.focus()],
  ...Object.keys(SECTIONS).map((view, index) => [
    `${index + 1}`,
    () => location.assign(buildLink(view)),
  ]),
]);

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=range]), select");
  // Many keyboards need AltGr, which is reported as Ctrl and Alt, for brackets.
  const hasModifier = event.metaKey || event.ctrlKey !== event.altKey;
  if (!serviceState || isTyping || hasModifier || !KEY_BINDINGS.has(event.key)) return;
  event.preventDefault();
  KEY_BINDINGS.get(event.key)();
});
addEventListener("hashchange", () =>
  /^#(ticket|token)=/.test(location.hash) ? initializeSession() : renderRoute(),
);
getById("theme").onclick = toggleTheme;
getById("share").onclick = copyLink;
getById("sign-out").onclick = () => signOut();

await initializeSession();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  if (!document.hidden) await pollHealth().catch(console.error);
}
