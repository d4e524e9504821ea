"""Detection of batches whose rewards lie far outside those of the rest of their log."""

import numpy as np

from monteq.core.arrays import Bools, Floats, Ints

MIN_BATCHES = 5  # fewer do not define a typical range
# Outliers lie beyond a gap of this many times the magnitude of the other rewards. A heavy tail has
# no such gap.
OUTLIER_GAP_FACTOR = 3
# Rewards that recur in more runs of batches than both of these limits belong to the task.
MAX_OUTLIER_RUNS, MAX_OUTLIER_RUNS_PER_BATCH = 10, 0.02


def find_outlier_batches(minimums: Floats, maximums: Floats, declared_rewards: Floats) -> Bools:
    """Flag batches by their minimum and maximum reward. `declared_rewards` are never outliers."""
    if len(minimums) < MIN_BATCHES:
        return np.zeros(len(minimums), bool)
    low = declared_rewards.min(initial=np.quantile(minimums, 0.5, method="higher"))
    high = declared_rewards.max(initial=np.quantile(maximums, 0.5, method="lower"))
    excesses = np.maximum(np.maximum(low - minimums, maximums - high), 0)

    distances = np.unique(np.append(excesses, 0))
    scales = max(high - low, abs(low), abs(high)) + distances[:-1]
    # If most rewards are 0, the nearest other reward sets the scale.
    is_gap = (np.diff(distances) > OUTLIER_GAP_FACTOR * scales) & (scales > 0)
    max_runs = max(MAX_OUTLIER_RUNS, MAX_OUTLIER_RUNS_PER_BATCH * len(minimums))
    for distance in distances[1:][is_gap]:
        is_outlier: Bools = excesses >= distance
        if len(find_true_runs(is_outlier)) <= max_runs:
            return is_outlier
    return np.zeros(len(minimums), bool)


def find_true_runs(flags: Bools) -> Ints:
    """Return a row [start, stop) for each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
