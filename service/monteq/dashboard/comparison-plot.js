// Confidence intervals of the paired differences, which determine the verdicts.

import { formatWithInterval } from "./format.js";
import { abbreviateLabels } from "./labels.js";
import { buildAxis, escapeHtml, formatHoverText, getThemeColor, padRange } from "./plots.js";
import { computeExtent } from "./scales.js";

const VERDICT_COLORS = { better: "success", worse: "danger", undecided: "muted" };

export function buildComparisonFigure(candidates, width) {
  const data = candidates.map((score, index) => {
    const { name, verdict, difference, difference_lower: lower, difference_upper: upper } = score;
    const color = getThemeColor(VERDICT_COLORS[verdict]);
    const isBounded = lower !== null && upper !== null;
    return {
      name,
      x: [difference],
      y: [index],
      mode: "markers",
      marker: { color, size: 10, symbol: isBounded ? "circle" : "circle-open" },
      error_x: {
        visible: isBounded,
        array: [upper - difference],
        arrayminus: [difference - lower],
        color,
        width: 5,
      },
      hoverinfo: "text",
      hovertext: formatHoverText(name, verdict, formatWithInterval(difference, lower, upper)),
    };
  });
  const bounds = candidates.flatMap((score) => [
    score.difference,
    score.difference_lower,
    score.difference_upper,
  ]);
  const names = abbreviateLabels(
    candidates.map(({ name }) => name),
    width < 500 ? 14 : 40,
  );
  const layout = {
    xaxis: buildAxis("gain over the logged policy", {
      range: padRange(computeExtent([0, ...bounds])),
      zeroline: true,
      zerolinecolor: getThemeColor("text"),
    }),
    yaxis: buildAxis("", {
      range: [candidates.length - 0.5, -0.5],
      tickvals: [...names.keys()],
      ticktext: names.map(escapeHtml),
      ticklabelstandoff: 8,
      showgrid: false,
    }),
  };
  return { data, layout };
}
