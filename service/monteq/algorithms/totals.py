"""Indices into `Algorithm.totals`, the running totals over a learner's whole log."""

from monteq.core.arrays import Floats
from monteq.jit import compile_inline

EPISODES = 0
STEPS = 1
TRUNCATED = 2
SKIPPED = 3
OVERFLOWED = 4  # 1 once an estimate has overflowed float64
RETURN_MEAN = 5  # of the logged returns
RETURN_SQUARED_DEVIATIONS = 6
PAIRED_MEAN = 7  # the mean logged return under the weights of the pooled cell
PAIRED_COVARIANCE = 8  # the covariance of the logged returns with that cell's targets
TAIL_VARIANCE_FACTOR_SUM = 9  # Σ 1 / (effective sample size of each bootstrap value used)
# Index 10 is unused.
CHANGED_AT_STEP = 11  # the step count at the last detected change of the environment
SIZE = 12


@compile_inline
def add_episode(totals: Floats, step_count: int, is_truncated: bool, logged_return: float) -> None:
    """Update the counts, and the moments of the return by Welford's algorithm."""
    totals[EPISODES] += 1
    totals[STEPS] += step_count
    totals[TRUNCATED] += is_truncated
    deviation = logged_return - totals[RETURN_MEAN]
    totals[RETURN_MEAN] += (1 / totals[EPISODES]) * deviation
    totals[RETURN_SQUARED_DEVIATIONS] += deviation * (logged_return - totals[RETURN_MEAN])


@compile_inline
def update_paired_covariance(
    totals: Floats, fraction: float, q_change: float, logged_return: float
) -> None:
    """Add an episode, given its `fraction` of the pooled cell's weight and its change to Q."""
    deviation = logged_return - totals[PAIRED_MEAN]
    totals[PAIRED_MEAN] += fraction * deviation
    totals[PAIRED_COVARIANCE] = (1 - fraction) * (totals[PAIRED_COVARIANCE] + q_change * deviation)
