"""The evaluation of a textbook prediction learner: its own running Monte Carlo estimate.

It comes from the cell that pools all start states, so it covers pruned batches and reads no log.
"""

import math

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.monte_carlo import extremes
from monteq.algorithms.monte_carlo.algorithm import MonteCarloAlgorithm
from monteq.algorithms.monte_carlo.cells import (
    FRACTION_SQUARES,
    RESIDUAL_SQUARES,
    TAIL_DISCOUNT,
    VISITS,
    get_estimate,
)
from monteq.algorithms.monte_carlo.config import (
    DISCOUNTING_AWARE_WEIGHTED,
    OFF_POLICY_PREDICTION,
    WEIGHTED,
)
from monteq.algorithms.monte_carlo.standard_errors import (
    SummaryStatistics,
    compute_standard_errors,
    get_ratio_statistics,
)
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.evaluation.comparison_result import REASON_UNINFORMATIVE
from monteq.statistics.evaluation_result import EvaluationResult
from monteq.statistics.importance_ratios import MIN_VARIANCE_SAMPLE_SIZE
from monteq.statistics.intervals import RELATIVE_TOLERANCE, Estimate, Interval, compute_value_bounds
from monteq.statistics.standard_errors import REASON_CONSTANT_RETURNS

# If truncated tails make up more of the returns, their mean cannot be compared with a value.
MAX_COMPARABLE_TAIL_FRACTION = 0.01

REASON_TRUNCATED_RETURNS = (
    "the logged returns lack their truncated tails, so the difference from them has no interval: "
    "use empirical_model"
)
REASON_OUT_OF_BOUNDS = (
    "the importance ratios are so uneven that the estimate lies outside the values that the "
    "logged rewards allow: log more episodes, or use a weighted estimator"
)


def has_running_estimate(algorithm: TabularAlgorithm) -> bool:
    return isinstance(algorithm, MonteCarloAlgorithm) and algorithm.spec.evaluates


def needs_log(algorithm: TabularAlgorithm) -> bool:
    """A running estimate needs the log only to complete truncated returns."""
    truncated_count, episode_count = algorithm.totals[[totals.TRUNCATED, totals.EPISODES]]
    has_tails = truncated_count > MAX_COMPARABLE_TAIL_FRACTION * episode_count
    return bool(not has_running_estimate(algorithm) or (algorithm.spec.bootstraps and has_tails))


@np.errstate(all="ignore")
def evaluate_start_value(
    algorithm: TabularAlgorithm, comparison_count: int = 1
) -> EvaluationResult:
    assert isinstance(algorithm, MonteCarloAlgorithm)
    reader = algorithm.create_reader()
    summary, diagnosis = reader.summary, reader.get_diagnosis()
    pooled, is_off_policy = summary.pooled_cell, summary.config.variant == OFF_POLICY_PREDICTION
    if not (get_ratio_statistics(pooled).episode_count if is_off_policy else pooled[VISITS]):
        return EvaluationResult(_explain_missing_samples(summary))
    result = EvaluationResult(
        effective_sample_size=1 / pooled[FRACTION_SQUARES], mean_weight=1, coverage=1
    )
    if is_off_policy:
        ratios = get_ratio_statistics(pooled)
        result = EvaluationResult(
            diagnosis.reason,
            effective_sample_size=float(ratios.effective_sample_size) if ratios.mean else 0.0,
            mean_weight=float(ratios.mean),
            coverage=diagnosis.coverage,
        )
    if result.reason:
        return result
    if pooled[VISITS] == 0:
        return result.drop_estimates("no episode so far has any weight under this policy")
    if math.isnan(value := get_estimate(pooled)):
        return result.drop_estimates("the estimate does not fit a float: use a weighted estimator")

    error, reason = compute_standard_errors(pooled, summary, for_interval=True)
    result = result._replace(value=value, standard_error=float(error), reason=reason)
    estimate = _build_estimate(summary, value, float(error))
    lowest, highest = summary.return_range
    bounds, interval = _compute_bounds(algorithm, summary, value), estimate.compute_interval()
    if not bounds.lower <= value <= bounds.upper:
        if reason or interval.clip(*bounds).width in (0, bounds.width):
            return result.drop_estimates(REASON_OUT_OF_BOUNDS)
        estimate = estimate._replace(value=bounds.clip_value(value))
        result = result._replace(value=estimate.value)
    if not reason and highest - lowest <= RELATIVE_TOLERANCE * abs(value):
        result = result._replace(reason=REASON_CONSTANT_RETURNS)
    elif not reason and interval.contains(bounds):
        result = result._replace(reason=REASON_UNINFORMATIVE)
    elif not reason:
        if pooled[VISITS] >= MIN_VARIANCE_SAMPLE_SIZE and lowest <= value <= highest:
            bounds = bounds.clip(lowest, highest)
        lower, upper = interval.clip(*bounds)
        result = result._replace(lower=lower, upper=upper)
    return _add_paired_difference(result, estimate, summary, comparison_count)


