// The map of greedy actions. Unsettled states are translucent and marked with "?".

import { ORDINAL_COLORS } from "./action-styles.js";
import { formatCount, formatEstimate } from "./format.js";
import { buildGridLayout } from "./map-axes.js";
import { buildHeatmapTrace, buildTextTrace, computeCellSize, getFilledCells } from "./map-grid.js";
import { getThemeColor } from "./plots.js";
import { buildBorderTrace, buildRegionAnnotations } from "./regions.js";
import { rankActions } from "./states.js";
import { renderColorBar, renderLegend } from "./widgets.js";

const UNSETTLED_ALPHA = "59"; // hex alpha, appended to #rrggbb
const MIN_LABELED_CELL_SIZE = 9; // pixels
const MAX_LEGEND_ACTIONS = 40;
const MAX_TOOLTIP_ACTIONS = 6;

/** Return the distinct greedy actions of `states`, sorted. */
export const getGreedyActions = (states) =>
  [...new Set(states.map(({ greedyAction }) => greedyAction))]
    .filter((greedyAction) => greedyAction !== null)
    .sort((a, b) => a - b);

export function renderPolicyLegend(states, greedyActions, actions, actionStyles) {
  const isScale = actionStyles.isOrdered && greedyActions.length > 1;
  const legendActions = isScale ? [] : greedyActions.slice(0, MAX_LEGEND_ACTIONS);
  const buildLegendItem = (action) => [
    "action",
    actions[action],
    `background: ${actionStyles.getColor(action, greedyActions)}`,
    !actionStyles.isOrdered && actions.length > 2 && actionStyles.getSymbol(action),
  ];
  const deviationCount = states.filter(({ deviatesFromBaseline }) => deviatesFromBaseline).length;
  return [
    isScale &&
      renderColorBar(ORDINAL_COLORS, actions[greedyActions[0]], actions[greedyActions.at(-1)]),
    renderLegend(
      ...legendActions.map(buildLegendItem),
      !isScale &&
        greedyActions.length > MAX_LEGEND_ACTIONS && [
          "none",
          `and ${greedyActions.length - MAX_LEGEND_ACTIONS} more`,
        ],
      ["unsettled", "unsettled or tied"],
      ["no-data", "no data"],
      states.some(({ baseline }) => baseline !== null) && [
        "dot",
        `departs from the baseline (${formatCount(deviationCount, "state")} here)`,
      ],
    ),
  ];
}

export function buildPolicyFigure(grid, greedyActions, actions, actionStyles, width, height) {
  const size = computeCellSize(grid, width, height);
  const baseColors = greedyActions.map((action) => actionStyles.getColor(action, greedyActions));
  const colors = [...baseColors, ...baseColors.map((color) => color + UNSETTLED_ALPHA)];
  const colorscale = colors.flatMap((color, index) =>
    [index, index + 1].map((stop) => [stop / colors.length, color]),
  );
  const getZ = ({ greedyAction, settled }) =>
    greedyAction === null
      ? null
      : greedyActions.indexOf(greedyAction) + (settled ? 0 : baseColors.length);
  const colorOptions = { colorscale, zmin: -0.5, zmax: colors.length - 0.5 };
  const data = [
    buildHeatmapTrace(grid, getZ, (state) => getTooltipLines(state, actions), size, colorOptions),
  ];

  const cells = getFilledCells(grid).filter(({ state }) => state.greedyAction !== null);
  const layout = buildGridLayout(grid, width, height);
  if (size.minSide >= MIN_LABELED_CELL_SIZE && actions.length === 2) {
    layout.annotations = buildRegionAnnotations(grid, cells, actions, size, (action) =>
      actionStyles.getColor(action, greedyActions),
    );
    data.push(
      buildBorderTrace(grid, cells),
      buildLabelTrace(cells, () => "", Math.min(size.minSide * 0.7, 12), true),
    );
  } else if (size.minSide >= MIN_LABELED_CELL_SIZE) {
    data.push(buildActionLabelTrace(cells, greedyActions, actions, actionStyles, size));
  }
  return { data: [...data, buildDeviationTrace(cells, size)], layout };
}

/** Label cells with action names if they fit, and otherwise with symbols. */
function buildActionLabelTrace(
  cells,
  greedyActions,
  actions,
  actionStyles,
  { minSide, width: cellWidth },
) {
  const fontSize = actionStyles.hasArrows
    ? Math.min(Math.max(minSide * 0.5, 9), 24)
    : Math.min(Math.max(minSide * 0.6, 9), 12);
  const maxCharacters = (cellWidth - 1) / (0.58 * fontSize); // per cell
  const getMaxLength = (getText) =>
    Math.max(...greedyActions.map((action) => getText(action).length));
  const [getName, getSymbol] = [
    (action) => actions[action],
    (action) => actionStyles.getSymbol(action),
  ];
  const fittingFormatter = (
    actionStyles.isOrdered ? [getName] : actionStyles.hasArrows ? [getSymbol] : [getName, getSymbol]
  ).find((getText) => getMaxLength(getText) <= maxCharacters);
  const getText = fittingFormatter ?? (actionStyles.isOrdered ? () => "" : getSymbol);
  return buildLabelTrace(cells, getText, fontSize, getMaxLength(getText) + 1 <= maxCharacters);
}

function buildLabelTrace(cells, getText, fontSize, showsUnsettledMark) {
  const [settledColor, unsettledColor] = [getThemeColor("on-action"), getThemeColor("text")];
  const labels = cells.map(({ state: { greedyAction, settled }, x, y }) => ({
    x,
    y,
    text: getText(greedyAction) + (!settled && showsUnsettledMark ? "?" : ""),
    color: settled ? settledColor : unsettledColor,
  }));
  return buildTextTrace(
    labels.filter((label) => label.text),
    fontSize,
  );
}

function getTooltipLines(state, actions) {
  const formatAction = (action) => {
    const unknown = state.pairVisits[action] ? "no value" : "untried";
    const valueText =
      state.q[action] === null
        ? unknown
        : formatEstimate(state.q[action], state.standardErrors[action]);
    const verdict =
      action === state.greedyAction ? " (best)" : state.rivals[action] ? " (not ruled out)" : "";
    return `${actions[action]}: ${valueText}${verdict}`;
  };
  const topActions = rankActions(state)
    .filter((action) => state.legal[action])
    .slice(0, MAX_TOOLTIP_ACTIONS);
  return [
    ...topActions.map(formatAction),
    state.deviatesFromBaseline && `the baseline takes ${actions[state.baseline]}`,
  ];
}

/** Mark the corner of each cell whose greedy action differs from the baseline's. */
function buildDeviationTrace(cells, { minSide }) {
  const deviatingCells = cells.filter(({ state }) => state.deviatesFromBaseline);
  const marker = {
    color: getThemeColor("on-action"),
    size: Math.min(Math.max(minSide / 4, 3), 8),
    line: { color: "#fff", width: minSide >= 12 ? 1 : 0 },
  };
  const [x, y] = ["x", "y"].map((axis) => deviatingCells.map((cell) => cell[axis] + 0.3));
  return { name: "departures", mode: "markers", x, y, marker, hoverinfo: "skip" };
}
