"""Choosing the served policy by a sequential test of one frozen challenger at a time.

The greedy policy of successive networks oscillates, so a network is served only after it has
played enough segments. Without such segments, as in a log, the latest network is served.
"""

import math
from typing import Literal

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.segment_statistics import (
    STATISTICS_SIZE,
    Estimate,
    SegmentStatistics,
)
from monteq.core.arrays import Floats
from monteq.core.network import MIN_NETWORK_POLICY_ID, NetworkPolicy
from monteq.core.network_behavior import BASELINE_POLICY_ID, NO_POLICY_ID

type Criterion = Literal["discounted_return", "score", "reward_rate"]

# The scalars at the start of the stored vector. The first four depend on the criterion.
_HAS_REFERENCE, _FIRST_MEAN, _BEST_LOWER_BOUND, _PRIOR_VARIANCE = range(4)
_TESTED_ID, _SERVED_SINCE_STEP, _HAS_LATE_SEGMENTS, _SCALAR_COUNT = range(4, 8)
SELECTION_SIZE = _SCALAR_COUNT + 4 * STATISTICS_SIZE


class ModelSelector:
    """A mutable view of SELECTION_SIZE numbers, and the networks that they describe."""

    def __init__(
        self,
        vector: Floats,
        served: NetworkPolicy | None,
        challenger: NetworkPolicy | None,
        has_baseline: bool,
    ) -> None:
        self._scalars, self.served, self.challenger = vector[:_SCALAR_COUNT], served, challenger
        self.vector, self._has_baseline = vector, has_baseline
        self._statistics = list(map(SegmentStatistics, vector[_SCALAR_COUNT:].reshape(4, -1)))
        # `served_statistics` omits the segments that won the test, whose mean is biased upwards.
        self._incumbent, self._challenger = self._statistics[:2]
        self.served_statistics, self.baseline_statistics = self._statistics[2:]

    @property
    def follows_baseline(self) -> bool:
        return self._has_baseline and self.served is None

    def add_segments(self, policy_ids: Floats, measures: Floats, decay_factor: float) -> None:
        for statistics in self._statistics:
            statistics.decay(decay_factor)
        if self._scalars[_HAS_REFERENCE]:  # the best of the past may no longer be attainable
            first, best = self._scalars[_FIRST_MEAN], self._scalars[_BEST_LOWER_BOUND]
            self._scalars[_BEST_LOWER_BOUND] -= (1 - decay_factor) * (best - first)
        served_id = BASELINE_POLICY_ID if self.follows_baseline else _get_id(self.served)
        is_retired = (policy_ids != served_id) & (policy_ids != _get_id(self.challenger))
        if (is_retired & (policy_ids >= MIN_NETWORK_POLICY_ID)).any():
            self._scalars[_HAS_LATE_SEGMENTS] = True
        for statistics, policy_id in (
            (self._incumbent, served_id),
            (self.served_statistics, served_id),
            (self._challenger, _get_id(self.challenger)),
            (self.baseline_statistics, BASELINE_POLICY_ID),
        ):
            if policy_id != NO_POLICY_ID:
                statistics.add_segments(measures[policy_ids == policy_id])

    def reset_statistics(self) -> None:
        """Forget all measurements, since the segments now measure something else."""
        self.vector[:] = 0

    def reset_reference(self) -> None:
        """Forget the values that are in units of the previous criterion."""
        self._scalars[:_TESTED_ID] = 0

    def get_segment_fractions(self) -> tuple[float, float]:
        """Return the fractions of the segments that the served policy and the challenger play."""
        if self.challenger is None:
            return hp.UNCHALLENGED_SERVED_FRACTION, 0.0
        if self.follows_baseline and self._incumbent.count < hp.MIN_BASELINE_SEGMENTS:
            return hp.CHALLENGER_FRACTION, hp.SERVED_FRACTION
        return hp.SERVED_FRACTION, hp.CHALLENGER_FRACTION

    def serve_untested(self, latest: NetworkPolicy) -> None:
        if _get_id(self.served) != latest.policy_id:
            self.served, self.challenger = latest, None
            self.reset_statistics()

    def update(self, latest: NetworkPolicy, criterion: Criterion, step_count: float) -> None:
        """Promote or reject the challenger if its test has ended, and start the next test."""
        incumbent: Estimate = getattr(self._incumbent, criterion)
        if not incumbent.count and not self.follows_baseline:
            if step_count >= 2 * self._scalars[_SERVED_SINCE_STEP]:  # allow for segments in flight
                self.serve_untested(latest)
                self._scalars[_SERVED_SINCE_STEP] = step_count
            return
        challenger: Estimate = getattr(self._challenger, criterion)
        if incumbent.count:
            self._update_reference(incumbent)
        if self.challenger and incumbent.count and challenger.count:
            is_stale = self.challenger.policy_id != latest.policy_id
            verdict = self._test_challenger(incumbent, challenger, step_count, is_stale)
            if verdict is not None:
                self._end_test(challenger, is_promoted=verdict)
        is_new = latest.policy_id not in (self._scalars[_TESTED_ID], _get_id(self.served))
        # Parallel simulators may be playing a challenger that has no segments yet.
        is_unplayed = not (challenger.count or self._scalars[_HAS_LATE_SEGMENTS])
        if is_new and (self.challenger is None or is_unplayed):
            self.challenger, self._scalars[_TESTED_ID] = latest, latest.policy_id
            self._challenger.vector[:] = 0

    def _update_reference(self, incumbent: Estimate) -> None:
        if not self._scalars[_HAS_REFERENCE]:
            self._scalars[:_PRIOR_VARIANCE] = 1, incumbent.mean, incumbent.mean
        if incumbent.count >= hp.MIN_TEST_SEGMENTS:
            lower_bound = incumbent.mean - hp.ANCHOR_Z * self._compute_standard_error(incumbent)
            self._scalars[_BEST_LOWER_BOUND] = max(self._scalars[_BEST_LOWER_BOUND], lower_bound)

    def _compute_standard_error(self, estimate: Estimate) -> float:
        """Add one pseudo-observation of the prior variance, since a few returns may all agree."""
        sum_of_squares = np.nan_to_num(estimate.variance) * (estimate.count - 1)
        return math.sqrt(sum_of_squares + self._scalars[_PRIOR_VARIANCE]) / estimate.count

    def _test_challenger(
        self, incumbent: Estimate, challenger: Estimate, step_count: float, is_stale: bool
    ) -> bool | None:
        """Return whether to promote the challenger, or None to continue the test."""
        gain, challenger_error = (
            challenger.mean - incumbent.mean,
            self._compute_standard_error(challenger),
        )
        error = math.hypot(challenger_error, self._compute_standard_error(incumbent))
        tested_fraction = self._challenger.step_count / step_count
        if is_stale and gain < -hp.REJECTION_Z * error:
            return False
        min_count = min(hp.MIN_TEST_SEGMENTS, 1 + math.ceil(incumbent.count / 4))
        if self.follows_baseline:
            min_count = hp.MIN_BASELINE_SEGMENTS
        if challenger.count < min_count or tested_fraction < hp.MIN_TEST_FRACTION:
            return None
        if self.follows_baseline:
            if incumbent.count >= min_count and gain > hp.BASELINE_Z * error:
                return True
            is_promising = gain > hp.PROMOTION_Z * error
        else:
            # On a noisy task a small gain cannot be shown in time, so a network that has seen more
            # data also wins if it is shown to be within a margin of the best policy so far.
            best, first = self._scalars[_BEST_LOWER_BOUND], self._scalars[_FIRST_MEAN]
            threshold = best - max(
                hp.NONINFERIORITY_MARGIN * (best - first),
                hp.NOISE_MARGIN * math.sqrt(self._scalars[_PRIOR_VARIANCE]),
            )
            is_noninferior = challenger.mean - hp.PROMOTION_Z * challenger_error > threshold
            if gain > hp.PROMOTION_Z * error or (is_noninferior and gain > -hp.TIE_Z * error):
                return True
            is_promising = False
        if is_stale and tested_fraction >= hp.MAX_TEST_FRACTION * (1 + is_promising):
            return gain > 0 and not self.follows_baseline
        return None

    def _end_test(self, challenger: Estimate, is_promoted: bool) -> None:
        if challenger.count >= 2:
            prior = self._scalars[_PRIOR_VARIANCE] or challenger.variance
            change = hp.PRIOR_VARIANCE_RATE * (challenger.variance - prior)
            self._scalars[_PRIOR_VARIANCE] = prior + change
        if is_promoted:
            self.served = self.challenger
            self._incumbent.vector[:], self.served_statistics.vector[:] = self._challenger.vector, 0
        self.challenger, self._challenger.vector[:] = None, 0


def _get_id(policy: NetworkPolicy | None) -> int:
    return policy.policy_id if policy else NO_POLICY_ID
