// The open view, its refresh schedulers and its error messages.

import { ApiError } from "./api.js";
import { getById, h, setChildren } from "./dom.js";
import { RefreshScheduler } from "./refresh-scheduler.js";
import { readEvent } from "./source.js";
import { renderCaption } from "./timebar.js";
import { createView } from "./views/index.js";

/**
 * A view is `{ element, loaders }`. Each loader is an async function that fetches and renders one
 * section for a `viewState`: the URL's `params`, the selected position `at` (null while live), its
 * `time`, the log's `head` and `logStartTime`, `identity`, `isReadOnly` and `reload()`.
 */
export class Page {
  static #latestRender;
  #onUnauthorized;
  #schedulers;
  #errorsByLoader = new Map();
  #notice = h("div", { role: "alert" });
  // The event at the selected position. All loaders share one request for it.
  #cachedEvent = { key: null, event: null };

  /** `onUnauthorized(page, message)` is called if a request gets status 401. */
  constructor(route, onUnauthorized) {
    this.#onUnauthorized = onUnauthorized;
    this.key = `${route.view}/${route.id}`;
    const { element, loaders, title } = createView(route);
    const loadCaption = async (viewState) =>
      renderCaption(viewState, await this.#getEvent(viewState));
    this.#schedulers = [loadCaption, ...loaders].map((load) => {
      const loadWithTime = async (viewState) =>
        load({ ...viewState, time: await this.#getTime(viewState) });
      return new RefreshScheduler(
        loadWithTime,
        (error) => this.#reportError(load, error),
        load.refreshPolicy,
      );
    });
    document.title = `${title} · Clew`;
    getById("view").replaceChildren(this.#notice, element);
    scrollTo(0, 0);
  }

  /** Run every loader now, after a user action. */
  async render(viewState) {
    getById("view").ariaBusy = true;
    const rendering = (Page.#latestRender = Promise.all(
      this.#schedulers.map((scheduler) => scheduler.loadNow(viewState)),
    ));
    await rendering;
    if (rendering !== Page.#latestRender) return;
    getById("view").ariaBusy = false;
    performance.mark("shown");
  }

  /** Run each loader whose refresh interval has elapsed. */
  refreshIfDue(viewState) {
    for (const scheduler of this.#schedulers) scheduler.refreshIfDue(viewState);
  }

  #getEvent({ at, head }) {
    const key = at ?? head;
    if (this.#cachedEvent.key !== key) {
      this.#cachedEvent = { key, event: readEvent(key) };
      this.#cachedEvent.event.catch(() => (this.#cachedEvent = {}));
    }
    return this.#cachedEvent.event;
  }

  async #getTime(viewState) {
    return viewState.at || viewState.isReadOnly
      ? Date.parse((await this.#getEvent(viewState)).at)
      : Date.now();
  }

  #reportError(load, error) {
    if (error?.status === 401) return this.#onUnauthorized(this, error.message);
    if (error && !(error instanceof ApiError)) console.error(error);
    // The banner already reports an unreachable service (status 0).
    this.#errorsByLoader.set(load, error?.status === 0 ? null : error?.message);
    const messages = new Set([...this.#errorsByLoader.values()].filter(Boolean));
    setChildren(
      this.#notice,
      [...messages].map((message) => h("p.problem", message)),
    );
  }
}
