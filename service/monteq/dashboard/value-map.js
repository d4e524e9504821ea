// The value of each state, on one scale for all panels.

import { formatEstimate, formatNumber, formatRounded } from "./format.js";
import { buildGridLayout } from "./map-axes.js";
import { buildHeatmapTrace, buildTextTrace, computeCellSize, getFilledCells } from "./map-grid.js";
import { interpolateColor, isClose } from "./scales.js";
import { renderColorBar, renderLegend } from "./widgets.js";

const VIRIDIS = [
  "#440154",
  "#472d7b",
  "#3b528b",
  "#2c728e",
  "#21918c",
  "#28ae80",
  "#5ec962",
  "#addc30",
  "#fde725",
];

export function renderValueLegend(values, [low, high]) {
  const nonNull = values.filter((value) => value !== null);
  if (!nonNull.length) return renderLegend(["no-data", "no data"]);
  if (nonNull.every((value) => isClose(value, nonNull[0]))) {
    return renderLegend([
      "",
      `${formatNumber(nonNull[0])} in all of these states`,
      `background: ${interpolateColor(VIRIDIS, 0.5)}`,
    ]);
  }
  return renderColorBar(
    VIRIDIS,
    ...[low, high].map((bound) => formatRounded(bound, (high - low) / 10)),
  );
}

export function buildValueFigure(grid, [low, high], width, height) {
  const size = computeCellSize(grid, width, height);
  const colorscale = VIRIDIS.map((color, index) => [index / (VIRIDIS.length - 1), color]);
  const getTooltipLines = ({ value, error }) => [`value: ${formatEstimate(value, error)}`];
  const data = [
    buildHeatmapTrace(grid, ({ value }) => value, getTooltipLines, size, {
      colorscale,
      zmin: low,
      zmax: high,
    }),
  ];
  if (size.minSide >= 14) {
    const labels = getFilledCells(grid)
      .filter(({ state }) => state.value !== null)
      .map(({ state: { value }, x, y }) => {
        const color = (value - low) / (high - low) > 0.5 ? "#000" : "#fff";
        return { x, y, color, text: formatRounded(value, (high - low) / 2) };
      });
    if (labels.every(({ text }) => 7 * text.length + 6 <= size.width))
      data.push(buildTextTrace(labels, 12));
  }
  return { data, layout: buildGridLayout(grid, width, height) };
}
