// Rate-limited polling of the service, with connection errors shown on the page.

import { promptForKey } from "./api-key.js";
import { ApiError, NETWORK_ERROR_STATUS } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { formatSentence, formatTime } from "./format.js";

const POLL_INTERVAL_MS = 1000;
const RETRY_INTERVAL_MS = 3000;
const SLOW_RESPONSE_MS = 3000; // a slower request shows a waiting notice
const COOLDOWN_FACTOR = 9; // fetching and rendering take at most a tenth of the time
const MAX_COOLDOWN_MS = 30_000;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function describeError(error) {
  if (!(error instanceof ApiError)) reportError(error); // a bug in the dashboard
  return formatSentence(error.message);
}

/** Resolve to { data } or { error }. Call `onSlowResponse` after SLOW_RESPONSE_MS. */
async function awaitResult(promise, onSlowResponse) {
  const timer = setTimeout(onSlowResponse, SLOW_RESPONSE_MS);
  const result = await promise.then(
    (data) => ({ data }),
    (error) => ({ error }),
  );
  clearTimeout(timer);
  return result;
}

/** Call `refresh` periodically while the tab is visible. Return a function that polls now. */
export function startPolling(refresh) {
  const indicator = document.getElementById("connection");
  let [lastResponseTime, wake] = [null, () => {}];

  function showConnectionError(text) {
    indicator.className = "disconnected";
    patchChildren(
      indicator,
      text,
      lastResponseTime && ` This is as of ${formatTime(lastResponseTime)}.`,
    );
  }

  async function pollOnce() {
    if (document.hidden) return;
    const { error } = await awaitResult(refresh(), () =>
      showConnectionError("The service does not answer."),
    );
    if (!error) {
      [lastResponseTime, indicator.className] = [Date.now(), "live"];
      return patchChildren(indicator, "Live");
    }
    showConnectionError(error.status === 401 ? "The service needs a key." : describeError(error));
    if (error.status !== 401) return sleep(RETRY_INTERVAL_MS - POLL_INTERVAL_MS);
    await promptForKey();
    return pollOnce();
  }

  async function pollForever() {
    for (;;) {
      const woken = new Promise((resolve) => (wake = resolve));
      await pollOnce();
      await Promise.race([woken, sleep(POLL_INTERVAL_MS)]);
    }
  }

  document.addEventListener("visibilitychange", () => wake());
  pollForever();
  return () => wake();
}

/** Fetches a section's data when it changes, with a cooldown proportional to the last fetch. */
export class SectionLoader {
  /** Shows why the section is stale. */
  notice = h("p", { class: "notice stale", role: "alert" });
  #fetchData;
  #render;
  #cacheKey;
  #cooldownEnd = 0;
  #latestRequestId = 0;

  constructor(fetchData, render) {
    this.#fetchData = fetchData;
    this.#render = render;
  }

  /** Refresh unless `cacheKey` is unchanged or the cooldown is still running. */
  refreshIfChanged(cacheKey) {
    if (cacheKey === this.#cacheKey || performance.now() < this.#cooldownEnd) return;
    this.#cacheKey = cacheKey;
    this.refresh();
  }

  /** Refresh now, ignoring the cooldown. Only the response to the latest request is rendered. */
  async refresh() {
    const [requestId, startTime] = [++this.#latestRequestId, performance.now()];
    const showNotice = (text) =>
      requestId === this.#latestRequestId && patchChildren(this.notice, text);
    this.#cooldownEnd = Infinity;
    const { data, error } = await awaitResult(this.#fetchData(), () =>
      showNotice("Waiting for the service."),
    );
    if (requestId !== this.#latestRequestId) return;
    if (error && error.status !== 422) this.#cacheKey = undefined; // retry on the next poll
    showNotice(error && describeError(error));
    try {
      if (!error) this.#render(data);
    } finally {
      await sleep(0); // include the plots' rendering in elapsedMs
      // Skip the cooldown after the first fetch (slowed by page load) or a network error.
      const elapsedMs =
        requestId === 1 || error?.status === NETWORK_ERROR_STATUS
          ? 0
          : performance.now() - startTime;
      const cooldownMs = Math.min(COOLDOWN_FACTOR * elapsedMs, MAX_COOLDOWN_MS);
      if (requestId === this.#latestRequestId) this.#cooldownEnd = performance.now() + cooldownMs;
    }
  }
}
