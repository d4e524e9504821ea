// The ticks and margins of a map. Cell centers are at 0, 1, 2 and so on.

import { abbreviateLabels } from "./labels.js";
import { buildAxis, escapeHtml, getThemeColor } from "./plots.js";

const CHARACTER_WIDTH = 6.3; // approximate, in pixels
const LINE_HEIGHT = 13; // pixels between stacked tick labels
const MAX_TICK_LENGTH = 16;
const MAX_TITLE_LENGTH = 36;

/** Build { index, position, text } ticks: at cell centers, or at the edges of bins. */
function buildTicks(dimension, indices) {
  if (dimension.isBinned) {
    return [...indices, indices.at(-1) + 1]
      .map((index, position) => ({ index, position: position - 0.5 }))
      .filter(({ index }) => dimension.getEdge(index) !== null)
      .map((tick) => ({ ...tick, text: dimension.formatEdge(tick.index) }));
  }
  const names = indices.map((index) => dimension.formatLabel(index));
  return abbreviateLabels(names, MAX_TICK_LENGTH).map((text, position) => ({
    index: indices[position],
    position,
    text,
  }));
}

const estimateLabelWidth = (ticks) =>
  CHARACTER_WIDTH * Math.max(...ticks.map(({ text }) => text.length));

/** Categorical labels cannot be skipped, so rotate them if crowded. Numeric ticks are thinned. */
const shouldRotateLabels = ({ xDimension, columns }, availableWidth) =>
  Boolean(xDimension.labels) &&
  (estimateLabelWidth(buildTicks(xDimension, columns)) + 6) * columns.length > availableWidth;

export function computeMargins(grid, width) {
  const { xDimension, yDimension, columns, rows } = grid;
  const [l, r] = [
    yDimension ? Math.max(estimateLabelWidth(buildTicks(yDimension, rows)) + 28, 44) : 14,
    xDimension.isBinned ? 16 : 4,
  ];
  const b = shouldRotateLabels(grid, width - l - r)
    ? estimateLabelWidth(buildTicks(xDimension, columns)) + 28
    : 40;
  return { l, r, t: yDimension?.isBinned ? 8 : 2, b };
}

export function buildGridLayout(grid, width, height) {
  const { xDimension, yDimension, columns, rows, view } = grid;
  const margin = computeMargins(grid, width);
  const [plotWidth, plotHeight] = [width - margin.l - margin.r, height - margin.t - margin.b];
  const isRotated = shouldRotateLabels(grid, plotWidth);
  const spacing = isRotated
    ? LINE_HEIGHT - 2
    : estimateLabelWidth(buildTicks(xDimension, columns)) + 6;
  return {
    margin,
    xaxis: {
      ...buildMapAxis(xDimension, columns, false, plotWidth / spacing),
      tickangle: isRotated ? -90 : 0,
    },
    yaxis: yDimension
      ? buildMapAxis(yDimension, rows, view.isFlipped, plotHeight / (LINE_HEIGHT - 1))
      : { visible: false, range: [-0.5, 0.5] },
    plot_bgcolor: getThemeColor("background-muted"),
  };
}

/** Build a plotly.js axis, skipping ticks if there are more than `maxTickCount`. */
function buildMapAxis(dimension, indices, reversed, maxTickCount) {
  const stride = [1, 2, 5, 10, 20].find((step) => step >= indices.length / maxTickCount) ?? 50;
  const ticks = buildTicks(dimension, indices).filter(
    ({ index }) => (dimension.start + index) % stride === 0,
  );
  const axisRange = [-0.5, indices.length - 0.5];
  return buildAxis(abbreviateLabels([dimension.name], MAX_TITLE_LENGTH)[0], {
    range: reversed ? axisRange.reverse() : axisRange,
    tickvals: ticks.map(({ position }) => position),
    ticktext: ticks.map(({ text }) => escapeHtml(text)),
    tickfont: { size: 11 },
    ticks: "",
    ticklabelstandoff: 3,
    showgrid: false,
  });
}
