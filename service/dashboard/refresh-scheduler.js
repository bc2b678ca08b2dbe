// Refreshes one section of a view, with an adaptive interval that bounds the service's load.

// The refresh interval is `loadTimeFactor` times the load time, at most `maxIntervalMs`. The first
// load time is scaled by `firstLoadWeight`, because the user's last action may not have taken
// effect yet.
const REFRESH_POLICIES = {
  default: { loadTimeFactor: 50, maxIntervalMs: 30_000, firstLoadWeight: 0 },
  report: { loadTimeFactor: 100, maxIntervalMs: 120_000, firstLoadWeight: 0.25 },
};
// Refresh interval without new events: durations still grow, and jobs still write output.
const IDLE_REFRESH_MS = 2000;

/** Use the slower policy for `load`, which scans history: it costs more and changes less. */
export const markAsReport = (load) => Object.assign(load, { refreshPolicy: "report" });

export class RefreshScheduler {
  #load;
  #policy;
  #onLoadEnd;
  #pendingState = null;
  #loading = null;
  #hasFailed = false;
  #position = 0;
  #endedAt = 0;
  // Of the last two loads. The minimum is used, because a query may have to start a worker process.
  #loadTimes = [];

  /** `onLoadEnd(error)` is called after each load, with null on success. */
  constructor(load, onLoadEnd, policyName = "default") {
    this.#load = load;
    this.#onLoadEnd = onLoadEnd;
    this.#policy = REFRESH_POLICIES[policyName];
  }

  /** Load now. Calls during a load are coalesced: only the latest `viewState` is loaded next. */
  loadNow(viewState) {
    this.#loadTimes = [];
    return this.#requestLoad(viewState);
  }

  #requestLoad(viewState) {
    this.#pendingState = viewState;
    return (this.#loading ??= this.#loadPending());
  }

  async #loadPending() {
    while (this.#pendingState) {
      const [viewState, startedAt] = [this.#pendingState, performance.now()];
      this.#pendingState = null;
      const error = await this.#load(viewState).then(
        () => null,
        (error) => error,
      );
      this.#endedAt = performance.now();
      const loadTime = error ? 0 : this.#endedAt - startedAt;
      this.#loadTimes = [this.#loadTimes[1] ?? loadTime * this.#policy.firstLoadWeight, loadTime];
      this.#position = viewState.head;
      this.#hasFailed = Boolean(error?.isOutage);
      this.#onLoadEnd(error);
    }
    this.#loading = null;
  }

  /** Load after an outage, or if the data may have changed and the refresh interval has elapsed. */
  refreshIfDue(viewState) {
    const idleTime = performance.now() - this.#endedAt;
    const mayDiffer =
      viewState.head !== this.#position || (!viewState.isReadOnly && idleTime > IDLE_REFRESH_MS);
    const { maxIntervalMs, loadTimeFactor } = this.#policy;
    const isDue = idleTime > Math.min(maxIntervalMs, loadTimeFactor * Math.min(...this.#loadTimes));
    if (!this.#loading && (this.#hasFailed || (!viewState.at && mayDiffer && isDue)))
      this.#requestLoad(viewState);
  }
}
