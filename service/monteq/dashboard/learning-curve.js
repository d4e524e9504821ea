// The learning curve of one learner, or of two.

import { formatCount, formatNumber, formatWithInterval } from "./format.js";
import { buildAxis, formatHoverText, getThemeColor, padRange } from "./plots.js";
import { computeExtent } from "./scales.js";
import { hasValue } from "./states.js";
import { hasAverageReward } from "./summary.js";
import { renderLegend } from "./widgets.js";

const MARKER_POINT_LIMIT = 30;
const BURN_IN_FRACTION = 0.01; // of a series' x range
const BAND_ALPHA = "30"; // hex alpha, appended to #rrggbb
const LINE_STYLES = {
  solid: (color, pointCount) => ({
    mode: pointCount < MARKER_POINT_LIMIT ? "lines+markers" : "lines",
    line: { color, width: 2 },
    marker: { size: 5 },
    connectgaps: true,
  }),
  thin: (color, pointCount) => ({
    ...LINE_STYLES.solid(color, pointCount),
    line: { color, width: 1 },
    marker: { size: 3 },
    opacity: 0.6,
  }),
  dash: (color) => ({ mode: "lines", line: { color, width: 1.2, dash: "5px,4px" } }),
  point: (color) => ({ mode: "markers", marker: { color, symbol: "diamond", size: 11 } }),
};

/** Build the series from one or two { learner, history, evaluation }, this page's first. */
export function buildCurve(records) {
  // A continuing task is one episode of unbounded length, so plot it by batch.
  const byBatch = records.some(
    ({ history: { episodes } }) => episodes.at(-1) < episodes.length / 2,
  );
  const getXValues = ({ history }) => (byBatch ? history.versions : history.episodes);
  const lines = records.flatMap((record, index) =>
    buildSeries(record, getXValues(record), ["accent", "secondary"][index], records.length > 1),
  );
  const { optimal_value: optimum, exact_value: exact } = records[0].evaluation;
  const lastXValues = records.map((record) => getXValues(record).at(-1) ?? 0);
  const series = [
    optimum !== null && {
      name: "Optimum",
      colorName: "text",
      style: "dash",
      x: [0, Math.max(...lastXValues)],
      y: [optimum, optimum],
    },
    ...lines,
    exact !== null && {
      name: "Exact value",
      colorName: "tertiary",
      style: "point",
      x: [lastXValues[0]],
      y: [exact],
    },
  ].filter(Boolean);
  return { series, unit: byBatch ? ["batch", "batches"] : ["episode", "episodes"] };
}

function buildSeries({ learner, history, evaluation }, x, colorName, includesLearnerName) {
  const { mean_returns: meanReturns, values, lower, upper } = history;
  const formatSeriesName = (name) =>
    includesLearnerName ? `${learner.name}: ${name.toLowerCase()}` : name;
  // Do not plot values that the evaluation withholds.
  // A network's earlier values are measurements, which stay valid while a new one has none.
  const isValid = hasValue(evaluation) || learner.algorithm === "fitted_q";
  const hasEstimates = isValid && values?.some((value) => value !== null);
  const name = formatSeriesName(learner.evaluates ? "Estimate" : "Greedy policy");
  return [
    // Returns and reward rates have different units, so they cannot share the axis.
    !hasAverageReward(learner) && {
      name: formatSeriesName("Return as played"),
      colorName: hasEstimates && !includesLearnerName ? "muted" : colorName,
      style: hasEstimates ? "thin" : "solid",
      x,
      y: meanReturns,
    },
    hasEstimates && { name, colorName, style: "solid", x, y: values, lower, upper },
  ].filter(Boolean);
}

export function renderCurveLegend({ series }) {
  const seriesWithBand = series.find(({ lower }) => lower?.some((bound) => bound !== null));
  return renderLegend(
    ...series.map(({ name, colorName, style }) => [style, name, `color: var(--${colorName})`]),
    seriesWithBand && ["band", "95% interval", `color: var(--${seriesWithBand.colorName})`],
  );
}

export function buildCurveFigure({ series, unit }) {
  const lines = series.map((line) => ({
    name: line.name,
    x: line.x,
    y: line.y,
    ...LINE_STYLES[line.style](
      getThemeColor(line.colorName),
      line.y.filter((y) => y !== null).length,
    ),
    hoverinfo: "text",
    hovertext: line.x.map((x, index) =>
      formatHoverText(
        `${line.name}: ${formatPoint(line, index)}`,
        line.style !== "dash" && `after ${formatCount(x, ...unit)}`,
      ),
    ),
  }));
  // Enable drag-to-zoom only for a mouse. On a touch screen, dragging scrolls the page.
  const fixedrange = !matchMedia("(pointer: fine)").matches;
  const layout = {
    xaxis: buildAxis(unit[1], { showgrid: false, nticks: 6, rangemode: "tozero", fixedrange }),
    yaxis: buildAxis("", {
      range: padRange(computeExtent(series.flatMap(getScaleValues))),
      ticklabelstandoff: 4,
      fixedrange,
    }),
    dragmode: !fixedrange && "zoom",
  };
  return { data: [...series.filter(({ lower }) => lower).map(buildBandTrace), ...lines], layout };
}

/** Return the values that set the y range: `y` after burn-in, and the last interval. */
function getScaleValues({ x, y, lower, upper }) {
  const afterBurnIn = y.filter((_, index) => x[index] >= BURN_IN_FRACTION * x.at(-1));
  return [...afterBurnIn, lower?.at(-1) ?? null, upper?.at(-1) ?? null];
}

const hasInterval = ({ lower, upper }, index) => lower?.[index] != null && upper[index] !== null;

const formatPoint = (line, index) =>
  hasInterval(line, index)
    ? formatWithInterval(line.y[index], line.lower[index], line.upper[index])
    : formatNumber(line.y[index]);

function buildBandTrace(line) {
  const indices = [...line.x.keys()].filter((index) => hasInterval(line, index));
  const reversedIndices = indices.toReversed();
  return {
    name: `${line.name}, 95% interval`,
    x: [...indices, ...reversedIndices].map((index) => line.x[index]),
    y: [
      ...indices.map((index) => line.lower[index]),
      ...reversedIndices.map((index) => line.upper[index]),
    ],
    mode: "lines",
    // A single interval has no area, so draw it as a thick line.
    line: { color: getThemeColor(line.colorName) + BAND_ALPHA, width: indices.length > 1 ? 0 : 8 },
    fill: "toself",
    fillcolor: getThemeColor(line.colorName) + BAND_ALPHA,
    hoverinfo: "skip",
  };
}
