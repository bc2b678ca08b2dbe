// The time slider. Its unit is one event, so bursts get many steps and idle periods few.

import { getById, h, setChildren } from "./dom.js";
import { formatEvent } from "./event-messages.js";
import { formatLocalTimestamp, formatNumber } from "./format.js";
import { getCurrentRoute, navigateTo } from "./route.js";

// Browsers rate-limit changes of the URL.
const DRAG_THROTTLE_MS = 120;

const [slider, timeInput] = [getById("slider"), getById("time-input")];
let head = 1;
let isDragging = false;
let dragTimer = null;

function moveTo(position, options) {
  navigateTo({ at: position > head ? null : Math.max(1, position) }, options);
}

export function stepPosition(eventCount) {
  moveTo((Number(getCurrentRoute().params.at) || head + 1) + eventCount, { replace: true });
}

export const goToLive = () => navigateTo({ at: null });

export function renderSlider(viewState) {
  getById("timebar").classList.toggle("past", Boolean(viewState.at));
  getById("now").textContent = viewState.isReadOnly ? "End" : "Now";
  getById("now").setAttribute("aria-pressed", !viewState.at);
  // Do not rescale the slider during a drag.
  if (isDragging || dragTimer) return;
  head = viewState.head;
  // The maximum value, one past the head, selects the live view.
  slider.max = head + 1;
  slider.value = viewState.at ?? head + 1;
  paintTrack();
}

export function renderCaption(viewState, event) {
  const positionText = `Event ${formatNumber(event.position)}${viewState.at ? ` of ${formatNumber(viewState.head)}` : ""}`;
  setChildren(getById("caption"), h("b", positionText), " ", formatEvent(event));
  slider.setAttribute(
    "aria-valuetext",
    viewState.at ? `${positionText}, ${formatLocalTimestamp(event.at)}` : "Now",
  );
  if (document.activeElement !== timeInput) timeInput.value = formatLocalTimestamp(viewState.time);
}

function paintTrack() {
  slider.style.setProperty("--progress", `${((slider.value - 1) / head) * 100}%`);
}

slider.addEventListener("input", () => {
  paintTrack();
  dragTimer ??= setTimeout(() => {
    dragTimer = null;
    moveTo(slider.valueAsNumber, { replace: "at" in getCurrentRoute().params });
  }, DRAG_THROTTLE_MS);
});
slider.addEventListener("pointerdown", () => (isDragging = true));
for (const type of ["pointerup", "pointercancel"])
  addEventListener(type, () => (isDragging = false));

timeInput.addEventListener("change", () => {
  // The input has whole seconds, and includes all events within the selected second.
  const endTime = new Date(Date.parse(timeInput.value) + 1000);
  if (endTime.getFullYear() >= 1970) navigateTo({ at: endTime.toISOString() }, { replace: true });
});
getById("earlier").onclick = () => stepPosition(-1);
getById("later").onclick = () => stepPosition(1);
getById("now").onclick = goToLive;