def _compute_bounds(
    algorithm: MonteCarloAlgorithm, summary: SummaryStatistics, value: float
) -> Interval:
    """Return the values that the rewards allow. If they were not recorded, use the returns."""
    is_recorded, lowest, highest = algorithm.reward_range.tolist()
    margin = RELATIVE_TOLERANCE * abs(value)
    if not is_recorded:
        lowest, highest = summary.return_range
        return Interval(min(lowest, value), max(highest, value))
    steps, episodes, truncated = summary.totals[[totals.STEPS, totals.EPISODES, totals.TRUNCATED]]
    max_discount = algorithm.spec.discount if steps > episodes or truncated else 0.0
    bounds = compute_value_bounds(lowest, highest, max_discount)
    # Durations under 1 allow larger returns than that.
    lower, upper = (
        min(bounds.lower, summary.return_range[0]),
        max(bounds.upper, summary.return_range[1]),
    )
    return Interval(min(lower, max(value, lower - margin)), max(upper, min(value, upper + margin)))


def _explain_missing_samples(summary: SummaryStatistics) -> str:
    if summary.totals[totals.SKIPPED]:
        return (
            "no episode has been learned from yet: all were truncated in states that had no value, "
            "which at a gamma of 1 leaves their returns unknown"
        )
    if summary.totals[totals.STEPS]:
        return "no episode has been learned from yet: all so far continue others"
    return "no episode has been learned from yet"


def _build_estimate(summary: SummaryStatistics, value: float, error: float) -> Estimate:
    """Bound the effect of one more episode by the dominant ratio and the largest influence seen."""
    config, pooled = summary.config, summary.pooled_cell
    lowest, highest = summary.return_range
    fraction, dominant_ratio = pooled[FRACTION_SQUARES], 1.0
    effective_size, bias = 1 / fraction, 0.0
    if config.variant == OFF_POLICY_PREDICTION:
        ratios = get_ratio_statistics(pooled)
        fraction = (1 + config.recency / 2) / float(ratios.episode_count)
        dominant_ratio = float(ratios.dominant_ratio)
        effective_size = min(effective_size, float(ratios.effective_sample_size))
        # Missing weight could have had any return. An unnormalized estimator counts it as 0.
        is_unnormalized = config.estimator not in (WEIGHTED, DISCOUNTING_AWARE_WEIGHTED)
        bias = ratios.missing_weight * max(highest - lowest, is_unnormalized * abs(value))
    low_weight, low_target, high_weight, high_target = summary.extremes[
        extremes.MIN_INFLUENCE_WEIGHT :
    ]
    max_decrease = max(dominant_ratio * (value - lowest), low_weight * (value - low_target))
    max_increase = max(dominant_ratio * (highest - value), high_weight * (high_target - value))
    return Estimate(
        value, error, fraction * max_decrease, fraction * max_increase, effective_size - 1, bias
    )


def _add_paired_difference(
    result: EvaluationResult, estimate: Estimate, summary: SummaryStatistics, comparison_count: int
) -> EvaluationResult:
    """Add the difference from the mean logged return, paired by episode."""
    config, pooled = summary.config, summary.pooled_cell
    episode_count, logged_mean = summary.totals[totals.EPISODES], summary.totals[totals.RETURN_MEAN]
    is_off_policy = config.variant == OFF_POLICY_PREDICTION
    tail_fraction = pooled[TAIL_DISCOUNT] + summary.totals[totals.SKIPPED] / episode_count
    if tail_fraction > MAX_COMPARABLE_TAIL_FRACTION:
        if is_off_policy:
            return result._replace(reason=result.reason or REASON_TRUNCATED_RETURNS)
        return result._replace(logged_value=estimate.value)  # the target is the behavior policy
    result = result._replace(logged_value=logged_mean, difference=estimate.value - logged_mean)
    if math.isnan(estimate.standard_error):
        return result
    if config.step_size:
        reason = "under a constant step_size the difference has no error bar"
        return result._replace(reason=result.reason or reason)
    variance = (
        pooled[RESIDUAL_SQUARES]
        + summary.totals[totals.RETURN_SQUARED_DEVIATIONS] / episode_count**2
        - 2 * summary.totals[totals.PAIRED_COVARIANCE] / episode_count
    )
    error = math.sqrt(max(variance, 0) * episode_count / (episode_count - 1))
    if tail_fraction * abs(estimate.value) > max(error, estimate.standard_error / 100) / 2:
        return result._replace(reason=result.reason or REASON_TRUNCATED_RETURNS)
    if not is_off_policy or result.reason:
        return result._replace(difference_standard_error=error)

    # An episode with a ratio above 1 moves the value more than the logged mean; below 1, less.
    high_ratio_factor = max(1 - 1 / float(get_ratio_statistics(pooled).dominant_ratio), 0)
    low_ratio_factor = max(1 - summary.extremes[extremes.MIN_RATIO], 0) / episode_count
    lowest, highest = summary.return_range
    difference = Estimate(
        result.difference,
        error,
        max_decrease=max(
            high_ratio_factor * estimate.max_decrease, low_ratio_factor * (highest - logged_mean)
        ),
        max_increase=max(
            high_ratio_factor * estimate.max_increase, low_ratio_factor * (logged_mean - lowest)
        ),
        degrees_of_freedom=estimate.degrees_of_freedom,
        bias=estimate.bias + (tail_fraction + RELATIVE_TOLERANCE) * max(abs(lowest), abs(highest)),
    )
    return result.attach_difference(difference, comparison_count)
