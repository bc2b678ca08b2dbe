// Hash routing. The URL holds all view state: #/nodes/n1?at=120 is a view, an id and parameters.

export function getCurrentRoute() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [view, id] = path.split("/");
  const params = Object.fromEntries([...new URLSearchParams(query)].filter(([, value]) => value));
  return { view: view || "overview", id: id && tryDecodeComponent(id), params };
}

/** Return the URL of `path`. It keeps the selected position unless `params` has an `at`. */
export function buildLink(path, params = {}) {
  const query = buildQueryString({ at: getCurrentRoute().params.at, ...params });
  return `#/${path}${query}`;
}

/** Return the current URL with `changes` applied to its parameters. */
export function buildLinkWithParams(changes) {
  const { view, id, params } = getCurrentRoute();
  return buildLink(id ? `${view}/${encodeURIComponent(id)}` : view, { ...params, ...changes });
}

/** Typing and dragging pass `replace`, so that they add no browser history entries. */
export function navigateTo(changes, { replace = false } = {}) {
  location[replace ? "replace" : "assign"](buildLinkWithParams(changes));
}

export function buildQueryString(params) {
  const entries = Object.entries(params).filter(([, value]) => value != null && value !== "");
  return entries.length ? `?${new URLSearchParams(entries)}` : "";
}

function tryDecodeComponent(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
