// States laid out as panels of rows and columns, cropped to those with data.

import { formatCount } from "./format.js";
import { computeMargins } from "./map-axes.js";
import { escapeHtml, formatHoverText } from "./plots.js";
import { range } from "./spaces.js";

const MAX_ROW_LENGTH = 25; // a one-dimensional map wraps after this many cells

/** Build one grid per panel, with a `title` and `cells[row][column]`, a state or null. */
export function buildGrids(states, view) {
  const { dimensions, roles } = view;
  const getCoordinate = (state, dimensionIndex) =>
    dimensionIndex === null ? 0 : view.getCoordinates(state)[dimensionIndex];
  const getOccupiedIndices = (dimensionIndex) => {
    const indices = states.map((state) => getCoordinate(state, dimensionIndex));
    return range(Math.min(...indices), Math.max(...indices) + 1);
  };
  const [columns, rows] = [getOccupiedIndices(roles.x), getOccupiedIndices(roles.y)];
  const [xDimension, yDimension, panelDimension] = [roles.x, roles.y, roles.panels].map(
    (dimensionIndex) => dimensions[dimensionIndex],
  );
  const panels = range(0, panelDimension?.size ?? 1).map((panelIndex) => ({
    title: panelDimension
      ? `${panelDimension.name} = ${panelDimension.formatLabel(panelIndex)}`
      : "",
    cells: rows.map(() => columns.map(() => null)),
    ...{ columns, rows, xDimension, yDimension, view },
  }));
  for (const state of states) {
    const { cells } = panels[getCoordinate(state, roles.panels)];
    cells[getCoordinate(state, roles.y) - rows[0]][getCoordinate(state, roles.x) - columns[0]] =
      state;
  }
  if (!yDimension) return wrapGrid(panels[0]);
  // For a binary flag, show the panel for 1 before the panel for 0.
  return panelDimension?.size === 2 && panelDimension.getElement(0) === 0
    ? panels.reverse()
    : panels;
}

function wrapGrid(grid) {
  const lineCount = Math.ceil(grid.columns.length / MAX_ROW_LENGTH);
  const length = Math.ceil(grid.columns.length / lineCount);
  return range(0, lineCount).map((line) => {
    const sliceLine = (items) => items.slice(line * length, (line + 1) * length);
    return { ...grid, columns: sliceLine(grid.columns), cells: grid.cells.map(sliceLine) };
  });
}

/** Return { state, x, y } for each cell with data. */
export const getFilledCells = ({ cells }) =>
  cells.flatMap((row, y) => row.flatMap((state, x) => (state ? [{ state, x, y }] : [])));

/** Compute a cell's shorter side and width, in pixels. */
export function computeCellSize(grid, width, height) {
  const { l, r, t, b } = computeMargins(grid, width);
  const cellWidth = (width - l - r) / grid.columns.length;
  return { minSide: Math.min(cellWidth, (height - t - b) / grid.rows.length), width: cellWidth };
}

/** Build a heatmap. `getZ` and `getTooltipLines` are called with each state. */
export function buildHeatmapTrace(
  { cells, view },
  getZ,
  getTooltipLines,
  { minSide },
  colorOptions,
) {
  const mapCells = (getValue) => cells.map((row) => row.map((state) => state && getValue(state)));
  const formatState = (state) =>
    view
      .getCoordinates(state)
      .map(
        (index, dimensionIndex) =>
          `${view.dimensions[dimensionIndex].name} ${view.dimensions[dimensionIndex].formatLabel(index)}`,
      )
      .join(", ");
  // With no gap at all, plotly.js sets a style attribute, which the page's CSP forbids.
  const gap = minSide >= 9 ? 1 : 0.001;
  return {
    type: "heatmap",
    z: mapCells(getZ),
    hovertext: mapCells((state) =>
      formatHoverText(
        formatState(state),
        ...getTooltipLines(state),
        formatCount(state.visits, "visit"),
      ),
    ),
    hoverinfo: "text",
    hoverongaps: false,
    showscale: false,
    xgap: gap,
    ygap: gap,
    ...colorOptions,
  };
}

/** Build a trace of `labels`, each { x, y, text, color }. */
export function buildTextTrace(labels, fontSize) {
  return {
    mode: "text",
    x: labels.map(({ x }) => x),
    y: labels.map(({ y }) => y),
    text: labels.map(({ text }) => escapeHtml(text)),
    textfont: { size: fontSize, color: labels.map((label) => label.color) },
    hoverinfo: "skip",
  };
}
