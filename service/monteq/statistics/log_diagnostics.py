"""Checks of a log's behavior probabilities, and of its support for a target policy."""

import math
from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Floats
from monteq.statistics.importance_ratios import RatioStatistics

FALSE_POSITIVE_RATE = 1e-5  # of rejecting a whole table of true probabilities
ROUNDING_TOLERANCE = 0.02  # the relative rounding error that a probability may have
MAX_UNSUPPORTED_OCCUPANCY = 0.1


class PropensityViolation(NamedTuple):
    """An action that was taken more often than its logged probabilities allow."""

    state: int | None  # None where it shows only over all states together
    action: int
    factor: float


@np.errstate(all="ignore")
def find_propensity_violation(
    inverses: Floats, variances: Floats, visits: Floats
) -> PropensityViolation | None:
    """Return the most significant violation of the logged probabilities b, if there is one.

    Each visit to a state adds at most 1, in expectation, to an action's Σ 1 / b over the times
    that it was taken. That holds for any behavior policy, also one that changes. By state
    and action, `inverses` has these sums, and `variances` their Σ (1 − b) / b².
    """
    inverses, variances, visits = (
        np.concatenate([sums, sums.sum(axis=0, keepdims=True)])
        for sums in (inverses, variances, visits)
    )
    scores = np.nan_to_num(
        (inverses - (1 + ROUNDING_TOLERANCE) * visits[:, None]) / np.sqrt(variances)
    )
    state, action = divmod(int(scores.argmax()), scores.shape[1])
    if scores[state, action] <= math.sqrt(2 * math.log(scores.size / FALSE_POSITIVE_RATE)):
        return None
    factor = float(inverses[state, action] / visits[state])
    return PropensityViolation(state if state < len(visits) - 1 else None, action, factor)


class ActionCoverage(NamedTuple):
    """The target's actions that a log never shows. Arrays are by visited state and action."""

    episode_counts: Floats  # episodes that took the action there
    target: Floats
    last_ratios: Floats  # π / b of the pair, as last seen

    @property
    def unsupported_probability(self) -> Floats:
        """By state: the target's probability on them."""
        return np.asarray((self.target * (self.episode_counts == 0)).sum(axis=1))

    @property
    def unsupported_fraction(self) -> float:
        """Averaged over the visits to states."""
        return float(
            np.average(self.unsupported_probability, weights=self.episode_counts.sum(axis=1))
        )

    @np.errstate(all="ignore")
    def has_significant_gap(self, ratios: RatioStatistics, mean_length: float) -> bool:
        """Whether the behavior policy avoids them, since any log lacks some rare actions.

        By Good and Turing's argument those would weigh as much as the actions seen just once.
        The actions seen twice estimate the variance of that.
        """
        seen, missed_fraction = self.episode_counts, self.unsupported_fraction
        by_chance = self.last_ratios[seen == 1].sum()
        spread = np.sqrt((seen * self.last_ratios**2)[seen <= 2].sum())
        negligible_visits = 10 + math.sqrt(ratios.episode_count) / 4  # visits
        if missed_fraction * seen.sum() - by_chance > max(3 * spread, negligible_visits):
            return True
        # The ratios' mean shows a far smaller loss, provided that these actions can account for it.
        return bool(
            ratios.has_biased_mean and 0 < 1 - ratios.mean < 2 * missed_fraction * mean_length
        )


class SupportLimits(NamedTuple):
    """Limits on a policy's steps with a state and action that the log does not have.

    They are discounted steps per episode or, for the average reward, fractions of all steps.
    """

    missing_mass: float  # what a log that covers the policy may lack by chance
    max_by_chance: float  # the same, plus an amount that is negligible beside the standard error
    max_occupancy: float  # beyond this, a model gives no value

    @classmethod
    def from_visits(cls, visits: Floats, episode_count: float, is_average: bool) -> SupportLimits:
        """A new sample has as many unseen pairs as an old one has singletons (Good-Turing)."""
        sample_count = max(float(visits.sum()) if is_average else episode_count, 1)
        missing_mass = 2 * int(np.count_nonzero((visits > 0) & (visits <= 1))) / sample_count
        max_by_chance = missing_mass + (0.01 if is_average else 0.1 / math.sqrt(sample_count))
        return cls(missing_mass, max_by_chance, min(max_by_chance, MAX_UNSUPPORTED_OCCUPANCY))
