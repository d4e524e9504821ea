// A learner's name, settings, counts and warnings.

import { h } from "./dom.js";
import { formatCount, formatInteger, formatRelativeTime, formatSentence } from "./format.js";
import { renderNotice } from "./widgets.js";

const SETTING_LABELS = {
  epsilon: "ε =",
  epsilon_decay: "ε decay",
  step_size: "α =",
  recency: "recency",
  estimator: "estimator",
  visits: "visits",
  trace_decay: "λ =",
  half_life_steps: "half-life in steps",
};

export function renderSummary(learner, mdp) {
  const settings = [
    hasAverageReward(learner) ? "average reward" : `γ = ${learner.gamma}`,
    ...Object.entries(SETTING_LABELS).map(
      ([name, label]) => learner[name] && `${label} ${learner[name]}`,
    ),
    learner.baseline && "from a baseline",
  ]
    .filter(Boolean)
    .map((setting) => ` · ${setting}`);
  const statistics = [
    ["Episodes", formatInteger(learner.episodes)],
    ["Steps", formatInteger(learner.steps)],
    ["Backlog", learner.backlog_steps ? formatCount(learner.backlog_steps, "step") : "none"],
    ["Last batch", formatRelativeTime(learner.last_accepted_at)],
    [
      "Failed batches",
      formatInteger(learner.failed_batches),
      learner.failed_batches > 0 && "danger",
    ],
  ];
  const skippedWarning =
    learner.skipped_episodes > 0 &&
    `${formatCount(learner.skipped_episodes, "episode")} went unused: cut off in a state with no value yet`;
  return [
    h(
      "div",
      {},
      h("h1", {}, learner.name),
      h("p", { class: "muted" }, h("code", {}, learner.algorithm), ` on ${mdp.name}`, settings),
    ),
    h(
      "dl",
      { class: "statistics" },
      statistics.map(([title, text, className]) =>
        h("div", { class: className }, h("dt", {}, title), h("dd", {}, text)),
      ),
    ),
    [...learner.warnings, skippedWarning]
      .filter(Boolean)
      .map((warning) => renderNotice(formatSentence(warning))),
  ];
}

export const hasAverageReward = ({ gamma }) => gamma == null;

/** Explain why the learner has no estimates, or return null if it has some. */
export function getEmptyStateMessage(learner) {
  const { episodes, steps, skipped_episodes: skippedCount, failed_batches: failedCount } = learner;
  if (steps > 0 && !(skippedCount > 0 && skippedCount >= episodes)) return null;
  const pendingCount = learner.accepted - learner.version;
  const causes = [
    pendingCount > 0 &&
      `${formatCount(pendingCount, "batch is", "batches are")} waiting${learner.set_aside ? "" : " for a worker"}`,
    failedCount > 0 && `${formatCount(failedCount, "batch has", "batches have")} failed`,
    skippedCount > 0 && `${formatCount(skippedCount, "episode")} went unused`,
  ].filter(Boolean);
  return causes.length ? `Nothing is learned yet: ${causes.join(", and ")}.` : "No episodes yet.";
}
