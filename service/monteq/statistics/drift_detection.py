"""The drift test of every learner: Page's CUSUM, run as a sequence of two-sample tests.

A learner compares a window of its latest steps with the earlier ones, in groups such as
state-action pairs. The window grows while it has some evidence of a shift, and otherwise restarts.
A change is accepted once the evidence is significant and still growing. The learner then weighs the
earlier steps down, but keeps their statistics, so that a change that reverses can be undone.

A stream that is delivered out of order, such as each day's purchases before its other decisions,
has significant shifts that cancel. Their cumulative sum is bounded, unlike that of a true change,
so each shift that did not persist raises the threshold that a later one must exceed.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from monteq.core.arrays import Floats

SIGNIFICANT_Z_SQUARED = 25.0  # of a single group; the sum over groups has the same z-score
_CHI_SQUARED_TAIL_MARGIN = 30.0  # for few groups, where the sum is far from normal
_CONTINUE_EVIDENCE = 0.25  # the window restarts below this fraction of a significant sum
_TEST_INTERVAL_FRACTION, _MIN_TEST_INTERVAL_STEPS = 0.02, 100  # a change must last two intervals
_MIN_REFERENCE_FRACTION = 0.1  # fewer earlier steps bias the whole log too little to discard them
_THRESHOLD_FACTOR = 3.0  # times the magnitude of the largest shift that did not persist

# Entries of a detector's state:
_LAST_TEST_STEP = 0
_PEAK_EVIDENCE = 1  # of the window, or 0 while it has not been significant
_PEAK_MAGNITUDE = 2  # of the latest significant shift
_THRESHOLD = 3  # on the magnitude
_REVERSAL_COUNT = 4
STATE_SIZE = 5


class Shift(NamedTuple):
    """The difference of two samples' means, summed over groups. It has no unit of reward."""

    group_count: int
    excess: float  # Σ (z² − 1)
    capped_excess: float  # the same, with each z² at most SIGNIFICANT_Z_SQUARED
    max_z_squared: float
    total_precision: float
    magnitude: float  # the norm of the groups' cumulative sums, in standard deviations

    @classmethod
    def from_groups(cls, z_squared: Floats, precisions: Floats) -> Self:
        """A precision is σ² / Var(difference), or 1 / (1/m + 1/n). It is 0 if untested."""
        z_squared, precisions = z_squared[precisions > 0], precisions[precisions > 0]
        return cls(
            group_count=len(z_squared),
            excess=float((z_squared - 1).sum()),
            capped_excess=float((np.minimum(z_squared, SIGNIFICANT_Z_SQUARED) - 1).sum()),
            max_z_squared=float(z_squared.max(initial=0)),
            total_precision=float(precisions.sum()),
            magnitude=math.sqrt(max(((z_squared - 1) * precisions).sum(), 0)),
        )

    @property
    def significant_excess(self) -> float:
        return math.sqrt(2 * self.group_count * SIGNIFICANT_Z_SQUARED) + _CHI_SQUARED_TAIL_MARGIN

    @property
    def evidence(self) -> float:
        """Significant above 1. It grows linearly with the window while a shift lasts."""
        single_group_evidence = self.max_z_squared / SIGNIFICANT_Z_SQUARED
        return max(self.excess / self.significant_excess, single_group_evidence)

    @property
    def squared_size(self) -> float:
        """The mean squared shift in units of the variance, or 0 unless many groups have shifted."""
        is_global = self.capped_excess > self.significant_excess
        return self.excess / self.total_precision if is_global else 0.0


class DriftDecision(NamedTuple):
    """What the learner must do, in the order of the fields."""

    undo_changes: bool = False  # restore the statistics of the whole log
    accept_change: bool = False  # weigh down the steps before the window
    restart_window: bool = False


class DriftDetector:
    """A view of STATE_SIZE floats that the learner stores. They are initially 0."""

    def __init__(self, state: Floats) -> None:
        self._state = state

    @property
    def has_reversed(self) -> bool:
        """Whether an accepted change has ever been undone."""
        return bool(self._state[_REVERSAL_COUNT])

    @property
    def has_transient_shifts(self) -> bool:
        """Whether the stream has had significant shifts that did not persist."""
        return bool(self._state[_THRESHOLD])

    def is_test_due(self, total_steps: float, min_interval: float = 0) -> bool:
        """`min_interval`, in steps, amortizes a test that is expensive."""
        interval = max(_compute_test_interval(total_steps), min(min_interval, total_steps / 2))
        return bool(total_steps - self._state[_LAST_TEST_STEP] >= interval)

    def skip_window(self, total_steps: float) -> None:
        """Record that the window restarts untested, as it must after an unordered batch."""
        self._state[[_LAST_TEST_STEP, _PEAK_EVIDENCE]] = total_steps, 0

    def test_window(
        self, shift: Shift, full_shift: Shift | None, window_steps: float, total_steps: float
    ) -> DriftDecision:
        """Test the window, given its `shift` from the earlier steps as the learner weighs them.

        `full_shift` is its shift from all of them, or None if no change is in effect.
        """
        state, is_reversal = self._state, False
        state[_LAST_TEST_STEP] = total_steps
        if full_shift and detect_reversal(shift, full_shift):
            state[_REVERSAL_COUNT] += 1
            if state[_REVERSAL_COUNT] > 1:  # the first may be a true change back
                self._raise_threshold(max(state[_PEAK_MAGNITUDE], shift.magnitude))
            shift, is_reversal, state[_PEAK_EVIDENCE] = full_shift, True, 0

        min_reference = max(_MIN_REFERENCE_FRACTION * total_steps, 2 * _MIN_TEST_INTERVAL_STEPS)
        has_reference = total_steps - window_steps >= min_reference
        is_growing = shift.evidence > max(state[_PEAK_EVIDENCE], 1)
        if has_reference and is_growing and shift.magnitude > state[_THRESHOLD]:
            is_long = window_steps >= 2 * _compute_test_interval(total_steps)
            is_accepted = bool(is_long or state[_PEAK_EVIDENCE])
            state[_PEAK_EVIDENCE] = 0 if is_accepted else shift.evidence
            state[_PEAK_MAGNITUDE] = shift.magnitude
            return DriftDecision(is_reversal, is_accepted, restart_window=is_accepted)
        if shift.evidence < state[_PEAK_EVIDENCE] / 2:
            self._raise_threshold(state[_PEAK_MAGNITUDE])
        elif 2 * window_steps < total_steps and (
            shift.evidence > 1 or shift.excess > _CONTINUE_EVIDENCE * shift.significant_excess
        ):
            return DriftDecision(is_reversal)
        state[_PEAK_EVIDENCE] = 0
        return DriftDecision(is_reversal, restart_window=True)

    def _raise_threshold(self, magnitude: float) -> None:
        self._state[_THRESHOLD] = max(self._state[_THRESHOLD], _THRESHOLD_FACTOR * magnitude)


def _compute_test_interval(total_steps: float) -> float:
    return max(_TEST_INTERVAL_FRACTION * total_steps, _MIN_TEST_INTERVAL_STEPS)


def detect_reversal(shift: Shift, full_shift: Shift) -> bool:
    """Return whether the window contradicts the accepted change, and is closer to the whole log.

    The whole log is the larger sample, so a smaller excess suffices, in total or per precision.
    """
    return shift.evidence > 1 and (
        full_shift.excess < shift.excess
        or full_shift.excess * shift.total_precision < shift.excess * full_shift.total_precision
    )
