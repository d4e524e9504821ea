// Draws a two-action policy as two labeled regions, like Sutton and Barto's Blackjack figure.

import { abbreviateLabels } from "./labels.js";
import { escapeHtml, getThemeColor } from "./plots.js";
import { range } from "./spaces.js";

const getGreedyActionAt = (grid, x, y) => grid.cells[y]?.[x]?.greedyAction ?? null;

/** Build the border between adjacent cells with different greedy actions. */
export function buildBorderTrace(grid, cells) {
  const points = cells.flatMap(({ state, x, y }) => {
    const isDifferent = (greedyAction) =>
      greedyAction !== null && greedyAction !== state.greedyAction;
    const corner = [x + 0.5, y + 0.5];
    return [
      ...(isDifferent(getGreedyActionAt(grid, x + 1, y))
        ? [[x + 0.5, y - 0.5], corner, [null, null]]
        : []),
      ...(isDifferent(getGreedyActionAt(grid, x, y + 1))
        ? [[x - 0.5, y + 0.5], corner, [null, null]]
        : []),
    ];
  });
  return {
    mode: "lines",
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    line: { color: getThemeColor("text"), width: 2 },
    hoverinfo: "skip",
  };
}

/** Label each region at the point nearest its centroid where the text covers only settled cells. */
export function buildRegionAnnotations(grid, cells, actions, size, getColor) {
  const font = {
    size: Math.min(size.minSide - 2, 15),
    color: getThemeColor("on-action"),
    weight: 700,
    textcase: "upper",
  };
  return abbreviateLabels(actions, 12).flatMap((text, action) => {
    const regionCells = cells.filter(({ state }) => state.greedyAction === action);
    const halfWidth = Math.ceil((5.5 * text.length) / size.width - 0.5);
    const isUnmarked = (state) =>
      state?.greedyAction === action && state.settled && !state.deviatesFromBaseline;
    const canHoldLabel = ({ x, y }) =>
      range(x - halfWidth, x + halfWidth + 1).every((column) => isUnmarked(grid.cells[y][column]));
    const computeMean = (axis) =>
      regionCells.reduce((sum, cell) => sum + cell[axis], 0) / regionCells.length;
    const [centroidX, centroidY] = [computeMean("x"), computeMean("y")];
    const computeDistance = ({ x, y }) => Math.hypot(x - centroidX, y - centroidY);
    const nearest = regionCells
      .filter(canHoldLabel)
      .sort((a, b) => computeDistance(a) - computeDistance(b));
    return nearest.slice(0, 1).map(({ x, y }) => ({
      x,
      y,
      text: escapeHtml(text),
      font,
      bgcolor: getColor(action),
      borderpad: 0,
      showarrow: false,
    }));
  });
}
