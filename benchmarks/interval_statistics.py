"""Coverage counts of confidence intervals, and Markdown table output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike


@dataclass
class IntervalStatistics:
    """Counts over intervals. A bound of NaN or None means that no interval was reported."""

    requested_count: int = 0
    reported_count: int = 0
    covered_count: int = 0
    significant_count: int = 0  # intervals that exclude 0
    wrong_sign_count: int = 0  # significant intervals whose sign differs from the true value's
    widths: list[float] = field(default_factory=list)

    def add_estimates(
        self, estimates: ArrayLike, standard_errors: ArrayLike, true_value: ArrayLike
    ) -> None:
        """Add the intervals `estimates` ± 1.96 `standard_errors`."""
        center, half_width = np.array(estimates, float), 1.96 * np.array(standard_errors, float)
        self.add_intervals(center - half_width, center + half_width, true_value)

    def add_intervals(self, lower: ArrayLike, upper: ArrayLike, true_value: ArrayLike) -> None:
        lower, upper, true_value = (
            np.array(values, float) for values in (lower, upper, true_value)
        )
        is_reported = ~np.isnan(upper - lower)
        self.requested_count += is_reported.size
        self.reported_count += np.count_nonzero(is_reported)
        self.covered_count += np.count_nonzero(
            (lower - 1e-9 <= true_value) & (true_value <= upper + 1e-9)
        )
        self.significant_count += np.count_nonzero((lower > 0) | (upper < 0))
        self.wrong_sign_count += np.count_nonzero(
            (lower > 0) & (true_value < 1e-9) | (upper < 0) & (true_value > -1e-9)
        )
        if is_reported.size == 1 and is_reported:
            self.widths.append(float((upper - lower).item()))

    @classmethod
    def merge(cls, items: Iterable[IntervalStatistics]) -> IntervalStatistics:
        merged = cls()
        for item in items:
            for name, count in vars(item).items():
                setattr(merged, name, getattr(merged, name) + count)
        return merged

    @property
    def correct_sign_count(self) -> int:
        return self.significant_count - self.wrong_sign_count

    @property
    def coverage(self) -> float:
        return self.covered_count / self.reported_count

    def format_with_width(self) -> str:
        return f"{self}, {np.median(self.widths):.2g} wide" if self.reported_count else str(self)

    def __str__(self) -> str:
        if not self.reported_count:
            return "none given"
        if self.reported_count == self.requested_count:
            return f"{self.coverage:.1%}"
        return f"{self.coverage:.1%} ({self.reported_count / self.requested_count:.0%} given)"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in headers, ["---"] * len(headers), *rows:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
