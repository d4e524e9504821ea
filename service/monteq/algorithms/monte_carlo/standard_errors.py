"""The standard errors of Monte Carlo cells, and the conditions under which they are valid."""

from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.monte_carlo import extremes
from monteq.algorithms.monte_carlo.cells import (
    EPISODES,
    FRACTION_SQUARES,
    RATIO_COUNT,
    RATIO_FOURTH_POWERS,
    RATIO_SQUARES,
    RATIO_SUM,
    RESIDUAL_SQUARES,
    TAIL_DISCOUNT,
    VISITS,
    Q,
)
from monteq.algorithms.monte_carlo.config import (
    OFF_POLICY_CONTROL,
    OFF_POLICY_PREDICTION,
    SweepConfig,
)
from monteq.core.arrays import Floats
from monteq.statistics import standard_errors
from monteq.statistics.importance_ratios import (
    MIN_VARIANCE_SAMPLE_SIZE,
    ON_POLICY_EFFECTIVE_FRACTION,
    RatioStatistics,
)


class SummaryStatistics(NamedTuple):
    """A learner's settings and its arrays that are not indexed by state."""

    config: SweepConfig
    pooled_cell: Floats
    extremes: Floats
    totals: Floats

    @property
    def return_range(self) -> tuple[float, float]:
        """The minimum and maximum episode return. Only prediction records them."""
        return self.extremes[extremes.MIN_RETURN], self.extremes[extremes.MAX_RETURN]


def get_ratio_statistics(cells: Floats) -> RatioStatistics:
    fields = RATIO_COUNT, RATIO_SUM, RATIO_SQUARES, RATIO_FOURTH_POWERS
    return RatioStatistics.from_moments(*(cells[..., field] for field in fields))


@np.errstate(all="ignore")
def compute_standard_errors(
    cells: Floats, summary: SummaryStatistics, for_interval: bool = False
) -> tuple[Floats, str | None]:
    """Return the standard errors of `cells`, of any shape, and why any visited cell's is NaN.

    `for_interval` omits the adjustment for rare outliers, which an interval makes one-sidedly.
    """
    config, outlier = summary.config, _estimate_outlier_magnitude(summary)
    fields = Q, EPISODES, RESIDUAL_SQUARES, FRACTION_SQUARES, TAIL_DISCOUNT
    means = standard_errors.WeightedMeans(*(cells[..., field] for field in fields))
    errors = means.compute_standard_errors(config.step_size > 0)
    effective_size, has_two_episodes = 1 / means.weight_fraction_squares, means.episode_counts >= 2

    # Each condition is keyed by the reason that is reported where it fails.
    if config.variant == OFF_POLICY_PREDICTION:
        ratios = get_ratio_statistics(cells)
        # An unseen outlier may have a large weight.
        effective_size = np.fmin(effective_size, ratios.episode_count / ratios.dominant_ratio)
        # A reward that is rare under the behavior policy may be common under the target.
        is_on_policy = get_ratio_statistics(summary.pooled_cell).is_nearly_on_policy
        has_reward = (errors != 0) | (means.values != 0) | is_on_policy
        conditions = {
            standard_errors.REASON_TOO_FEW_EPISODES: ratios.episode_count >= 2,
            standard_errors.REASON_SINGLE_WEIGHTED_EPISODE: has_two_episodes,
            standard_errors.REASON_BIASED_RATIO_MEAN: ~ratios.has_biased_mean,
            standard_errors.REASON_HIGH_RATIO_VARIANCE: ratios.supports_standard_error(),
            standard_errors.REASON_ALL_RETURNS_ZERO: has_reward | (outlier > 0),
        }
    elif config.variant == OFF_POLICY_CONTROL:
        reason = f"{standard_errors.REASON_TOO_FEW_EPISODES} that go on greedily from the pair"
        min_effective_size = np.minimum(
            ON_POLICY_EFFECTIVE_FRACTION * means.episode_counts, 4 * MIN_VARIANCE_SAMPLE_SIZE
        )
        conditions = {
            reason: has_two_episodes,
            standard_errors.REASON_HIGH_RATIO_VARIANCE: effective_size >= min_effective_size,
        }
    else:
        conditions = {standard_errors.REASON_TOO_FEW_EPISODES: has_two_episodes}
        if config.is_prediction and config.step_size:
            has_no_repeats = cells[..., VISITS] == means.episode_counts
            conditions[standard_errors.REASON_REPEATED_VISITS] = has_no_repeats
    if not for_interval:
        return_moments = summary.totals[[totals.RETURN_MEAN, totals.RETURN_SQUARED_DEVIATIONS]]
        if not (outlier or return_moments.any()):
            conditions[standard_errors.REASON_ALL_RETURNS_ZERO] = means.values != 0
        errors = standard_errors.adjust_for_rare_outliers(errors, effective_size, outlier)
    errors = np.maximum(errors, outlier / effective_size)
    conditions[standard_errors.REASON_OVERFLOW] = np.isfinite(errors)

    continuation_count = summary.extremes[extremes.TRUNCATED_CONTINUATIONS]
    truncated_count = summary.totals[totals.TRUNCATED] + continuation_count
    if config.is_prediction and config.bootstraps and truncated_count:
        skipped_count = summary.totals[totals.SKIPPED]
        bootstrap_count = max(truncated_count - skipped_count, 1)
        variance_factor = summary.totals[totals.TAIL_VARIANCE_FACTOR_SUM] / bootstrap_count
        skipped_fraction = skipped_count / (summary.totals[totals.EPISODES] + continuation_count)
        bias = means.estimate_truncation_bias(errors, variance_factor, skipped_fraction)
        # An error in the values feeds back through every return that bootstraps from them.
        errors = errors / (1 - means.tail_discount)
        conditions[standard_errors.REASON_BOOTSTRAP_BIAS] = bias <= errors / 2
    return standard_errors.mask_invalid_errors(errors, means.episode_counts > 0, conditions)


def _estimate_outlier_magnitude(summary: SummaryStatistics) -> float:
    squares, cubes = summary.extremes[[extremes.RESIDUAL_SQUARE_SUM, extremes.RESIDUAL_CUBE_SUM]]
    magnitude = standard_errors.estimate_outlier_magnitude(squares, cubes)
    if summary.config.variant != OFF_POLICY_PREDICTION:
        return magnitude
    # Some estimators' targets include ratios, so their residuals can exceed the range of returns.
    lowest, highest = summary.return_range
    return float(np.fmin(magnitude, standard_errors.UNSEEN_OUTLIER_FACTOR * (highest - lowest)))
