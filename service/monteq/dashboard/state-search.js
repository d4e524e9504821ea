// The state search inputs, and the `search` parameter built from them.

import { h } from "./dom.js";
import { getUrlParameter, setUrlParameters } from "./url-state.js";

const NUMBER_SOURCE = String.raw`-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?`;
const NUMBER_PATTERN = new RegExp(`^${NUMBER_SOURCE}$`);
const RANGE_PATTERN = new RegExp(
  String.raw`^(${NUMBER_SOURCE})?\s*(?:\.\.|–|-|to)\s*(${NUMBER_SOURCE})?$`,
);

/** Return whether states are sent as one integer but displayed as several dimensions. */
export const hasDisplayDimensions = ({ states, displaySpaces }) =>
  Boolean(states.size) && !displaySpaces.states.isFlat;

export function createStateSearch(mdp) {
  const space = mdp.displaySpaces.states;
  const [initialTexts, inputs] = [getUrlParameter("search"), []];
  const renderField = (label, placeholder, className) => {
    const attributes = { type: "search", "aria-label": `Search ${label}`, placeholder };
    inputs.push(
      h("input", { ...attributes, class: className, value: initialTexts[inputs.length] }),
    );
    return h("label", {}, label, inputs.at(-1));
  };
  const byName = !space || (space.isFlat && Boolean(space.dimensions[0].labels));
  const fields =
    byName || space.isFlat
      ? [renderField("state", byName ? "part of a name" : "7, or 10..20")]
      : space.dimensions.map(({ name }) => renderField(name, "any", "short"));
  if (hasDisplayDimensions(mdp)) fields.push(renderField("state", "number", "short"));

  function buildSearchParameter() {
    const texts = inputs.map(({ value }) => value);
    setUrlParameters({ search: texts.some(Boolean) ? texts : null });
    if (byName) return texts[0] || null;
    if (hasDisplayDimensions(mdp) && texts.at(-1).trim()) return texts.at(-1);
    return space.buildSearchParameter(
      space.dimensions.map((dimension, index) => parsePattern(dimension, texts[index])),
    );
  }

  return { fields, buildSearchParameter };
}

/** Parse a number or range. Other text is sent unchanged, for the service to report the error. */
function parsePattern({ labels }, rawText) {
  const text = rawText.trim().replaceAll("−", "-");
  if (!text) return null;
  if (labels) return { contains: rawText };
  if (NUMBER_PATTERN.test(text)) return Number(text);
  const bounds = RANGE_PATTERN.exec(text)?.slice(1);
  return bounds?.map((bound) => (bound === undefined ? null : Number(bound))) ?? text;
}
