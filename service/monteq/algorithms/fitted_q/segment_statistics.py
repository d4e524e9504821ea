"""Monte Carlo statistics of the segments that one policy played."""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.episodes import (
    BatchArrays,
    compute_step_discount,
    get_episode_bounds,
    get_step_duration,
    is_continued,
)
from monteq.core.arrays import Floats
from monteq.core.batch import FINAL_TERMINATED
from monteq.jit import compile_function

# What is measured of each segment. The last two leave out the burn-in of a continued segment.
DISCOUNTED_RETURN, SCORE, LENGTH, RATE_REWARD, RATE_DURATION = range(5)
_MEASURE_COUNT = 5
STATISTICS_SIZE = 1 + _MEASURE_COUNT * (3 + _MEASURE_COUNT)


class Estimate(NamedTuple):
    mean: float  # NaN if `count` is 0
    variance: float  # of one segment; NaN if `count` is below 2
    count: float  # type: ignore[assignment]  # fractional under `half_life_steps`
    minimum: float = math.nan  # of the segments
    maximum: float = math.nan


class SegmentStatistics:
    """A mutable view of STATISTICS_SIZE numbers: the count, means, extremes and co-moments."""

    def __init__(self, vector: Floats) -> None:
        self.vector, rows = vector, vector[1:].reshape(-1, _MEASURE_COUNT)
        # The extremes at RATE_REWARD are those of the segments' own rates.
        (self._means, self._minima, self._maxima), self._comoments = rows[:3], rows[3:]

    @property
    def count(self) -> float:
        return float(self.vector[0])

    @property
    def step_count(self) -> float:
        return self.count * float(self._means[LENGTH])

    @property
    def discounted_return(self) -> Estimate:
        return self._estimate_mean(DISCOUNTED_RETURN)

    @property
    def score(self) -> Estimate:
        return self._estimate_mean(SCORE)

    @property
    def length(self) -> Estimate:
        return self._estimate_mean(LENGTH)

    @property
    def reward_rate(self) -> Estimate:
        """A ratio of means, with its variance by the delta method."""
        reward, duration = self._means[RATE_REWARD:].tolist()
        if not duration:
            return Estimate(math.nan, math.nan, 0.0)
        gradient = np.array([1, -reward / duration]) / duration
        squares = gradient @ self._comoments[RATE_REWARD:, RATE_REWARD:] @ gradient
        return self._build_estimate(RATE_REWARD, reward / duration, max(squares, 0))

    def add_segments(self, measures: Floats) -> None:
        """Merge rows of `measure_segments` (Chan, Golub and LeVeque 1979)."""
        if added_count := len(measures):
            means, fraction = measures.mean(axis=0), added_count / (self.count + added_count)
            deviations, shift = measures - means, means - self._means
            self._comoments += np.einsum("ni,nj->ij", deviations, deviations)
            self._comoments += np.outer(shift, shift) * self.count * fraction
            values, durations = measures.copy(), measures[:, RATE_DURATION]
            values[:, RATE_REWARD] /= np.where(durations, durations, np.inf)
            self._minima[:] = np.minimum(values.min(axis=0), self._minima if self.count else np.inf)
            self._maxima[:] = np.maximum(
                values.max(axis=0), self._maxima if self.count else -np.inf
            )
            self._means += fraction * shift
            self.vector[0] += added_count

    def decay(self, factor: float) -> None:
        """Discount the evidence, down to the weight of two segments."""
        if self.count > 2:
            count = max(self.count * factor, 2)
            self._comoments *= (count - 1) / (self.count - 1)
            self.vector[0] = count

    def _estimate_mean(self, measure: int) -> Estimate:
        return self._build_estimate(
            measure, self._means[measure], self._comoments[measure, measure]
        )

    def _build_estimate(self, measure: int, mean: float, sum_of_squares: float) -> Estimate:
        if not self.count:
            return Estimate(math.nan, math.nan, 0.0)
        variance = sum_of_squares / (self.count - 1) if self.count >= 2 else math.nan
        extremes = float(self._minima[measure]), float(self._maxima[measure])
        return Estimate(float(mean), float(variance), self.count, *extremes)


@compile_function
def measure_segments(
    steps: BatchArrays, gamma: float, burn_in_fraction: float, log_totals: Floats
) -> Floats:
    """Return the measures of each episode of the batch, and add the episodes to `log_totals`."""
    measures = np.zeros((len(steps.finals), _MEASURE_COUNT))
    for episode in range(len(steps.finals)):
        start, stop = get_episode_bounds(steps, episode)
        row, is_truncated = measures[episode], steps.finals[episode] != FINAL_TERMINATED
        burn_in = int(burn_in_fraction * (stop - start)) if is_continued(steps, episode) else 0
        row[LENGTH] = stop - start
        for t in range(stop - 1, start - 1, -1):
            row[DISCOUNTED_RETURN] *= compute_step_discount(steps, t, gamma)
            row[DISCOUNTED_RETURN] += steps.rewards[t]
            row[SCORE] += steps.rewards[t]
            if t >= start + burn_in:
                row[RATE_REWARD] += steps.rewards[t]
                row[RATE_DURATION] += get_step_duration(steps, t)
        if is_continued(steps, episode):
            log_totals[totals.STEPS] += stop - start
        else:
            totals.add_episode(log_totals, stop - start, is_truncated, row[DISCOUNTED_RETURN])
    return measures
