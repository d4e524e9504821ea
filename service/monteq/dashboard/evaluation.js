// Renders an `/evaluation` response as text.

import { h } from "./dom.js";
import {
  formatCount,
  formatInteger,
  formatIntervalParts,
  formatNumber,
  formatPercent,
  formatRounded,
  formatSentence,
  formatWithInterval,
} from "./format.js";
import { isClose } from "./scales.js";
import { hasValue } from "./states.js";
import { hasAverageReward } from "./summary.js";
import { renderNotice } from "./widgets.js";

const MIN_HEADLINE_EPISODES = 30; // minimum sample size for a mean return in the headline
const RECENT_EPISODE_FRACTION = 0.1; // the headline averages this latest fraction of episodes

export function renderEvaluation(learner, evaluation, history) {
  if (learner.algorithm === "fitted_q") return renderNetworkEvaluation(learner, evaluation);
  const { evaluates } = learner;
  const isRate = hasAverageReward(learner);
  const rate = [evaluation.reward_rate, evaluation.reward_rate_lower, evaluation.reward_rate_upper];
  const estimate = isRate ? rate : [evaluation.value, evaluation.lower, evaluation.upper];
  const hasInterval = !estimate.includes(null);
  const policy = evaluates ? "the policy" : "the greedy policy";
  const caption = `${policy}'s ${isRate ? "reward per unit of time" : "value"}`;
  const reason = evaluation.reason ? formatSentence(evaluation.reason) : "";
  const renderParagraph = (...texts) => h("p", {}, texts);
  const renderMutedParagraph = (...texts) => h("p", { class: "muted" }, texts);
  return [
    hasInterval
      ? renderEstimateHeadline(estimate, caption)
      : renderFallbackHeadline(learner, evaluation, history, caption),
    evaluates && renderNotice(reason),
    renderParagraph(
      !hasInterval &&
        estimate[0] !== null &&
        `The estimate so far, ${formatNumber(estimate[0])}, has no interval: do not rely on it.`,
    ),
    renderParagraph(hasInterval && !evaluates && describeHeadroom(evaluation, estimate)),
    renderParagraph(
      !isRate && rate[0] !== null && `Reward per unit of time: ${formatWithInterval(...rate)}.`,
    ),
    renderParagraph(describeExactValue(evaluation, !hasInterval && !evaluates)),
    !isRate &&
      (evaluates ? renderParagraph : renderMutedParagraph)(
        describeLoggedValue(evaluation, evaluates),
      ),
    evaluates
      ? renderDiagnostics(evaluation)
      : renderMutedParagraph(
          reason && !hasValue(evaluation) && "The greedy policy's value is not estimated. ",
          reason,
        ),
  ];
}

/** The headline is the score, or the reward rate of an endless run. */
function renderNetworkEvaluation(learner, evaluation) {
  const getEstimate = (name) => ["", "_lower", "_upper"].map((end) => evaluation[name + end]);
  const isRate = hasAverageReward(learner) || evaluation.reward_rate !== null;
  const estimate = getEstimate(isRate ? "reward_rate" : "score");
  const caption = `the served policy's ${isRate ? "reward per unit of time" : "score per episode"}`;
  const { value, lower, upper, episode_length: length, evaluated_episodes: count } = evaluation;
  const rows = [
    !isRate && value !== null && ["Discounted value", formatWithInterval(value, lower, upper)],
    length !== null && ["Episode length", formatWithInterval(...getEstimate("episode_length"))],
    count > 0 && [isRate ? "Segments measured" : "Episodes measured", formatInteger(count)],
  ];
  const valueText = estimate[0] === null ? "Not known" : formatNumber(estimate[0]);
  return [
    estimate.includes(null)
      ? renderHeadline(valueText, caption)
      : renderEstimateHeadline(estimate, caption),
    renderDefinitions(rows),
    h("p", {}, describeExactValue(evaluation, false)),
    h("p", {}, describeLoggedValue(evaluation, true)),
    h("p", { class: "muted" }, evaluation.reason && formatSentence(evaluation.reason)),
  ];
}

function renderEstimateHeadline(estimate, caption) {
  const [valueText, interval] = formatIntervalParts(...estimate);
  return renderHeadline(valueText, [caption, h("br"), `95% interval: ${interval}`]);
}

