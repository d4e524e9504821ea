// The client for the public API. URLs are relative, so that a proxy can add a path prefix.

import { getStoredKey } from "./api-key.js";

export const NETWORK_ERROR_STATUS = 0; // used when there is no HTTP response
export const LOOKUP_TIMEOUT_MS = 10_000; // for requests that compute nothing
const DEFAULT_TIMEOUT_MS = 120_000; // a large model may have to plan first

export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** GET `path`, omitting null `parameters`. The browser's cache handles ETags. */
export function getJson(path, parameters = {}, timeoutMs = DEFAULT_TIMEOUT_MS) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null);
  const query = `${entries.length ? "?" : ""}${new URLSearchParams(entries)}`;
  return sendRequest(path + query, { signal: AbortSignal.timeout(timeoutMs) });
}

/** POST `body` to `path`, with no timeout. */
export const postJson = (path, body) =>
  sendRequest(
    path,
    { method: "POST", body: JSON.stringify(body) },
    { "Content-Type": "application/json" },
  );

/** Convert a 404 error to null, and rethrow any other. */
export function ignoreNotFound(error) {
  if (error.status !== 404) throw error;
  return null;
}

async function sendRequest(path, options, headers = {}) {
  if (getStoredKey()) headers.Authorization = `Bearer ${getStoredKey()}`;
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(throwNetworkError);
  if (response.ok) return response.json().catch(throwNetworkError);
  // An error body that is not JSON comes from a proxy, so it counts as a network error.
  const problem = await response.json().catch(throwNetworkError);
  throw new ApiError(response.status, problem.errors?.[0].detail ?? problem.detail);
}

function throwNetworkError() {
  throw new ApiError(NETWORK_ERROR_STATUS, "the service does not answer");
}

export const getLearnerPath = (name) => `learners/${encodeURIComponent(name)}`;
