// HTTP client for the public API. URLs are relative, so a proxy may serve it under a path prefix.

import { buildQueryString } from "./route.js";

const STORAGE_KEY = `clew.token ${location.pathname}`;
const REQUEST_TIMEOUT_MS = 60_000;

export const tokenStore = {
  get: () => localStorage.getItem(STORAGE_KEY),
  set: (secret) => localStorage.setItem(STORAGE_KEY, secret),
  remove: () => localStorage.removeItem(STORAGE_KEY),
};

/** A failed request. `status` is 0 if there was no response. */
export class ApiError extends Error {
  constructor(status, detail, code) {
    super(detail);
    this.status = status;
    this.code = code;
  }

  get isOutage() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

export const getJson = (path, params) => sendRequest("GET", path, { params });

export async function sendRequest(method, path, options = {}) {
  const {
    params = {},
    body,
    secret = tokenStore.get(),
    bodyType = "json",
    timeout = REQUEST_TIMEOUT_MS,
  } = options;
  try {
    const response = await fetch(path + buildQueryString(params), {
      method,
      headers: secret ? { Authorization: `Bearer ${secret}` } : {},
      body: body && JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(timeout),
    });
    if (response.ok) return await response[bodyType]();
    const problem = await response.json().catch(() => ({}));
    throw new ApiError(response.status, problem.detail ?? response.statusText, problem.code);
  } catch (error) {
    throw error instanceof ApiError ? error : new ApiError(0, "no response");
  }
}

/** Save the response as the file `name`. A plain link could not send the bearer token. */
export async function downloadFile(path, params, name) {
  const href = URL.createObjectURL(await sendRequest("GET", path, { params, bodyType: "blob" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), REQUEST_TIMEOUT_MS);
}