/** Render the headline when there is no estimate with an interval. */
function renderFallbackHeadline(learner, evaluation, history, caption) {
  if (learner.evaluates)
    return renderHeadline(hasValue(evaluation) ? "Not known" : "Withheld", caption);
  if (evaluation.exact_value !== null) {
    return renderHeadline(
      formatNumber(evaluation.exact_value),
      `${caption}, by the known dynamics`,
    );
  }
  const { episodes, mean } = computeRecentMeanReturn(history);
  if (episodes < MIN_HEADLINE_EPISODES || hasAverageReward(learner))
    return renderHeadline("Too early", `to tell ${caption}`);
  return renderHeadline(
    formatNumber(mean),
    `the mean return of the latest ${formatInteger(episodes)} episodes, exploration included`,
  );
}

function computeRecentMeanReturn({ episodes: cumulativeEpisodes, mean_returns: means }) {
  const targetEpisodes = Math.max(
    MIN_HEADLINE_EPISODES,
    RECENT_EPISODE_FRACTION * cumulativeEpisodes.at(-1),
  );
  let [episodes, sum] = [0, 0];
  for (
    let index = cumulativeEpisodes.length - 1;
    index >= 0 && episodes < targetEpisodes;
    index--
  ) {
    const pointEpisodes = cumulativeEpisodes[index] - (cumulativeEpisodes[index - 1] ?? 0);
    [episodes, sum] = [episodes + pointEpisodes, sum + pointEpisodes * means[index]];
  }
  return { episodes, mean: sum / episodes };
}

function describeHeadroom({ headroom }, [value]) {
  if (headroom === null) return "There is no bound yet on what more learning could add.";
  if (isClose(value, value + headroom))
    return "More learning can add nothing, with 95% confidence.";
  return `More learning could add at most ${formatRounded(headroom, headroom)}, with 95% confidence.`;
}

function describeExactValue({ exact_value: exact, optimal_value: optimum }, isInHeadline) {
  const exactText =
    exact === null || isInHeadline ? "" : `By the known dynamics it is ${formatNumber(exact)}. `;
  if (optimum === null) return exactText;
  if (exact === null) return `The optimum is ${formatNumber(optimum)}.`;
  if (isClose(exact, optimum)) return `${exactText}That is the optimum: no policy does better.`;
  return `${exactText}That is ${formatNumber(optimum - exact)} short of the optimum, ${formatNumber(optimum)}.`;
}

function describeLoggedValue(evaluation, evaluates) {
  const { episodes, value, logged_value: logged, difference, verdict } = evaluation;
  if (logged === null) return "";
  const average = `As played, ${formatCount(episodes, "episode")} ${episodes === 1 ? "returned" : "averaged"} ${formatNumber(logged)}`;
  if (!evaluates) return `${average}, exploration included.`;
  if (difference === null || isClose(value, logged)) return `${average}.`;
  const differenceText = formatWithInterval(
    difference,
    evaluation.difference_lower,
    evaluation.difference_upper,
  );
  const finding =
    !verdict || verdict === "undecided"
      ? "The log cannot tell whether this policy does better"
      : `This policy does ${verdict}, by more than chance explains`;
  return `${average}. ${finding}: the difference is ${differenceText}.`;
}

function renderDiagnostics({
  episodes,
  effective_sample_size: size,
  mean_weight: weight,
  coverage,
}) {
  const rows = [
    size !== null && ["Effective episodes", `${formatInteger(size)} of ${formatInteger(episodes)}`],
    weight !== null && ["Mean weight (should be 1)", formatRounded(weight, 0.1)],
    coverage !== null && ["Policy's actions seen in the log", formatPercent(coverage)],
  ];
  return renderDefinitions(rows);
}

function renderDefinitions(rows) {
  const renderRow = ([title, valueText]) =>
    h("div", {}, h("dt", {}, title), h("dd", {}, valueText));
  return h("dl", { class: "diagnostics" }, rows.filter(Boolean).map(renderRow));
}

const renderHeadline = (valueText, caption) =>
  h(
    "p",
    { class: "headline" },
    h("strong", {}, valueText),
    " ",
    h("span", { class: "muted" }, caption),
  );
