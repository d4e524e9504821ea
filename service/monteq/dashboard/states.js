// Converts `/choices` to one record per state. Actions are represented by their indices.

import { getJson, getLearnerPath } from "./api.js";

/** Fetch one page of `/choices`. `withheldReason` is set if the state values are withheld. */
export async function fetchStates(learner, mdp, query) {
  const path = getLearnerPath(learner.name);
  const [page, evaluation] = await Promise.all([
    getJson(`${path}/choices`, query),
    learner.evaluates ? getJson(`${path}/evaluation`) : null,
  ]);
  // If the policy's value is withheld, withhold its state values too.
  const withheldReason = evaluation && !hasValue(evaluation) ? evaluation.reason : null;
  const actionIndices = new Map(
    page.actions.map((action, index) => [JSON.stringify(action), index]),
  );
  const getActionIndex = (action) => actionIndices.get(JSON.stringify(action)) ?? null;
  const states = page.states.map((rawState, row) => {
    const [greedyAction, baseline] = [
      getActionIndex(page.greedy[row]),
      getActionIndex(page.baseline?.[row]),
    ];
    return {
      rawState,
      index: page.places[row],
      greedyAction,
      baseline,
      deviatesFromBaseline: baseline !== null && baseline !== greedyAction,
      settled: page.settled[row],
      rivals: page.rivals[row],
      legal: page.legal[row],
      value: withheldReason ? null : page.values[row],
      error: page.value_errors[row],
      visits: page.state_visits[row],
      q: page.q[row],
      standardErrors: page.q_errors[row],
      pairVisits: page.visits[row],
    };
  });
  const { matches, next_offset: nextOffset, reason } = page;
  return {
    states,
    actions: formatActionNames(page.actions, mdp),
    matches,
    nextOffset,
    reason,
    withheldReason,
  };
}

export const hasValue = ({ value, reward_rate: rate }) => value !== null || rate !== null;

function formatActionNames(actions, { display, displaySpaces }) {
  const getParts = (action, index) =>
    display?.actions ? displaySpaces.actions.formatLabel(index) : [action].flat();
  return actions.map((action, index) => getParts(action, index).join(", "));
}

/** Return action indices by descending Q, with the greedy action first and untried ones last. */
export function rankActions({ q, greedyAction }) {
  const getScore = (action) =>
    action === greedyAction ? Number.MAX_VALUE : (q[action] ?? -Number.MAX_VALUE);
  return [...q.keys()].sort((a, b) => getScore(b) - getScore(a));
}
