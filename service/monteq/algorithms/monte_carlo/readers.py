"""Reading policies and values from the cells of a Monte Carlo learner."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from monteq.algorithms import policies
from monteq.algorithms.monte_carlo.cells import (
    EXPONENT,
    VISITS,
    C,
    compute_state_value,
    get_estimate,
)
from monteq.algorithms.monte_carlo.config import SweepConfig
from monteq.algorithms.monte_carlo.diagnostics import CoverageDiagnosis
from monteq.algorithms.monte_carlo.standard_errors import SummaryStatistics, compute_standard_errors
from monteq.algorithms.readers import ValueEstimates
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_function
from monteq.statistics.standard_errors import join_reasons


@dataclass
class MonteCarloReader:
    cells: Floats
    illegal: Bools
    summary: SummaryStatistics
    get_diagnosis: Callable[[], CoverageDiagnosis]

    @property
    def _action_count(self) -> int:
        return int(self.illegal.shape[1] - 1)

    def get_preferences(self, states: Ints) -> Floats:
        return _gather_q_values(self.cells, states, self._action_count)

    def get_state_visits(self, states: Ints) -> Floats:
        visits: Floats = self.cells[states, : self._action_count, VISITS].sum(axis=1)
        return visits

    def compute_behavior_policy(self, states: Ints, illegal: Bools) -> Floats:
        return policies.compute_epsilon_greedy_policy(
            self.get_preferences(states), illegal, np.zeros(len(states)), True
        )

    def compute_action_values(self, states: Ints) -> ValueEstimates:
        cells = self.cells[states, : self._action_count]
        return self._attach_standard_errors(states, self.get_preferences(states), cells)

    def compute_state_values(self, states: Ints) -> ValueEstimates:
        config = self.summary.config
        values = _compute_state_values(self.cells, self.illegal, states, config)
        if config.is_prediction:
            return self._attach_standard_errors(states, values, self.cells[states, -1])
        q = self.compute_action_values(states)
        illegal, visits = self.illegal[states, :-1], q.visits.sum(axis=1)
        epsilons = policies.decay_epsilons(
            config.epsilon, config.epsilon_decay, visits.astype(float)
        )
        greedy = policies.make_deterministic_policy(
            policies.select_greedy_actions(q.values, illegal), illegal
        )
        uniform = ~illegal / (~illegal).sum(axis=1, keepdims=True)
        probabilities = (greedy + epsilons[:, None] * (uniform - greedy)) * ~np.isnan(q.values)
        weighted_errors = np.where(probabilities > 0, probabilities * q.standard_errors, 0)
        with np.errstate(all="ignore"):
            errors = np.sqrt((weighted_errors**2).sum(axis=1)) / probabilities.sum(axis=1)
        return ValueEstimates(values, errors, visits, q.reason)

    def get_cumulative_weights(self, states: Ints) -> tuple[Floats, Floats]:
        cells = self.cells[states, : self._action_count]
        factors = np.where(cells[..., VISITS] > 0, cells[..., C], np.nan)
        if not self.summary.config.uses_ratios:
            return factors, np.log(factors)
        exponents = cells[..., EXPONENT]
        with np.errstate(all="ignore"):
            weights = np.ldexp(factors, exponents.clip(-4000, 4000).astype(np.int32))
        is_representable = np.isfinite(weights) & (weights >= np.finfo(float).tiny)
        return np.where(is_representable, weights, np.nan), np.log(factors) + exponents * np.log(2)

    def _attach_standard_errors(
        self, states: Ints, values: Floats, cells: Floats
    ) -> ValueEstimates:
        visits, diagnosis = cells[..., VISITS].astype(np.int64), self.get_diagnosis()
        coverage_reason = None
        if diagnosis.reason:
            is_unreliable = ~diagnosis.find_reliable_cells(states, cells) & (visits > 0)
            if is_unreliable.any():
                coverage_reason, values = diagnosis.reason, np.where(is_unreliable, np.nan, values)
                cells = np.where(is_unreliable[..., None], 0, cells)
        errors, error_reason = compute_standard_errors(cells, self.summary)
        return ValueEstimates(values, errors, visits, join_reasons(coverage_reason, error_reason))


@compile_function
def _gather_q_values(cells: Floats, states: Ints, action_count: int) -> Floats:
    values = np.empty((len(states), action_count))
    for row, state in enumerate(states):
        for action in range(action_count):
            values[row, action] = get_estimate(cells[state, action])
    return values


@compile_function
def _compute_state_values(
    cells: Floats, illegal: Bools, states: Ints, config: SweepConfig
) -> Floats:
    values = np.empty(len(states))
    for row, state in enumerate(states):
        values[row] = compute_state_value(cells[state], illegal[state], config)
    return values
