"""Diagnostics of a sample's importance ratios, for any estimator.

The constants were set by simulation: `benchmarks/coverage.py` measures their coverage.
"""

from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Bools, Floats

MIN_VARIANCE_SAMPLE_SIZE = 25  # the effective episodes that a standard error needs
MAX_MEAN_Z_SCORE = 4  # standard errors between the ratios' mean and 1
ON_POLICY_EFFECTIVE_FRACTION = 0.99  # a sample with this effective size counts as on-policy


class RatioStatistics(NamedTuple):
    """Of the episodes' products of ratios ρ, for one sample or for an array of samples."""

    episode_count: Floats
    mean: Floats
    standard_error: Floats  # the standard error of that mean
    effective_sample_size: Floats  # (Σρ)² / Σρ²
    dominant_ratio: Floats  # √(Σρ⁴ / Σρ²): a typical ρ among those that make up the variance
    variance_effective_sample_size: Floats  # how many episodes make up the variance
    z_score: Floats  # the mean's distance from its expectation of 1, in standard errors

    @classmethod
    @np.errstate(all="ignore")
    def from_moments(
        cls, count: Floats, total: Floats, squares: Floats, fourths: Floats
    ) -> RatioStatistics:
        """From n, Σρ, Σρ² and Σρ⁴."""
        mean, effective_size = total / count, total**2 / squares
        # One outlier dominates the fourth powers, but has little effect in a large sample.
        variance_size = np.maximum(squares**2 / fourths, effective_size / 50)
        gap = np.abs(mean - 1) - 0.1 / np.sqrt(count)  # minus a negligible gap
        error = np.sqrt(np.maximum(squares / count - mean**2, 0) / (count - 1))
        z_score = np.where(gap <= 0, 0, gap / error)
        return cls(
            count, mean, error, effective_size, np.sqrt(fourths / squares), variance_size, z_score
        )

    @property
    def is_nearly_on_policy(self) -> Bools:
        return np.asarray(
            (self.effective_sample_size >= ON_POLICY_EFFECTIVE_FRACTION * self.episode_count)
            & (self.z_score == 0)
        )

    @property
    def has_biased_mean(self) -> Bools:
        """The sample is large enough to test the mean, and it differs significantly from 1."""
        return np.asarray(
            (self.variance_effective_sample_size >= MIN_VARIANCE_SAMPLE_SIZE)
            & (self.z_score > MAX_MEAN_Z_SCORE)
        )

    @property
    def missing_weight(self) -> float:
        """How far one sample's mean is from 1, beyond what chance explains."""
        return float(np.fmax(abs(self.mean - 1) - 2.5 * self.standard_error, 0))

    def supports_standard_error(self) -> Bools:
        """Whether a standard error from these ratios is reliable.

        A sample that lacks its rare large ratios has a low variance, so the mean is checked too.
        """
        is_large = (
            self.variance_effective_sample_size
            >= MIN_VARIANCE_SAMPLE_SIZE + (2 * self.z_score) ** 2
        )
        return self.is_nearly_on_policy | is_large & (self.z_score <= MAX_MEAN_Z_SCORE)
