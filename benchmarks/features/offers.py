"""A log of one-step offers, chosen uniformly at random, with a known best offer for each customer.

In `offers` each offer's logit is linear in the features, so logistic regression is the true model.
`offers_nonlinear` adds thresholds and an interaction.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.features.task import SCORING_SEED, PolicyFunction

LOG_SIZE, TEST_SIZE, FEATURE_COUNT = 16_000, 50_000, 8
OFFERS = ["none", "voucher", "shipping", "bundle"]
MARGINS = np.array([30.0, 22.0, 25.0, 27.0])  # the reward of a purchase
FEATURE_NAMES = ["age", "spend", "visits", "recency", "basket", "tenure", "distance", "rating"]
FEATURE_MEANS = np.array([45, 800, 12, 60, 55, 900, 30, 3.5])
FEATURE_SCALES = np.array([12, 200, 3, 15, 14, 220, 7, 0.4])
INTERCEPTS = np.array([-1.4, -0.9, -1.1, -1.3])
COMMON_WEIGHTS = np.array([0.1, 0.4, 0.3, -0.4, 0, 0.1, 0, 0])
OFFER_WEIGHTS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0, 0],
        [-0.3, -0.4, 0, 0.4, 0, 0, 0, 0],
        [0, 0, 0, 0, -0.3, 0, 0.5, 0],
        [0.2, 0, 0.3, 0, 0.4, -0.2, 0, 0],
    ]
)


class OfferLog(NamedTuple):
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


@dataclass(frozen=True)
class OfferTask:
    name: str
    is_linear: bool

    def compute_mean_rewards(self, states: np.ndarray) -> np.ndarray:
        scores = (states - FEATURE_MEANS) / FEATURE_SCALES
        logits = INTERCEPTS + scores @ (COMMON_WEIGHTS + OFFER_WEIGHTS).T
        if not self.is_linear:
            logits[:, 1] += 0.9 * (np.abs(scores[:, 0]) > 1) - 0.3
            logits[:, 2] += 0.5 * scores[:, 2] * scores[:, 5]
            logits[:, 3] += 1.0 * ((scores[:, 7] > 0) & (scores[:, 1] > 0)) - 0.25
        return MARGINS / (1 + np.exp(-logits))

    def generate_log(self, seed: int, size: int = LOG_SIZE) -> OfferLog:
        rng = np.random.default_rng(seed)
        states = rng.normal(FEATURE_MEANS, FEATURE_SCALES, (size, FEATURE_COUNT))
        actions = rng.integers(len(OFFERS), size=size)
        mean_rewards = self.compute_mean_rewards(states)[np.arange(size), actions]
        has_purchased = rng.random(size) * MARGINS[actions] < mean_rewards
        return OfferLog(states, actions, MARGINS[actions] * has_purchased)

    def score_policy(self, policy: PolicyFunction) -> tuple[float, float]:
        """Return the expected reward and the regret per customer, on new customers."""
        states = self.generate_log(SCORING_SEED, TEST_SIZE).states
        mean_rewards = self.compute_mean_rewards(states)
        value = float(mean_rewards[np.arange(TEST_SIZE), policy(states, None)].mean())
        return value, float(mean_rewards.max(axis=1).mean()) - value


OFFER_TASKS = [OfferTask("offers", is_linear=True), OfferTask("offers_nonlinear", is_linear=False)]
