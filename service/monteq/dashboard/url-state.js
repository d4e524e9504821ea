// UI state, stored in the query string so that a reload or a link restores it.

/** Return all values of the query parameter `name`. */
export const getUrlParameter = (name) => new URLSearchParams(location.search).getAll(name);

/** Set each parameter in `updates` to a value or a list of values. Null deletes it. */
export function setUrlParameters(updates) {
  const parameters = new URLSearchParams(location.search);
  for (const [name, values] of Object.entries(updates)) {
    parameters.delete(name);
    for (const value of [values ?? []].flat()) parameters.append(name, value);
  }
  history.replaceState(null, "", `?${parameters}`);
}
