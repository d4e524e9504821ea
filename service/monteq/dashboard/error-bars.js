// Error bars for a state's top actions, on a shared scale that shows whether they overlap.

import { h } from "./dom.js";
import { computeExtent } from "./scales.js";
import { rankActions } from "./states.js";

const MAX_BARS = 3;
const Z_95 = 1.96;

export function renderErrorBars(state, actions) {
  const { q, standardErrors, greedyAction } = state;
  const topActions = rankActions(state)
    .filter((action) => q[action] !== null)
    .slice(0, MAX_BARS);
  const bounds = topActions.map((action) =>
    [-1, 1].map((sign) => q[action] + sign * Z_95 * (standardErrors[action] ?? 0)),
  );
  const [low, high] = computeExtent(bounds.flat());
  const toPercent = (value) => (100 * (value - low)) / (high - low);
  const bars = topActions.map((action, index) => {
    const [left, right] = bounds[index].map(toPercent);
    return h("i", {
      class: `${action === greedyAction ? "greedy" : ""} ${standardErrors[action] === null ? "no-standard-error" : ""}`,
      style: `margin-left: ${left}%; width: ${right - left}%`,
      title: actions[action],
    });
  });
  return h("div", { class: "error-bars", "aria-hidden": "true" }, bars);
}
