"""Checks that a log supports a policy, and that its model fits it. No interval shows these."""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms.episodes import as_nonnegative_index
from monteq.core.arrays import Floats
from monteq.core.spaces import Space
from monteq.errors import format_value
from monteq.evaluation.direct_method import DirectMethod, compute_td_error
from monteq.evaluation.doubly_robust import UNDERFLOW_THRESHOLD
from monteq.evaluation.empirical_mdp import BellmanEquation
from monteq.evaluation.step_arrays import StepArrays
from monteq.evaluation.transition_counts import FoldTransitionCounts
from monteq.jit import compile_kernel
from monteq.statistics.log_diagnostics import SupportLimits

_MAX_MISFIT_Z_SCORE = 3.5
_MIN_PERIOD_AUTOCORRELATION = 0.5  # 0.8 after one change halfway, and about 0 for short cycles
_MAX_PERIOD_VARIANCE_FRACTION = 0.75  # if periods explain more, the log is sorted by reward


class Support(NamedTuple):
    coverage: float  # the policy's probability of logged actions, averaged over the logged states
    bias: float  # a bound on the effect of substituting other actions for the unsupported ones
    reason: str | None  # why the model gives no value
    is_violated: bool  # the gap exceeds chance, so no estimator gives a value


def check_support(direct: DirectMethod, state_space: Space) -> Support:
    """Measure how often the policy reaches a state and action that the log does not have."""
    model, solution, counts = direct.model, direct.solution, direct.model.counts
    equation, has_steps = solution.equations[0], model.state_visits > 0
    by_state = equation.occupancy.sum(axis=1) * solution.unsupported_probability
    for gains in solution.equations[1:]:
        by_state += gains.occupancy.sum(axis=1) * solution.unsupported_probability
    total = float(by_state.sum())
    scale = max(float(direct.occupancy.sum()), total) if counts.is_average_reward else 1.0
    limits = SupportLimits.from_visits(
        model.visits, counts.statistics.episode_count, counts.is_average_reward
    )
    reason = None
    if total > limits.max_occupancy * scale:
        worst = by_state.argmax()
        state = format_value(state_space.decode(counts.states[[worst]])[0])
        amount = (
            f"{total / scale:.0%} of its steps"
            if counts.is_average_reward
            else f"{total:.2g} steps an episode"
        )
        reason = f"the policy leaves the data in {amount}, mostly in state {state}, " + (
            "where it takes an action that the log never shows. Log with a policy that covers it"
            if has_steps[worst]
            else "in which the log has no action. If episodes end there, mark them as terminated"
        )

    # Pairs that are missing by chance resemble the log's rare pairs, so they differ from their
    # substitutes by a typical advantage. Any other may differ by the whole span of values.
    by_chance = min(float(by_state[has_steps].sum()), limits.missing_mass * scale)
    advantages = (equation.q - equation.values[:-1, None])[model.visits > 0]
    span = direct.value_span + sum(direct.compute_deviation_bounds())
    typical = math.sqrt(np.mean(np.nan_to_num(advantages) ** 2))
    return Support(
        1 - float(np.average(solution.unsupported_probability, weights=model.state_visits)),
        by_chance * typical + (total - by_chance) * span,
        reason,
        total > limits.max_by_chance * scale,
    )


class ModelFitTest:
    """Tests whether the model reproduces the logged returns, under any behavior policy.

    A return is its start state's value, plus the discounted advantages of its actions, plus the
    discounted TD errors. A behavior policy that changes over time affects only the advantages. In
    a Markov task the TD errors are martingale differences, so their discounted sum has mean 0.
    """

    def __init__(self, behavior: DirectMethod) -> None:
        self._model, self._equation = behavior.model, behavior.solution.equations[0]
        self._is_needed = self._model.counts.gamma < 1 and not self._model.counts.is_single_step
        # By pair, with w the cumulative discount: Σ w, Σ w δ, Σ δ², Σ w δ² and Σ w² δ².
        self._sums = np.zeros((*self._model.visits.shape, 5 * self._is_needed))

    def add_steps(self, steps: StepArrays) -> None:
        if self._is_needed:
            _accumulate_discounted_errors(steps, self._equation, self._sums)

    def compute_misfit(self) -> float:
        """Return the mean return minus the model's prediction, or 0 if chance explains that."""
        if not self._is_needed:
            return 0.0
        weights, errors, squares, weighted, doubly_weighted = np.moveaxis(self._sums, 2, 0)
        visits = self._model.visits
        means = weights / np.maximum(visits, 1)
        variances = doubly_weighted - 2 * means * weighted + means**2 * squares
        variance = (variances * visits / np.maximum(visits - 1, 1)).sum()
        if not errors.sum() ** 2 > _MAX_MISFIT_Z_SCORE**2 * variance:
            return 0.0
        return float(errors.sum()) / max(self._model.counts.statistics.episode_count, 1)


@compile_kernel
def _accumulate_discounted_errors(
    steps: StepArrays, equation: BellmanEquation, sums: Floats
) -> None:
    segments, weight = steps.segments, 1.0
    for segment, is_joined in enumerate(segments.is_joined):
        if not is_joined:
            weight = 1.0 if segments.is_episode_start[segment] else 0.0
        for t in range(segments.offsets[segment], segments.offsets[segment + 1]):
            error = compute_td_error(steps, t, equation)
            row = sums[as_nonnegative_index(steps.states[t]), steps.actions[t]]
            row[0] += weight
            row[1] += weight * error
            row[2] += error * error
            row[3] += weight * error * error
            row[4] += (weight * error) ** 2
            weight = weight * segments.discounts[t] if weight > UNDERFLOW_THRESHOLD else 0.0


class RewardTrend(NamedTuple):
    is_persistent: bool  # the mean reward changes over the log, and does not just oscillate
    is_sorted: bool  # the order follows the rewards, so it is not the order in time


def detect_reward_trend(counts: FoldTransitionCounts) -> RewardTrend:
    sizes, sums, squares = counts.period_rewards[:, counts.period_rewards[0] > 0]
    mean = sums.sum() / sizes.sum()
    deviations = sums / sizes - mean
    between, total = sizes @ deviations**2, squares.sum() - sizes.sum() * mean**2
    autocorrelation = deviations[1:] @ deviations[:-1] / (deviations @ deviations)
    return RewardTrend(
        bool(autocorrelation > _MIN_PERIOD_AUTOCORRELATION),
        bool(between > _MAX_PERIOD_VARIANCE_FRACTION * total),
    )
