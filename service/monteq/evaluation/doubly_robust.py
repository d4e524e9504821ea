"""The doubly robust estimator (Jiang and Li, 2016), for any policy and any control variate.

With ρ_t = π(A_t | S_t) / b(A_t | S_t), an episode's estimate is G_0 in the backward recursion
G_t = V̂(S_t) + ρ_t (R_t + γ G_{t+1} − Q̂(S_t, A_t)). It needs no Markov state, and is unbiased for
any Q̂ that does not depend on the episode. So Q̂ should be fitted on other folds.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Bools, Floats, Ints, ensure_c_array
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.evaluation.comparison_result import (
    REASON_NO_EPISODES,
    ComparisonResult,
    SelectedEstimate,
)
from monteq.evaluation.influence import RETURNS_ROW, InfluenceCovariance, LinearizedEstimate
from monteq.jit import compile_kernel
from monteq.statistics.evaluation_result import EvaluationResult
from monteq.statistics.importance_ratios import RatioStatistics
from monteq.statistics.intervals import RELATIVE_TOLERANCE, Interval, compute_value_bounds
from monteq.statistics.standard_errors import REASON_CONSTANT_RETURNS, REASON_HIGH_RATIO_VARIANCE

UNDERFLOW_THRESHOLD = 1e-150  # a smaller factor counts as 0, since denormal floats are slow
_EMPTY = np.empty(0)


class Segments(NamedTuple):
    """Consecutive segments of episodes. Segment i has the steps `offsets[i]:offsets[i + 1]`."""

    offsets: Ints
    is_episode_start: Bools
    is_joined: Bools  # the segment continues the previous one
    rewards: Floats
    discounts: Floats  # γ^duration of each step


class StepPredictions(NamedTuple):
    """A policy π and a control variate Q̂ at the logged steps."""

    probabilities: Floats  # by step: π(A_t | S_t)
    q: Floats  # by step: Q̂(S_t, A_t)
    values: Floats  # by step: V̂(S_t) = Σ_a π(a | S_t) Q̂(S_t, a)
    final_values: Floats  # by segment: V̂ of its final state, or 0 if it terminated
    is_cross_fitted: bool = False  # each fold scores a policy that was learned from the others


class ReturnStatistics(NamedTuple):
    """Of the logged returns. Terms are centred on `mean`, lest their covariances cancel."""

    mean: float
    episode_count: int  # at least 1
    bounds: Interval

    def compute_terms(self, segments: Segments, returns: Floats) -> Floats:
        return np.where(segments.is_episode_start, (returns - self.mean) / self.episode_count, 0.0)

    def build_estimate(self, row: int, value: float, weight: float = 1.0) -> LinearizedEstimate:
        """Allow for one more episode of this `weight`, with an extreme return."""
        fraction, (lowest, highest) = weight / self.episode_count, self.bounds
        value = value if lowest <= value <= highest else self.mean
        return LinearizedEstimate(
            row,
            self.mean,
            fraction * (value - lowest),
            fraction * (highest - value),
            degrees_of_freedom=self.episode_count - 1,
        )


class DoublyRobustEstimator:
    def __init__(self, statistics: ReturnStatistics) -> None:
        self._statistics = statistics
        self._moments = np.zeros(4)  # n, Σ ρ, Σ ρ², Σ ρ⁴ of the episodes' ratio products

    @property
    def ratios(self) -> RatioStatistics:
        return RatioStatistics.from_moments(*self._moments)

    def compute_terms(
        self, segments: Segments, predictions: StepPredictions, behavior_probabilities: Floats
    ) -> Floats:
        """Add `segments` to the ratio statistics, and return their influence terms."""
        returns, products = np.empty((2, len(segments.is_joined)))
        ratios = predictions.probabilities / behavior_probabilities
        q, values, final_values = map(_to_float_array, predictions[1:4])
        _sweep_backward(
            segments, _to_float_array(ratios), q, values, final_values, returns, products
        )
        products = products[segments.is_episode_start]
        squares = products * products
        self._moments += np.array([len(products), products.sum(), squares.sum(), squares @ squares])
        return self._statistics.compute_terms(segments, returns)

    def build_estimate(
        self, covariance: InfluenceCovariance, row: int, is_cross_fitted: bool = False
    ) -> LinearizedEstimate | None:
        """Return None if the ratios cannot support an interval."""
        ratios, statistics = self.ratios, self._statistics
        if not ratios.supports_standard_error():
            return None
        value = covariance.compute_estimate(LinearizedEstimate(row, statistics.mean)).value
        # Each fold also selects the policies that the others score. That correlates the folds'
        # scores, which at most doubles the variance that is due to the choice of policy.
        variances = covariance.compute_variance(row), covariance.compute_variance(row, RETURNS_ROW)
        return statistics.build_estimate(row, value, float(ratios.dominant_ratio))._replace(
            degrees_of_freedom=float(ratios.effective_sample_size) - 1,
            bias=ratios.missing_weight * statistics.bounds.width + RELATIVE_TOLERANCE * abs(value),
            extra_variance=min(variances) if is_cross_fitted else 0.0,
        )


def compute_returns(segments: Segments, final_values: Floats) -> Floats:
    """Compute the return from the start of each segment, through the segments joined to it."""
    returns, products = np.empty((2, len(segments.is_joined)))
    _sweep_backward(
        segments, _EMPTY, _EMPTY, _EMPTY, _to_float_array(final_values), returns, products
    )
    return returns


@np.errstate(all="ignore")
def compare_predictions(
    batch: Batch,
    gamma: float,
    candidates: Mapping[str, StepPredictions],
    logged_final_values: Floats | None = None,
) -> ComparisonResult:
    """Score policies on `batch` without reading its states. It must have probabilities.

    `logged_final_values` completes the truncated episodes of the behavior policy.
    """
    is_start = ~batch.continued if len(batch.continued) else np.ones(batch.episodes, bool)
    if not is_start.any():
        return ComparisonResult(
            dict.fromkeys(candidates, SelectedEstimate(reason=REASON_NO_EPISODES))
        )
    discounts = gamma ** (batch.durations if len(batch.durations) else np.ones(batch.steps))
    offsets, rewards = ensure_c_array(batch.offsets), _to_float_array(batch.rewards)
    segments = Segments(offsets, is_start, np.zeros_like(is_start), rewards, discounts)
    tails = np.zeros(batch.episodes) if logged_final_values is None else logged_final_values
    returns = compute_returns(segments, tails)
    observed = returns[is_start]
    statistics = ReturnStatistics(
        float(observed.mean()), len(observed), Interval(observed.min(), observed.max())
    )
    estimators = [DoublyRobustEstimator(statistics) for _ in candidates]
    terms = [statistics.compute_terms(segments, returns)] + [
        estimator.compute_terms(segments, predictions, batch.probabilities)
        for estimator, predictions in zip(estimators, candidates.values(), strict=True)
    ]
    covariance, selected = InfluenceCovariance(len(terms)), {}
    covariance.add_terms(np.stack(terms)[:, is_start])
    for row, (name, estimator) in enumerate(zip(candidates, estimators, strict=True), 1):
        estimate = estimator.build_estimate(covariance, row, candidates[name].is_cross_fitted)
        diagnostics = EvaluationResult(
            effective_sample_size=float(estimator.ratios.effective_sample_size),
            mean_weight=float(estimator.ratios.mean),
        )
        reason = None if estimate else REASON_HIGH_RATIO_VARIANCE
        selected[name] = SelectedEstimate(estimate, "doubly_robust", reason, True, diagnostics)

    is_terminated = batch.finals == FINAL_TERMINATED
    max_discount = 0.0 if batch.steps == is_terminated.sum() else float(discounts.max())
    has_intervals = bool(np.ptp(rewards) or statistics.bounds.width)
    return ComparisonResult(
        selected,
        covariance,
        len(observed),
        statistics.build_estimate(RETURNS_ROW, statistics.mean),
        compute_value_bounds(float(rewards.min()), float(rewards.max()), max_discount),
        [] if has_intervals else [REASON_CONSTANT_RETURNS],
        has_intervals,
        not is_terminated.any(),
    )


def _to_float_array(values: Floats) -> Floats:
    """Convert to one array type, so that Numba compiles the kernel only once."""
    return ensure_c_array(values.astype(np.float64, copy=False))


@compile_kernel
def _sweep_backward(
    segments: Segments,
    ratios: Floats,
    q: Floats,
    values: Floats,
    final_values: Floats,
    returns: Floats,
    products: Floats,
) -> None:
    """Write each segment's G_0 and its product of ratios. Without `ratios`, G is the return."""
    total, product, is_continued = 0.0, 1.0, False
    for segment in range(len(returns) - 1, -1, -1):
        if not is_continued:
            total, product = final_values[segment], 1.0
        for t in range(segments.offsets[segment + 1] - 1, segments.offsets[segment] - 1, -1):
            total = segments.rewards[t] + segments.discounts[t] * total
            if len(ratios):  # a ratio of 0 overrides later ratios, which may be infinite
                total = values[t] + (ratios[t] * (total - q[t]) if ratios[t] > 0 else 0.0)
                product = product * ratios[t] if min(product, ratios[t]) > 0 else 0.0
                product = product if product >= UNDERFLOW_THRESHOLD else 0.0
        returns[segment], products[segment] = total, product
        is_continued = segments.is_joined[segment]
