"""The direct method: a policy's value in the empirical MDP, with its influence terms.

With the TD error δ_t = R + γ V(S′) − Q(S, A) in the model, and ρ_t = π(A | S) / b(A | S):

- `model`: to first order, the value's error is Σ_t δ_t · occupancy(S, A) / visits(S, A).
- `reweighted_model` adds Σ_t δ_t · ρ_t · occupancy(S) / visits(S), whose mean is 0 unless the
  counts are confounded (double reinforcement learning; Kallus and Uehara, 2020).
"""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms.episodes import as_nonnegative_index
from monteq.core.arrays import Floats
from monteq.evaluation.empirical_mdp import BellmanEquation, EmpiricalMdp
from monteq.evaluation.influence import InfluenceCovariance, LinearizedEstimate
from monteq.evaluation.step_arrays import StepArrays
from monteq.jit import compile_inline, compile_kernel
from monteq.statistics.intervals import RELATIVE_TOLERANCE

MIN_REPEATS = 10  # repeated samples of pairs that are needed to estimate their variance
_REMAINING_BIAS_SAMPLES = 3
# Variation within a bin looks like noise but does not average out. This fraction of a return's
# standard deviation remains in the interval.
_DISCRETIZATION_BIAS_FRACTION = 0.3


class TdErrorStatistics(NamedTuple):
    """Of δ in the states that the policy visits, and of the reweighted model's weights w."""

    minimum: float = 0.0
    maximum: float = 0.0
    weight_squares: float = 0.0
    weight_fourths: float = 0.0


class DirectMethod:
    def __init__(self, model: EmpiricalMdp, policy: Floats, is_behavior: bool = False) -> None:
        """The behavior policy's choice of action is part of its noise, so its unit is the state."""
        self.model, self.solution = model, model.evaluate_policy(policy)
        self.occupancy = self.solution.equations[0].occupancy * (model.visits > 0)
        self._episode_count = max(model.counts.statistics.episode_count, 1)
        self._squared_errors = np.zeros(model.visits.shape)
        self._td_statistics = [TdErrorStatistics() for _ in self.solution.equations]
        sample_sizes = model.state_visits[:, None] if is_behavior else model.visits
        # Residuals from the mean of n samples are too small by √((n − 1) / n).
        correction = np.sqrt(sample_sizes / np.maximum(sample_sizes - 1, 1))
        self._kernel_inputs = []
        for equation in self.solution.equations:
            pair_weights = equation.occupancy / np.maximum(model.visits, 1) * correction
            state_weights = equation.occupancy.sum(axis=1) / np.maximum(model.state_visits, 1)
            if is_behavior:
                q = np.repeat(equation.values[:-1, None], policy.shape[1], axis=1)
                equation = equation._replace(q=q)
            self._kernel_inputs.append((equation, pair_weights, state_weights))

    def compute_terms(self, steps: StepArrays, ratios: Floats) -> Floats:
        """Return the model's influence terms and, given `ratios`, the reweighted model's."""
        segments, solution = steps.segments, self.solution
        deviations = solution.start_values[steps.states[segments.offsets[:-1]]] - solution.value
        start_terms = np.where(segments.is_episode_start, deviations / self._episode_count, 0.0)
        terms = np.tile(start_terms, (2 if len(ratios) else 1, 1))
        for index, inputs in enumerate(self._kernel_inputs):
            self._td_statistics[index] = _accumulate_td_errors(
                steps, *inputs, ratios, terms, self._squared_errors, self._td_statistics[index]
            )
        return terms

    @property
    def repeat_count(self) -> float:
        """The degrees of freedom of the TD errors, in the states that the policy visits."""
        return float(np.maximum(self.model.visits - 1, 0)[self.occupancy.any(axis=1)].sum())

    @property
    def pooled_variance(self) -> float:
        return float(self._squared_errors.sum()) / max(self.repeat_count, 1)

    @property
    def pair_variances(self) -> Floats:
        visits = self.model.visits
        sample_variances = self._squared_errors / np.maximum(visits - 1, 1)
        return np.where(visits > 1, sample_variances, self.pooled_variance)

    @property
    def state_variances(self) -> Floats:
        """Pooled over each state's actions."""
        repeats = np.maximum(self.model.visits - 1, 0).sum(axis=1)
        return np.asarray(self._squared_errors.sum(axis=1) / np.maximum(repeats, 1))

    @property
    def value_span(self) -> float:
        q = self.solution.equations[0].q[self.model.visits > 0]
        return float(np.ptp(q[np.isfinite(q)])) if np.isfinite(q).any() else 0.0

    @property
    def is_noisy(self) -> bool:
        largest = max(max(-each.minimum, each.maximum) for each in self._td_statistics)
        return largest > RELATIVE_TOLERANCE * (abs(self.solution.value) + self.value_span)

    @property
    def effective_sample_size(self) -> float:
        """The number of on-policy steps that would estimate the value as precisely."""
        return _summarize_weights(self.occupancy, self.model.visits)[0]

    def compute_discretization_bias(self) -> float:
        if self.model.counts.is_average_reward or self.model.counts.is_single_step:
            return 0.0
        return _DISCRETIZATION_BIAS_FRACTION * math.sqrt(
            (self.occupancy * self.pair_variances).sum()
        )

    def compute_deviation_bounds(self) -> tuple[float, float]:
        """Bound how far one more step's outcome may lie below and above its expectation."""
        counts, statistics = self.model.counts, self._td_statistics[0]
        if counts.is_single_step and not counts.is_average_reward:
            (lowest, highest), value = counts.reward_range, self.solution.value
            return max(value - lowest, -statistics.minimum), max(
                highest - value, statistics.maximum
            )
        if self.is_noisy:
            return -statistics.minimum, statistics.maximum
        # No repeated pair has ever varied, so a different outcome is rare for every pair.
        mean_visits = self.effective_sample_size / max(self.occupancy.sum(), 1)
        deviation = counts.reward_range.width * min(mean_visits / (self.repeat_count + 1), 1)
        return deviation, deviation

    def build_estimate(self, row: int) -> LinearizedEstimate | None:
        """Return None if the value diverges. Call this after all steps have been added."""
        value, visits = self.solution.value, self.model.visits
        if math.isnan(value) or not self.occupancy.any():
            return None
        sample_size, weight = _summarize_weights(self.occupancy, visits)
        decrease, increase = (weight * bound for bound in self.compute_deviation_bounds())
        for gains in self.solution.equations[1:]:
            is_branching = np.isfinite(gains.q) & (self._squared_errors > 0)
            size, weight = _summarize_weights(gains.occupancy * is_branching, visits)
            decrease = max(decrease, -weight * self._td_statistics[1].minimum)
            increase = max(increase, weight * self._td_statistics[1].maximum)
            sample_size = min(sample_size, size or math.inf)
        singleton_variance = float((self.occupancy[visits == 1] ** 2).sum()) * self.pooled_variance
        bias = RELATIVE_TOLERANCE * abs(value)
        return LinearizedEstimate(
            row, value, decrease, increase, sample_size - 1, bias, singleton_variance
        )

    def build_reweighted_estimate(
        self, model: LinearizedEstimate, covariance: InfluenceCovariance
    ) -> LinearizedEstimate | None:
        _, _, squares, fourths = self._td_statistics[0]
        if not squares:
            return None
        weight = math.sqrt(fourths / squares)
        decrease, increase = (weight * bound for bound in self.compute_deviation_bounds())
        estimate = model._replace(row=model.row + 1, max_decrease=decrease, max_increase=increase)
        # Q is fitted on the same steps, so a state with n visits keeps O(1 / n) of the bias.
        remaining = np.minimum(
            _REMAINING_BIAS_SAMPLES / np.maximum(self.model.state_visits, 1), 0.5
        )
        fraction = float(np.average(remaining, weights=self.occupancy.sum(axis=1)))
        return estimate.shift(
            0, fraction * abs(covariance.compute_difference(estimate, model).value)
        )


