"""Standard errors of weighted means, and the reasons for which a sample cannot support one."""

from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Bools, Floats
from monteq.statistics.importance_ratios import MIN_VARIANCE_SAMPLE_SIZE

NEGLIGIBLE_TAIL_FRACTION = 1e-6  # of a return
# After n equal returns, one in n / 3 may still differ (the rule of three). 1.96 · 1.5 is about 3.
UNSEEN_OUTLIER_FACTOR = 1.5
OUTLIER_Z_SCORE = 4.0  # so large a deviation occurs in fewer than about one return in ten
DEFAULT_EXTREME_Z_SCORE = 10  # of an outcome with probability 0.01, if no extremes were recorded

REASON_TOO_FEW_EPISODES = "an error bar needs two episodes"
REASON_NO_REPEATED_PAIR = "an error bar needs some action to have been tried twice in one state"
REASON_SINGLE_WEIGHTED_EPISODE = (
    "only one episode has any weight, since all others take an action that the target never does: "
    "log more of what the target does, or use empirical_model"
)
REASON_OVERFLOW = "the returns are too large for an error bar to fit a float"
REASON_HIGH_RATIO_VARIANCE = (
    "the importance ratios are too uneven for an error bar: log more episodes, or evaluate a "
    "target closer to the logger"
)
REASON_BIASED_RATIO_MEAN = (
    "the importance ratios do not average 1: the logger could not always take the target's "
    "actions, or its probabilities are wrong, or the ratios are too uneven for so few episodes"
)
REASON_ALL_RETURNS_ZERO = (
    "returns that have all been 0 give no error bar, since a rare reward may be missing"
)
REASON_CONSTANT_RETURNS = (
    "all returns have been the same, so the log does not show how far a rare one may differ"
)
REASON_REPEATED_VISITS = (
    "under a constant step_size, repeated visits spoil the error bar: count first visits"
)
REASON_BOOTSTRAP_BIAS = (
    "truncated episodes are completed from values that are too uncertain for an error bar: send "
    "more episodes, or longer ones"
)


class WeightedMeans(NamedTuple):
    """Weighted means, in any shape. W_e is an episode's part of the weight, R_e its residual."""

    values: Floats
    episode_counts: Floats  # those with any weight
    residual_squares: Floats  # Σ R_e²; under a constant step size, the episodes' variance
    weight_fraction_squares: Floats  # Σ W_e², the inverse of the effective number of episodes
    tail_discount: Floats  # the part of a return that was completed from an estimate

    def compute_standard_errors(self, constant_step: bool) -> Floats:
        """SE² = n / (n − 1) · Σ R_e²; under a constant step size, sd² · Σ W_e²."""
        variances = (
            self.episode_counts / (self.episode_counts - 1) * np.maximum(self.residual_squares, 0)
        )
        return np.sqrt(variances * self.weight_fraction_squares if constant_step else variances)

    def estimate_truncation_bias(
        self, errors: Floats, tail_error_fraction: float, skipped_fraction: float
    ) -> Floats:
        """Approximate the bias of the means that is due to truncation.

        A tail's value is wrong by a whole return if its state has no data, and by 1 / n of one
        after n episodes: `tail_error_fraction` is the mean of that. An episode that was skipped
        because its tail had no value counts as wrong by a whole return.
        """
        tail_weight = self.tail_discount / (1 - self.tail_discount)
        fraction = tail_weight * tail_error_fraction + skipped_fraction
        size = np.abs(self.values) + errors / np.sqrt(self.weight_fraction_squares)
        # A few returns, or returns that were all 0, do not bound the magnitude of later ones.
        is_bounded = (size > 0) & (self.episode_counts >= MIN_VARIANCE_SAMPLE_SIZE)
        return np.where(
            fraction > NEGLIGIBLE_TAIL_FRACTION, np.where(is_bounded, fraction * size, np.inf), 0
        )


def estimate_outlier_magnitude(squares: float, cubes: float) -> float:
    """The minimum error of a mean of n returns, times n, in a task that is noisy elsewhere.

    From Σ d² and Σ |d|³ over all of a table's samples, where d is a return less its cell's mean.
    Their quotient is the magnitude of the residuals that dominate the variance, however rare.
    The bound by √Σ d² keeps the textbook's error for a cell that has all the noise.
    """
    return float(np.fmin(UNSEEN_OUTLIER_FACTOR * cubes / squares, squares**0.5)) if squares else 0.0


def adjust_for_rare_outliers(errors: Floats, sample_sizes: Floats, outlier: float) -> Floats:
    """Add one more `outlier` to the error of each mean that depends on a few rare outcomes.

    If a sample has too few of them by chance, its mean and its error are both too small.
    """
    is_rare = outlier > OUTLIER_Z_SCORE * errors * np.sqrt(sample_sizes)
    return np.where(is_rare, np.hypot(errors, outlier / sample_sizes), errors)


def mask_invalid_errors(
    errors: Floats, is_visited: Bools, rules: dict[str, Bools]
) -> tuple[Floats, str | None]:
    """NaN where a rule fails, and the reasons. Only the first failure of a cell counts."""
    is_valid, reasons = is_visited, []
    for reason, is_satisfied in rules.items():
        if (is_valid & ~is_satisfied).any():
            reasons.append(reason)
        is_valid = is_valid & is_satisfied
    return np.where(is_valid, errors, np.nan), join_reasons(*reasons)


def join_reasons(*reasons: str | None) -> str | None:
    return "; ".join(filter(None, reasons)) or None
