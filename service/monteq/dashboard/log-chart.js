// The reward range of each batch. Typical batches set the scale; outliers are drawn at its edges.

import { formatNumber } from "./format.js";
import { buildAxis, formatHoverText, getThemeColor, padRange } from "./plots.js";
import { computeExtent } from "./scales.js";
import { renderLegend } from "./widgets.js";

/** Format without thousands separators, so that the numbers can be pasted into JSON. */
export const formatBatchRange = ({ first, last }) =>
  first === last ? `Batch ${first}` : `Batches ${first}–${last}`;

export const formatRewardRange = ({ min_reward: low, max_reward: high }) =>
  low === high ? formatNumber(low) : `${formatNumber(low)} to ${formatNumber(high)}`;

export const renderLogLegend = ({ odd, failed }) =>
  renderLegend(
    ["", "least to greatest reward", "background: var(--accent)"],
    odd.length > 0 && ["triangle", "odd: a reward far off this scale"],
    failed.length > 0 && ["cross", "failed"],
  );

/** Build the figure. Each point's `customdata` is the batch sequence number to go to on click. */
export function buildLogFigure({ accepted, usual, odd, failed }, width) {
  const extent = computeExtent(usual.flatMap((range) => [range.min_reward, range.max_reward]));
  const [bottom, top] = padRange(padRange(extent));
  const isHigh = (range) => range.max_reward - extent[1] >= extent[0] - range.min_reward;
  const thickness = Math.min(Math.max((0.6 * width) / usual.length, 1), 10);

  const buildTrace = (name, ranges, getEndpoints, style) => {
    const mapToSegments = (getValue) => ranges.flatMap((range) => [...getValue(range), null]);
    const mapToBothEndpoints = (getValue) =>
      mapToSegments((range) => Array(2).fill(getValue(range)));
    return {
      name,
      mode: "lines+markers",
      x: mapToSegments((range) => getEndpoints(range).x),
      y: mapToSegments((range) => getEndpoints(range).y),
      customdata: mapToBothEndpoints(({ last }) => last),
      hoverinfo: "text",
      hovertext: mapToBothEndpoints((range) =>
        formatHoverText(
          formatBatchRange(range),
          name !== "usual" && name,
          `rewards ${formatRewardRange(range)}`,
        ),
      ),
      ...style,
    };
  };
  const getVerticalSegment = (range) => ({
    x: Array(2).fill((range.first + range.last) / 2),
    y: [range.min_reward, range.max_reward],
  });
  const createHorizontalSegment =
    (y) =>
    ({ first, last }) => ({ x: [first, last], y: [y, y] });
  const buildStyle = (colorName, width, marker) => ({
    line: { color: getThemeColor(colorName), width },
    marker: { color: getThemeColor(colorName), ...marker },
  });
  const data = [
    buildTrace(
      "usual",
      usual,
      getVerticalSegment,
      buildStyle("accent", thickness, { size: Math.max(thickness, 2) }),
    ),
    buildTrace(
      "odd",
      odd.filter(isHigh),
      createHorizontalSegment(top),
      buildStyle("secondary", 3, { symbol: "triangle-up", size: 12 }),
    ),
    buildTrace(
      "odd",
      odd.filter((range) => !isHigh(range)),
      createHorizontalSegment(bottom),
      buildStyle("secondary", 3, { symbol: "triangle-down", size: 12 }),
    ),
    buildTrace(
      "failed",
      failed,
      createHorizontalSegment(bottom),
      buildStyle("danger", 3, { symbol: "x", size: 11 }),
    ),
  ];
  const xaxis = buildAxis("batch", {
    showgrid: false,
    tickformat: "d",
    dtick: accepted < 12 ? 1 : null,
  });
  return {
    data,
    layout: {
      xaxis,
      yaxis: buildAxis("reward", { range: padRange([bottom, top]), ticklabelstandoff: 4 }),
    },
  };
}
