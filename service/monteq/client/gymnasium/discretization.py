"""Chooses bins for the continuous dimensions of a Box, from its bounds and random rollouts."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from monteq.client.connection import JsonObject
from monteq.core.arrays import Floats
from monteq.errors import InvalidInput, format_value

# One bin count for all continuous dimensions, or a bin count or an API bin spec for each.
# "auto" chooses the counts. None keeps states continuous, and means "auto" for actions.
BinsLike = int | Sequence[int | Mapping[str, Any]] | Literal["auto"] | None

TARGET_STATE_COUNT = 1500  # the approximate size of the discretized state space
MIN_BIN_COUNT, MAX_BIN_COUNT = 4, 24
MAX_AUTO_BINNED_DIMENSIONS = {"state": 8, "action": 5}
# A dimension counts as unexplored if random rollouts cover less than this fraction of its bounds.
LOW_COVERAGE_FRACTION = 0.25
# Some environments represent an infinite bound by the maximum of their dtype.
_UNBOUNDED_THRESHOLD = 2**31 - 1


class Bounds(NamedTuple):
    """The bounds of a continuous dimension, which may be infinite."""

    low: float
    high: float

    @classmethod
    def from_box_limits(cls, low: float, high: float) -> Self:
        return cls(
            low if low > -_UNBOUNDED_THRESHOLD else -math.inf,
            high if high < _UNBOUNDED_THRESHOLD else math.inf,
        )

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.high - self.low)


class RolloutSample(NamedTuple):
    """The observations of rollouts under a uniformly random policy."""

    states: Floats  # shape (observations, dimensions)
    usually_terminates: bool  # most episodes terminated before any time limit


def choose_bins(
    axes: Sequence[range | Bounds],
    role: str,
    bins: BinsLike,
    sample_rollouts: Callable[[], RolloutSample] | None,
) -> list[JsonObject]:
    """Return a dimension spec for each `Bounds` in `axes`. `role` is "state" or "action"."""
    bounds_by_axis = {
        axis_index: axis for axis_index, axis in enumerate(axes) if isinstance(axis, Bounds)
    }
    if bins not in (None, "auto") and not bounds_by_axis:
        raise InvalidInput(f"bins were given, but the {role} space has no continuous dimensions")
    if not bounds_by_axis:
        return []
    if bins is None and role == "state":
        return [{"continuous": True} for _ in bounds_by_axis]
    if isinstance(bins, str) and bins != "auto":
        raise InvalidInput(f'bins must be a count, a list or "auto", got {format_value(bins)}')
    requested = _choose_bin_count(axes, role) if bins is None or isinstance(bins, str) else bins
    entries = (
        list(requested) if isinstance(requested, Sequence) else [requested] * len(bounds_by_axis)
    )
    if len(entries) != len(bounds_by_axis):
        raise InvalidInput(
            f"expected bins for {len(bounds_by_axis)} continuous {role} dimensions, "
            f"got {len(entries)}"
        )
    if any(isinstance(entry, Integral) and entry < 1 for entry in entries):
        raise InvalidInput(f"each {role} dimension needs at least one bin, got {bins}")
    needs_range = any(isinstance(entry, Integral) for entry in entries)
    sample = sample_rollouts() if sample_rollouts and needs_range else None
    specs = []
    for (axis_index, bounds), entry in zip(bounds_by_axis.items(), entries, strict=True):
        if isinstance(entry, Mapping):
            specs.append(dict(entry))
        elif sample is not None:
            bin_range = _choose_binning_range(
                bounds, sample.states[:, axis_index], sample.usually_terminates
            )
            specs.append(_build_uniform_bins(bin_range, entry))
        elif bounds.is_finite:
            build_bins = _build_uniform_bins if role == "state" else _build_action_bins
            specs.append(build_bins(bounds, entry))
        else:
            raise InvalidInput(
                f"{role}_{axis_index} is unbounded: specify its bins with low and high"
            )
    return specs


def _choose_bin_count(axes: Sequence[range | Bounds], role: str) -> int:
    continuous_count = sum(isinstance(axis, Bounds) for axis in axes)
    if continuous_count > MAX_AUTO_BINNED_DIMENSIONS[role]:
        raise InvalidInput(
            f"at most {MAX_AUTO_BINNED_DIMENSIONS[role]} continuous {role} dimensions are binned "
            f"automatically, got {continuous_count}: specify bins for each, with 1 to ignore one"
        )
    if role == "action":
        return 5 if continuous_count == 1 else 3
    discrete_size = math.prod(len(axis) for axis in axes if isinstance(axis, range))
    # An even count puts an edge in the middle, where the best action often changes.
    even_count = 2 * round((TARGET_STATE_COUNT / discrete_size) ** (1 / continuous_count) / 2)
    return min(max(even_count, MIN_BIN_COUNT), MAX_BIN_COUNT)


def _choose_binning_range(bounds: Bounds, values: Floats, usually_terminates: bool) -> Bounds:
    """Estimate the range that a good policy visits. The outer bins cover all other values.

    If random rollouts usually terminate, a good policy stays near the start states; otherwise it
    must reach a distant goal. The width for an unexplored dimension is the geometric mean of the
    observed width and the width of `bounds`.
    """
    low, high = _compute_central_range(bounds, values, 1)
    if bounds.is_finite and high - low < LOW_COVERAGE_FRACTION * (bounds.high - bounds.low):
        middle, width = (low + high) / 2, math.sqrt((high - low) * (bounds.high - bounds.low))
        return _clip_to_bounds(bounds, middle - width / 2, middle + width / 2)
    if usually_terminates:
        return _compute_central_range(bounds, values, 0.8)
    return bounds if bounds.is_finite else Bounds(low, high)


def _compute_central_range(bounds: Bounds, values: Floats, fraction: float) -> Bounds:
    """Return the central interval with `fraction` of `values`, symmetrized if it contains 0."""
    low, high = np.quantile(values, [(1 - fraction) / 2, (1 + fraction) / 2]).tolist()
    if low < 0 < high:
        low, high = -max(-low, high), max(-low, high)
    return _clip_to_bounds(bounds, low, high)


def _clip_to_bounds(bounds: Bounds, low: float, high: float) -> Bounds:
    """Clip to `bounds`. A dimension that stayed constant gets all of `bounds`, if finite."""
    low, high = max(low, bounds.low), min(high, bounds.high)
    return bounds if low >= high and bounds.is_finite else Bounds(low, high)


def _build_action_bins(bounds: Bounds, count: int) -> JsonObject:
    """Center the outer bins on `bounds`: actions are midpoints, and extremes are often optimal."""
    margin = (bounds.high - bounds.low) / (2 * max(count - 1, 1))
    return _build_uniform_bins(Bounds(bounds.low - margin, bounds.high + margin), count, digits=6)


def _build_uniform_bins(bounds: Bounds, count: int, digits: int = 2) -> JsonObject:
    """Build equal-width bins, with bounds rounded so that a user can read and retype them."""
    low, high = bounds if bounds.low < bounds.high else (bounds.low - 1, bounds.low + 1)
    decimals = digits - math.floor(math.log10(high - low))
    return {"low": round(low, decimals), "high": round(high, decimals), "bins": count}
