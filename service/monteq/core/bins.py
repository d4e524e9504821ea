"""Discretization of real numbers into bins."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from monteq.core.arrays import UNKNOWN_INDEX, Floats, Ints, coerce_to_floats


class Bins:
    """A space of finite numbers. Bins include their lower edge; the outer two are unbounded."""

    def __init__(self, edges: Sequence[float], bounds: tuple[float, float] | None = None) -> None:
        """`edges` are the interior bin edges. `bounds` only locate the outer bins' midpoints."""
        self.edges, self.size = np.array(edges, float), len(edges) + 1
        self._edge_list, self._bounds = list(edges), bounds

    @classmethod
    def from_uniform_range(cls, low: float, high: float, count: int) -> Bins:
        """Create `count` equal bins in exact arithmetic, so that an edge is 0.3 and not 3 × 0.1."""
        first, last = Fraction(repr(low)), Fraction(repr(high))
        scale = math.lcm(first.denominator, last.denominator)
        start, width = int(first * scale), int((last - first) * scale)
        edges = [(start * count + width * edge) / (scale * count) for edge in range(1, count)]
        return cls(edges, (low, high))

    def __str__(self) -> str:
        return "a finite number"

    @cached_property
    def midpoints(self) -> Floats:
        """The value that represents each bin. An unbounded bin takes its neighbor's width."""
        edges = self._edge_list
        if self._bounds:
            low, high = self._bounds
        else:
            first, last = edges[0], edges[-1]
            widths = np.diff(edges).tolist() or [max(abs(first), 1)]
            low = first - max(widths[0], math.ulp(first))
            high = last + max(widths[-1], math.ulp(last))
        return np.array(
            [_compute_midpoint(*interval) for interval in pairwise([low, *edges, high])]
        )

    def index(self, element: Any) -> int:
        try:
            is_finite = math.isfinite(element)
        except TypeError, OverflowError:
            return UNKNOWN_INDEX
        return bisect_right(self._edge_list, float(element)) if is_finite else UNKNOWN_INDEX

    def encode(self, elements: Sequence[Any]) -> Ints:
        return self.encode_numbers(coerce_to_floats(elements))

    def encode_numbers(self, numbers: Floats | Ints) -> Ints:
        indices = self.edges.searchsorted(numbers, side="right").astype(np.int32)
        indices[~np.isfinite(numbers)] = UNKNOWN_INDEX
        return indices

    def decode(self, indices: Ints) -> list[Any]:
        elements: list[float] = self.midpoints[indices].tolist()
        return elements


def _compute_midpoint(low: float, high: float) -> float:
    """Return the midpoint, rounded to about a thousandth of the bin's width for readability."""
    midpoint = round((low + high) / 2, 3 - math.floor(math.log10(high - low)))
    return midpoint if low <= midpoint < high else low
