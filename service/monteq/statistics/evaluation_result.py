"""A policy's estimated value at the start of an episode, with its intervals and diagnostics."""

import math
from typing import NamedTuple

from monteq.schemas.reads import Verdict
from monteq.statistics.intervals import Estimate

REASON_DIVERGES = (
    "in the model the policy can loop for ever while rewards accumulate: use a gamma below 1"
)


class EvaluationResult(NamedTuple):
    """NaN means not reported."""

    reason: str | None = None
    value: float = math.nan
    standard_error: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    headroom: float = math.nan
    reward_rate: float = math.nan
    reward_rate_lower: float = math.nan
    reward_rate_upper: float = math.nan
    logged_value: float = math.nan
    difference: float = math.nan
    difference_standard_error: float = math.nan
    difference_lower: float = math.nan
    difference_upper: float = math.nan
    verdict: Verdict | None = None
    effective_sample_size: float = math.nan
    mean_weight: float = math.nan
    coverage: float = math.nan

    def attach_difference(
        self, difference: Estimate, comparison_count: int = 1, max_magnitude: float = math.inf
    ) -> EvaluationResult:
        interval = difference.compute_verdict_interval(comparison_count)
        interval = interval.clip(-max_magnitude, max_magnitude)
        # If a rare outcome is missing, the difference is too large and its sample error too small.
        error = difference.standard_error
        rare_outcome = difference.max_decrease if difference.value > 0 else difference.max_increase
        error = math.hypot(error, rare_outcome) if rare_outcome > error / 4 else error
        return self._replace(
            difference=difference.value,
            difference_standard_error=error,
            difference_lower=interval.lower,
            difference_upper=interval.upper,
            verdict=interval.verdict,
        )

    def drop_estimates(self, reason: str) -> EvaluationResult:
        """Keep only the diagnostics."""
        return EvaluationResult(
            reason,
            effective_sample_size=self.effective_sample_size,
            mean_weight=self.mean_weight,
            coverage=self.coverage,
        )