def _summarize_weights(occupancy: Floats, visits: Floats) -> tuple[float, float]:
    """Return Kish's effective sample size, and a typical weight among the dominant steps."""
    weights = occupancy / np.maximum(visits, 1)
    if not (squares := float((occupancy * weights).sum())):
        return 0.0, 0.0
    return float(occupancy.sum()) ** 2 / squares, math.sqrt(
        (occupancy * weights**3).sum() / squares
    )


@compile_inline
def compute_td_error(steps: StepArrays, t: int, equation: BellmanEquation) -> float:
    state, action = as_nonnegative_index(steps.states[t]), as_nonnegative_index(steps.actions[t])
    reward = equation.reward_weight * steps.segments.rewards[t]
    next_value = equation.values[as_nonnegative_index(steps.next_states[t])]
    target = reward - equation.rates[state] * steps.durations[t]
    return float(target + steps.segments.discounts[t] * next_value - equation.q[state, action])


@compile_kernel
def _accumulate_td_errors(
    steps: StepArrays,
    equation: BellmanEquation,
    pair_weights: Floats,
    state_weights: Floats,
    ratios: Floats,
    terms: Floats,
    squared_errors: Floats,
    statistics: TdErrorStatistics,
) -> TdErrorStatistics:
    minimum, maximum, weight_squares, weight_fourths = statistics
    for t in range(len(steps.states)):
        state, error = as_nonnegative_index(steps.states[t]), compute_td_error(steps, t, equation)
        if state_weights[state] > 0 and error == error:  # NaN follows only actions of probability 0
            action = as_nonnegative_index(steps.actions[t])
            segment = as_nonnegative_index(steps.segment_indices[t])
            terms[0, segment] += pair_weights[state, action] * error
            squared_errors[state, action] += error * error
            minimum, maximum = min(minimum, error), max(maximum, error)
            if len(ratios):
                weight = state_weights[state] * ratios[t]
                terms[1, segment] += weight * error
                weight_squares += weight * weight
                weight_fourths += (weight * weight) ** 2
    return TdErrorStatistics(minimum, maximum, weight_squares, weight_fourths)
