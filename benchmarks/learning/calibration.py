"""Coverage of the intervals that a learner reports for its greedy policy."""

import math
from typing import NamedTuple

import numpy as np

from benchmarks.learning.dynamics import Floats, Ints, Task, build_greedy_policy
from benchmarks.learning.tasks import AnyTask

Z_95 = 1.96
RELATIVE_TOLERANCE = 1e-6  # of the largest true value


class AgentEstimates(NamedTuple):
    """A learner's estimates, indexed by task state. NaN means not reported."""

    values: Floats
    value_standard_errors: Floats
    q: Floats
    q_standard_errors: Floats
    visits: Ints  # per state-action pair
    lower: float = math.nan
    upper: float = math.nan
    headroom: float = math.nan
    value: float = math.nan


class CoverageCounts(NamedTuple):
    """Counts of intervals requested, reported, and containing the true value."""

    requested_count: float = 0
    reported_count: float = 0
    covered_count: float = 0
    width_sum: float = 0  # over reported intervals, divided by `regret_scale`

    @classmethod
    def merge(cls, counts: list[CoverageCounts]) -> CoverageCounts:
        return cls(*map(sum, zip(*counts, strict=True)))


def measure_coverage(
    task: AnyTask, greedy_actions: Ints, estimates: AgentEstimates
) -> dict[str, CoverageCounts]:
    """Count the covering intervals for each quantity that `estimates` reports.

    A binned task has no true per-state values and no known optimum, so only `value` is checked.
    """
    policy = build_greedy_policy(greedy_actions, task.illegal_mask)
    value = task.evaluate_policy(policy)
    counts = {"value": _count_covered_intervals(task, value, estimates.lower, estimates.upper)}
    if isinstance(task, Task):
        values, q = task.compute_true_values(policy)
        visited = estimates.visits > 0
        for name, true_value, point_estimates, standard_errors, requested in (
            (
                "values",
                values,
                estimates.values,
                estimates.value_standard_errors,
                visited.any(axis=1),
            ),
            ("q", q, estimates.q, estimates.q_standard_errors, visited),
        ):
            requested &= np.isfinite(true_value)
            center, half_width = point_estimates[requested], Z_95 * standard_errors[requested]
            counts[name] = _count_covered_intervals(
                task, true_value[requested], center - half_width, center + half_width
            )
        counts["headroom"] = _count_covered_intervals(
            task, task.optimal_value, value, value + estimates.headroom
        )
    return counts


def _count_covered_intervals(
    task: AnyTask, true_value: Floats | float, lower: Floats | float, upper: Floats | float
) -> CoverageCounts:
    tolerance, widths = (
        RELATIVE_TOLERANCE * max(map(abs, task.value_range)),
        np.subtract(upper, lower),
    )
    is_covered = (lower - tolerance <= true_value) & (true_value <= upper + tolerance)
    is_reported = np.isfinite(widths)
    return CoverageCounts(
        is_reported.size,
        is_reported.sum(),
        np.sum(is_covered & is_reported),
        np.sum(widths, where=is_reported) / task.regret_scale,
    )
