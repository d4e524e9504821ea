// The batch log section: a reward chart, the suggested exclusions, and a paginated batch table.

import { getJson, getLearnerPath } from "./api.js";
import { h, patchChildren } from "./dom.js";
import { EMPTY_CELL, formatCount, formatInteger, formatSentence, formatTime } from "./format.js";
import {
  buildLogFigure,
  formatBatchRange,
  formatRewardRange,
  renderLogLegend,
} from "./log-chart.js";
import { Plot } from "./plots.js";
import { SectionLoader } from "./polling.js";
import { renderBadge, renderCard, renderPager, renderTable } from "./widgets.js";

const PAGE_SIZE = 8;
const COLUMNS = [
  ["Batch"],
  ["Status"],
  ["Rewards", "number"],
  ["Episodes", "number"],
  ["Steps", "number"],
  ["Accepted"],
  ["Tag"],
];
const BADGE_CLASSES = { applied: "success", accepted: "warning", failed: "danger" };

export function createBatchesSection(learner) {
  const [legendContainer, exclusionContainer, body] = [h("div"), h("div"), h("div")];
  const plot = new Plot("The range of rewards over the whole log", goToPage);
  const sequenceInput = h("input", { type: "number", min: 1, class: "short" });
  sequenceInput.oninput = () =>
    sequenceInput.validity.valid && goToPage(Number(sequenceInput.value) || Infinity);
  const loader = new SectionLoader(fetchData, render);
  let topSequence = null; // sequence number of the top row; null follows the end of the log
  let acceptedCount = 0;

  // Sequence numbers have no gaps, so an offset from the start addresses a stable page.
  function fetchData() {
    const query = topSequence
      ? { offset: Math.max(topSequence - PAGE_SIZE, 0), limit: Math.min(topSequence, PAGE_SIZE) }
      : { order: "desc", limit: PAGE_SIZE };
    const path = getLearnerPath(learner.name);
    return Promise.all([getJson(`${path}/log`), getJson(`${path}/batches`, query)]);
  }

  function goToPage(sequence) {
    topSequence = sequence < acceptedCount ? sequence : null;
    loader.refresh();
  }

  function render([log, { batches }]) {
    batches.sort((a, b) => b.sequence - a.sequence);
    const [first, last] = [batches.at(-1).sequence, batches[0].sequence];
    const isOutlier = ({ sequence }) =>
      log.odd.some((odd) => odd.first <= sequence && sequence <= odd.last);
    plot.show((width) => buildLogFigure(log, width));
    patchChildren(legendContainer, renderLogLegend(log));
    patchChildren(exclusionContainer, log.exclude.length > 0 && renderExclusionNotice(log));
    patchChildren(
      body,
      renderTable(
        "Receipts",
        COLUMNS,
        batches.map((batch) => renderRow(batch, isOutlier(batch))),
      ),
      renderPager(
        `${formatBatchRange({ first, last })} of ${log.accepted}`,
        ["Latest", topSequence && (() => goToPage(Infinity))],
        ["Newer", topSequence && (() => goToPage(last + PAGE_SIZE))],
        ["Older", first > 1 && (() => goToPage(first - 1))],
        ...(log.exclude.length ? buildExclusionButtons(log.exclude, first, last) : []),
      ),
    );
  }

  function buildExclusionButtons(excludedRanges, first, last) {
    const earlier = excludedRanges.findLast(([start]) => start < first);
    const later = excludedRanges.find(([, end]) => end > last);
    const goToLater = () =>
      goToPage(Math.min(later[1], Math.max(later[0], last + 1) + PAGE_SIZE - 1));
    return [
      ["Later mark", later && goToLater],
      ["Earlier mark", earlier && (() => goToPage(Math.min(earlier[1], first - 1)))],
    ];
  }

  const controls = h("div", { class: "controls" }, h("label", {}, "Go to batch", sequenceInput));
  const element = renderCard(
    "batches",
    "Batches",
    controls,
    loader.notice,
    legendContainer,
    plot.element,
    exclusionContainer,
    body,
  );
  return {
    element,
    update(status) {
      acceptedCount = status.accepted;
      element.hidden = !acceptedCount;
      if (acceptedCount)
        loader.refreshIfChanged(`${status.version} ${acceptedCount} ${status.set_aside}`);
    },
  };
}

function renderExclusionNotice({ odd, failed, exclude }) {
  const countBatches = (ranges) =>
    ranges.reduce((sum, { first, last }) => sum + last - first + 1, 0);
  const findings = [
    odd.length > 0 &&
      `${formatCount(countBatches(odd), "batch has", "batches have")} rewards far from the rest`,
    failed.length > 0 && `${formatCount(countBatches(failed), "batch has", "batches have")} failed`,
  ].filter(Boolean);
  const excludeJson = JSON.stringify(exclude);
  // The Clipboard API exists only in a secure context (HTTPS or localhost).
  const copyButton =
    navigator.clipboard &&
    h("button", { onclick: () => navigator.clipboard.writeText(excludeJson) }, "Copy");
  return h(
    "div",
    { class: "notice exclusion" },
    h(
      "p",
      {},
      `${findings.join(", and ")}. If they are wrong, replay the log with this `,
      h("code", {}, "exclude"),
      ":",
    ),
    h("pre", {}, excludeJson),
    copyButton,
  );
}

function renderRow(batch, isOutlier) {
  const { sequence, status, reason, accepted_at: acceptedAt } = batch;
  const numericCells = [
    formatRewardRange(batch),
    formatInteger(batch.episodes),
    formatInteger(batch.steps),
  ];
  return h(
    "tr",
    { "data-key": sequence, class: isOutlier ? "outlier" : status },
    h("th", { scope: "row" }, sequence),
    h(
      "td",
      { class: reason && "wrapping reason" },
      renderBadge(BADGE_CLASSES[status], status === "accepted" ? "waiting" : status),
      isOutlier && [" ", renderBadge("warning", "odd")],
      reason && ` ${formatSentence(reason)}`,
    ),
    numericCells.map((text) => h("td", { class: "number" }, text)),
    h("td", {}, h("time", { datetime: acceptedAt }, formatTime(acceptedAt))),
    h("td", { class: "wrapping" }, batch.tag ?? EMPTY_CELL),
  );
}
