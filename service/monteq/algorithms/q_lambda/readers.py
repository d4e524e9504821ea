"""Reading policies and values from the cells of an `mc_control` learner."""

from dataclasses import dataclass

import numpy as np

from monteq.algorithms import policies, totals
from monteq.algorithms.q_lambda import task_statistics
from monteq.algorithms.q_lambda.backups import find_max_q_action, select_greedy_action
from monteq.algorithms.q_lambda.cells import (
    LAST_REGIME_INDEX,
    OUTCOME,
    REGIME_VISITS,
    REMAINING_STEPS,
    STOCHASTIC,
    TERMINAL,
    VARIANCE,
    VISITS,
    C,
    Q,
)
from monteq.algorithms.q_lambda.constants import MIN_TERMINAL_SAMPLES, RULE_OF_THREE
from monteq.algorithms.q_lambda.exploration import apply_policy_prior, compute_exploration_policy
from monteq.algorithms.readers import ValueEstimates
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_function
from monteq.statistics.intervals import compute_value_bounds

NO_STANDARD_ERROR_REASON = (
    "mc_control has no standard error for a bootstrapped value, only for an action that has "
    "terminated the episode in each of many visits: empirical_model gives them all"
)
SORTED_FILE_REASON = (
    "the batches of an unordered file have different rewards, so bootstrapped values may depend "
    "on its row order: import it with --time, with a larger --batch-steps, or into empirical_model"
)


@dataclass
class QLambdaReader:
    algorithm: TabularAlgorithm
    cells: Floats
    summary: Floats

    def get_preferences(self, states: Ints) -> Floats:
        variance = self.summary[task_statistics.TARGET_VARIANCE]
        gamma = self.algorithm.spec.discount
        return _compute_preferences(self.cells, self.algorithm.illegal, states, variance, gamma)

    def get_state_visits(self, states: Ints) -> Floats:
        visits: Floats = self.cells[states, :, VISITS].sum(axis=1)
        return visits

    def compute_behavior_policy(self, states: Ints, illegal: Bools) -> Floats:
        policy = compute_exploration_policy(self.cells, self.summary, states, illegal)
        if self.algorithm.input_policy is None:
            return policy
        initial_policy = self.algorithm.given_probabilities[states]
        return apply_policy_prior(policy, initial_policy, self.get_state_visits(states))

    @np.errstate(all="ignore")
    def compute_action_values(self, states: Ints) -> ValueEstimates:
        """Return Q plus the mean greedy TD error per remaining step, within the rewards' bounds."""
        cells, summary = self.cells[states], self.summary
        visits, counts = cells[..., VISITS], cells[..., C]
        correction = summary[task_statistics.GREEDY_TD_ERROR] * (cells[..., REMAINING_STEPS] - 1)
        # It is a mean over recent steps, and so is biased if those are no fair sample.
        q = cells[..., Q] + (0 if summary[task_statistics.AVERAGES_REWARDS] else correction)
        min_reward, max_reward = summary[[task_statistics.MIN_REWARD, task_statistics.MAX_REWARD]]
        bounds = compute_value_bounds(min_reward, max_reward, summary[task_statistics.MAX_DISCOUNT])
        q = np.where((visits > 0) & np.isfinite(q), q.clip(*bounds), np.nan)

        is_bandit = self.algorithm.totals[totals.STEPS] == self.algorithm.totals[totals.EPISODES]
        min_errors = RULE_OF_THREE * summary[task_statistics.MAX_TERMINAL_RESIDUAL] / counts
        errors = np.maximum(np.sqrt(cells[..., VARIANCE] / counts), min_errors)
        has_error = (
            (cells[..., OUTCOME] == TERMINAL)
            & (cells[..., REGIME_VISITS] >= (2 if is_bandit else MIN_TERMINAL_SAMPLES))
            & (cells[..., LAST_REGIME_INDEX] == summary[task_statistics.REGIME_INDEX])
            & np.isfinite(errors)
        )
        # Only a one-step return has an error, and its standard deviation is at most half its range.
        errors = np.where(has_error, np.minimum(errors, (max_reward - min_reward) / 2), np.nan)
        reason = None
        if (visits[~has_error] > 0).any():
            is_stochastic = (cells[..., OUTCOME] == STOCHASTIC).any()
            is_sorted = is_stochastic and summary[task_statistics.HAS_SORTED_FILE]
            reason = SORTED_FILE_REASON if is_sorted else NO_STANDARD_ERROR_REASON
        return ValueEstimates(q, errors, visits.astype(np.int64), reason)

    def compute_state_values(self, states: Ints) -> ValueEstimates:
        q, illegal = self.compute_action_values(states), self.algorithm.illegal[states, :-1]
        greedy = policies.select_greedy_actions(self.get_preferences(states), illegal)
        values, errors = (
            np.where(greedy == policies.NO_ACTION, np.nan, table[np.arange(len(states)), greedy])
            for table in (q.values, q.standard_errors)
        )
        return ValueEstimates(values, errors, q.visits.sum(axis=1), q.reason)

    def get_cumulative_weights(self, states: Ints) -> tuple[Floats, Floats]:
        counts = self.cells[states, :, C]
        counts = np.where(counts > 0, counts, np.nan)
        return counts, np.log(counts)


@compile_function
def _compute_preferences(
    cells: Floats, illegal: Bools, states: Ints, pooled_variance: float, gamma: float
) -> Floats:
    """Return Q, with the winner of a tie-break raised just above the highest Q."""
    preferences = np.full((len(states), cells.shape[1]), np.nan)
    for index, state in enumerate(states):
        row = cells[state]
        for action in range(len(row)):
            if row[action, VISITS] > 0 and np.isfinite(row[action, Q]):
                preferences[index, action] = row[action, Q]
        best_action, best_q = find_max_q_action(row, illegal[state])
        greedy = select_greedy_action(row, illegal[state], best_action, pooled_variance, gamma)
        if greedy != best_action:
            preferences[index, greedy] = np.nextafter(best_q, np.inf)
    return preferences
