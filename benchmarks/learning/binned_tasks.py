"""Control tasks with discretized observations, whose states are therefore not Markov.

The optimal tabular policy is unknown. Regret therefore uses Gymnasium's score (the undiscounted
return within the time limit), relative to a round number near the best score observed.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import pi, prod

import numpy as np

from benchmarks.learning import physics
from benchmarks.learning.compiled_environment import CompiledEnvironment
from benchmarks.learning.dynamics import Bools, Floats, Ints, build_greedy_policy
from benchmarks.learning.simulator import simulate_episodes

SCORE_EPISODE_COUNT = 50
VALUE_EPISODE_COUNT, VALUE_TIME_LIMIT = 200, 700  # γ^700 is under 0.001


@dataclass(frozen=True)
class BinnedTask:
    dynamics_id: int
    dimensions: dict[str, tuple[float, float, int]]  # (low, high, bin count)
    action_count: int
    time_limit: int
    optimal_score: float
    score_threshold: float
    value_range: tuple[float, float]  # given to the peer algorithms, like `reward_scale`
    reward_scale: float = 1.0
    gamma: float = 0.99
    labels: None = None

    @cached_property
    def state_count(self) -> int:
        return prod(count for _, _, count in self.dimensions.values())

    @cached_property
    def illegal_mask(self) -> Bools:
        return np.zeros((self.state_count, self.action_count), bool)

    @cached_property
    def compiled_environment(self) -> CompiledEnvironment:
        bins = np.array(list(self.dimensions.values()), np.float64)
        return CompiledEnvironment(
            self.dynamics_id, self.gamma, self.time_limit, self.illegal_mask, bins
        )

    @cached_property
    def regret_scale(self) -> float:
        return self.optimal_score - self.estimate_score(np.ones(self.illegal_mask.shape))

    @property
    def tolerance(self) -> float:
        return (self.optimal_score - self.score_threshold) / self.regret_scale

    def estimate_score(self, policy: Floats) -> float:
        episodes = simulate_episodes(self, policy, SCORE_EPISODE_COUNT, np.random.default_rng(0))
        return float(episodes.scores.mean())

    def compute_regret(self, greedy_actions: Ints) -> float:
        score = self.estimate_score(build_greedy_policy(greedy_actions, self.illegal_mask))
        return (self.optimal_score - score) / self.regret_scale

    def evaluate_policy(self, policy: Floats) -> float:
        """Estimate the discounted return from the start, with negligible truncation error."""
        long_task = replace(self, time_limit=VALUE_TIME_LIMIT)
        episodes = simulate_episodes(
            long_task, policy, VALUE_EPISODE_COUNT, np.random.default_rng(0)
        )
        episode_starts = np.repeat(episodes.offsets[:-1], np.diff(episodes.offsets))
        discounts = self.gamma ** (np.arange(len(episode_starts)) - episode_starts)
        return float(discounts @ episodes.rewards / VALUE_EPISODE_COUNT)


def create_mountain_car() -> BinnedTask:
    dimensions = {"position": (-1.2, 0.6, 20), "speed": (-0.07, 0.07, 20)}
    return BinnedTask(physics.MOUNTAIN_CAR, dimensions, 3, 200, -100, -140, (-70, 0))


def create_cart_pole() -> BinnedTask:
    dimensions = {
        "position": (-2.4, 2.4, 3),
        "speed": (-2, 2, 4),
        "angle": (-0.21, 0.21, 8),
        "spin": (-2, 2, 8),
    }
    return BinnedTask(physics.CART_POLE, dimensions, 2, 500, 500, 475, (0, 100))


def create_acrobot() -> BinnedTask:
    angle = (-pi, pi, 4)
    dimensions = {
        "upper": angle,
        "lower": angle,
        "upper_spin": (-6, 6, 6),
        "lower_spin": (-12, 12, 6),
    }
    return BinnedTask(physics.ACROBOT, dimensions, 3, 500, -80, -150, (-60, 0))


def create_pendulum() -> BinnedTask:
    """Create Pendulum with three torques: minimum, zero and maximum."""
    dimensions = {"angle": (-pi, pi, 21), "spin": (-8, 8, 21)}
    return BinnedTask(physics.PENDULUM, dimensions, 3, 200, -150, -250, (-350, 0), reward_scale=5)
