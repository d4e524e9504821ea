"""Confidence intervals that hold for rare and for near-certain rewards, and their verdicts.

An estimate ± 1.96 standard errors undercovers if the log lacks a rare outcome, since the estimate
and its error are then both too small. So each end is computed as if the log had one more episode,
with a large weight and the most extreme outcome on that side. This is a normal approximation to
Gaffke's bound (2005), which for Bernoulli rewards is the Clopper-Pearson interval.
"""

import math
from typing import NamedTuple

from monteq.schemas.reads import Verdict

DEFAULT_ALPHA = 0.05
VERDICT_ALPHA = 0.04  # at 0.05 the false verdict rate would exceed 5% in about half of all logs
RELATIVE_TOLERANCE = 1e-10  # a smaller relative difference is rounding error


class Interval(NamedTuple):
    lower: float = math.nan
    upper: float = math.nan

    @property
    def width(self) -> float:
        return self.upper - self.lower

    @property
    def verdict(self) -> Verdict | None:
        """The verdict, if this is the interval of a difference."""
        if math.isnan(self.width):
            return None
        return "better" if self.lower > 0 else "worse" if self.upper < 0 else "undecided"

    @property
    def excludes_zero(self) -> bool:
        return self.verdict in ("better", "worse")

    def contains(self, other: Interval) -> bool:
        return self.lower <= other.lower and other.upper <= self.upper

    def clip_value(self, value: float) -> float:
        return min(max(value, self.lower), self.upper)  # in this order, NaN stays NaN

    def clip(self, minimum: float, maximum: float) -> Interval:
        return Interval(*map(Interval(minimum, maximum).clip_value, self))


UNBOUNDED = Interval(-math.inf, math.inf)


def compute_value_bounds(min_reward: float, max_reward: float, max_discount: float) -> Interval:
    """Bound the return of at least one step. `max_discount` is 0 if every episode has one step."""
    horizon = 1 / (1 - max_discount) if max_discount < 1 else math.inf
    return Interval(
        min_reward * horizon if min_reward < 0 else min_reward,
        max_reward * horizon if max_reward > 0 else max_reward,
    )


class Estimate(NamedTuple):
    value: float
    standard_error: float
    max_decrease: float = 0.0  # the effect of one more episode with the worst outcome
    max_increase: float = 0.0  # the same for the best outcome
    degrees_of_freedom: float = math.inf  # of the standard error
    bias: float = 0.0  # a bound on the systematic error

    def compute_verdict_interval(self, comparison_count: int = 1) -> Interval:
        """Compute the interval of a difference, with a Bonferroni correction."""
        return self.compute_interval(VERDICT_ALPHA / comparison_count)

    def compute_interval(self, alpha: float = DEFAULT_ALPHA) -> Interval:
        from scipy.special import stdtrit  # importing SciPy would slow every start

        quantile = float(stdtrit(max(self.degrees_of_freedom, 1), 1 - alpha / 2))
        lower_margin, upper_margin = (
            change + quantile * math.hypot(self.standard_error, change) + self.bias
            for change in (max(self.max_decrease, 0), max(self.max_increase, 0))
        )
        return Interval(self.value - lower_margin, self.value + upper_margin)
