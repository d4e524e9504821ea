"""Estimates that are linear in the episodes of one log, so that their differences are paired.

Each estimate is a constant plus one influence term from each episode. The covariance matrix of the
terms gives the error of any difference, in memory that does not grow with the log.
"""

import math
from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Floats
from monteq.statistics.intervals import Estimate

RETURNS_ROW = 0  # the terms of the mean logged return


class LinearizedEstimate(NamedTuple):
    row: int  # of its terms in the `InfluenceCovariance`
    constant: float
    max_decrease: float = 0.0  # these four are as in `Estimate`
    max_increase: float = 0.0
    degrees_of_freedom: float = math.inf
    bias: float = 0.0
    extra_variance: float = 0.0  # that the terms do not show

    def shift(self, offset: float, bias: float = 0.0, variance: float = 0.0) -> LinearizedEstimate:
        return self._replace(
            constant=self.constant + offset,
            bias=self.bias + bias,
            extra_variance=self.extra_variance + variance,
        )


class InfluenceCovariance:
    def __init__(self, row_count: int) -> None:
        self.sample_count = 0
        self._sums, self._minimums, self._maximums = np.zeros((3, row_count))
        self._products = np.zeros((row_count, row_count))

    def add_terms(self, terms: Floats) -> None:
        """`terms` has a row for each estimate, and a column for each independent sample."""
        self.sample_count += terms.shape[1]
        self._sums += terms.sum(axis=1)
        self._products += terms @ terms.T
        self._minimums = np.minimum(self._minimums, terms.min(axis=1))
        self._maximums = np.maximum(self._maximums, terms.max(axis=1))

    @np.errstate(all="ignore")
    def compute_variance(self, row: int, subtracted_row: int | None = None) -> float:
        """Compute the variance of a row's sum, or of the difference of two. It may be NaN."""
        rows = [row] if subtracted_row is None else [row, subtracted_row]
        signs, count = np.array([1.0, -1.0])[: len(rows)], np.float64(self.sample_count)
        squares = signs @ self._products[np.ix_(rows, rows)] @ signs
        variance = (squares - (signs @ self._sums[rows]) ** 2 / count) * count / (count - 1)
        return max(float(variance), 0.0) if np.isfinite(variance) else math.nan

    @np.errstate(all="ignore")
    def compute_estimate(self, estimate: LinearizedEstimate) -> Estimate:
        row, mean_term = estimate.row, self._sums[estimate.row] / self.sample_count
        return Estimate(
            float(estimate.constant + self._sums[row]),
            math.sqrt(self.compute_variance(row) + estimate.extra_variance),
            float(max(estimate.max_decrease, mean_term - self._minimums[row])),
            float(max(estimate.max_increase, self._maximums[row] - mean_term)),
            min(estimate.degrees_of_freedom, self.sample_count - 1),
            estimate.bias,
        )

    def compute_difference(self, first: LinearizedEstimate, second: LinearizedEstimate) -> Estimate:
        minuend, subtrahend = self.compute_estimate(first), self.compute_estimate(second)
        variance = self.compute_variance(first.row, second.row)
        return Estimate(
            minuend.value - subtrahend.value,
            math.sqrt(variance + first.extra_variance + second.extra_variance),
            max(minuend.max_decrease, subtrahend.max_increase),
            max(minuend.max_increase, subtrahend.max_decrease),
            min(minuend.degrees_of_freedom, subtrahend.degrees_of_freedom),
            minuend.bias + subtrahend.bias,
        )
