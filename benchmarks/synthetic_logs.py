"""Synthetic logs with known true values, for `benchmarks/coverage.py`."""

from dataclasses import dataclass

import numpy as np

from benchmarks.learning import simulator
from benchmarks.learning.dynamics import Floats, Task
from benchmarks.learning.public_tasks import load_clinician_policy
from monteq.core.batch import FINAL_TERMINATED, Batch, compute_offsets

LOOP_PROBABILITY, LOOP_GAMMA = 0.8, 0.9
LOOP_VALUE = 1 / (1 - LOOP_PROBABILITY * LOOP_GAMMA)
RandomGenerator = np.random.Generator


@dataclass(frozen=True)
class Bandit:
    """One-step episodes in one state, with Bernoulli rewards at each action's success rate."""

    row_count: int
    success_rates: Floats
    behavior_policy: Floats
    target_policy: Floats
    has_skewed_rewards: bool = False  # if set, a success has a log-normal reward with mean 1

    def sample_batch(self, rng: RandomGenerator) -> Batch:
        actions = rng.choice(
            len(self.success_rates), self.row_count, p=self.behavior_policy
        ).astype(np.int32)
        rewards = 1.0 * (rng.random(self.row_count) < self.success_rates[actions])
        if self.has_skewed_rewards:
            rewards *= rng.lognormal(-0.5, 1, self.row_count)
        finals = np.full(self.row_count, FINAL_TERMINATED, np.int32)
        offsets = np.arange(self.row_count + 1)
        return Batch(offsets, 0 * actions, actions, rewards, finals, self.behavior_policy[actions])

    @property
    def target_value(self) -> float:
        return float(self.target_policy @ self.success_rates)

    @property
    def value_difference(self) -> float:
        return round(self.target_value - float(self.behavior_policy @ self.success_rates), 12)


def create_bandits() -> dict[str, Bandit]:
    def create_null_bandit(
        row_count: int, rate: float, target_policy: Floats, skewed: bool = False
    ) -> Bandit:
        ones = np.ones(len(target_policy))
        return Bandit(row_count, rate * ones, ones / len(ones), target_policy, skewed)

    def create_first_action_policy(action_count: int) -> Floats:
        return np.eye(action_count)[0]

    skewed_policy = np.random.default_rng(0).dirichlet(np.full(80, 0.3))
    rare_action_policy, uniform_policy = np.array([0.02, 0.98]), np.array([0.5, 0.5])
    return {
        "2,000 rows, 20 actions, 99% succeed": create_null_bandit(
            2000, 0.99, create_first_action_policy(20)
        ),
        "10,000 rows, 80 actions, 0.38% succeed, an uneven target": create_null_bandit(
            10_000, 0.0038, skewed_policy
        ),
        "5,000 rows, 4 actions, 30% succeed": create_null_bandit(
            5000, 0.3, create_first_action_policy(4)
        ),
        "200 rows, 2 actions, 3% succeed": create_null_bandit(
            200, 0.03, create_first_action_policy(2)
        ),
        "3,000 rows, 10 actions, 10% buy for a log-normal sum": create_null_bandit(
            3000, 0.1, create_first_action_policy(10), True
        ),
        "4,000 rows, a rare action succeeds 4% against 1%": Bandit(
            4000, np.array([0.04, 0.01]), rare_action_policy, uniform_policy
        ),
        "4,000 rows, 4 actions, one succeeds 36% against 30%": Bandit(
            4000, np.array([0.36, 0.3, 0.3, 0.3]), np.full(4, 0.25), create_first_action_policy(4)
        ),
    }


def sample_uniform_decisions(row_count: int, success_rates: Floats, rng: RandomGenerator) -> Batch:
    """Sample one-step episodes under the uniform policy. `success_rates` is (states, actions)."""
    states, actions = (
        rng.integers(size, size=row_count, dtype=np.int32) for size in success_rates.shape
    )
    rewards = 1.0 * (rng.random(row_count) < success_rates[states, actions])
    finals, probabilities = (
        np.full(row_count, FINAL_TERMINATED, np.int32),
        np.full(row_count, 1 / success_rates.shape[1]),
    )
    return Batch(np.arange(row_count + 1), states, actions, rewards, finals, probabilities)


@dataclass(frozen=True)
class Chain:
    """`horizon` binary actions, with the time step as state. A policy is P(action = 1).

    Reward types: `steady` rewards each action 1, with noise; `final` is a terminal Bernoulli reward
    whose rate grows with the number of 1s; `noise` ignores the actions; `jackpot` is 1 only if
    every action was 1.
    """

    horizon: int
    reward_type: str
    behavior_probability: float = 0.5
    gamma: float = 0.95

    def sample_batch(self, episode_count: int, rng: RandomGenerator, copy_count: int = 1) -> Batch:
        """Sample `episode_count` episodes on each of `copy_count` chains with disjoint states."""
        total_episodes, horizon = episode_count * copy_count, self.horizon
        actions = rng.random((total_episodes, horizon)) < self.behavior_probability
        rewards = np.zeros(actions.shape)
        if self.reward_type == "final":
            rewards[:, -1] = rng.random(total_episodes) < 0.1 + 0.8 * actions.mean(axis=1)
        elif self.reward_type == "jackpot":
            rewards[:, -1] = actions.all(axis=1)
        else:
            rewards = rng.integers(-1, 2, actions.shape) + 2.0 * actions * (
                self.reward_type == "steady"
            )
        return Batch(
            np.arange(total_episodes + 1) * horizon,
            np.resize(np.arange(copy_count * horizon, dtype=np.int32), actions.size),
            actions.ravel().astype(np.int32),
            rewards.ravel(),
            np.full(total_episodes, FINAL_TERMINATED, np.int32),
            np.where(actions, self.behavior_probability, 1 - self.behavior_probability).ravel(),
        )

    def compute_q(self, target_probability: float) -> Floats:
        """Compute Q when earlier actions follow the behavior policy and later ones the target."""
        steps_before, action = np.arange(self.horizon)[:, None], np.arange(2)
        steps_after, gamma = self.horizon - 1 - steps_before, self.gamma
        if self.reward_type == "final":
            expected_ones = (
                steps_before * self.behavior_probability + action + steps_after * target_probability
            )
            return gamma**steps_after * (0.1 + 0.8 * expected_ones / self.horizon)
        if self.reward_type == "jackpot":
            return (
                gamma**steps_after
                * self.behavior_probability**steps_before
                * action
                * target_probability**steps_after
            )
        future_return = target_probability * gamma * (1 - gamma**steps_after) / (1 - gamma)
        return 2 * (action + future_return) * (self.reward_type == "steady")

    def compute_state_values(self, target_probability: float) -> Floats:
        return self.compute_q(target_probability) @ [1 - target_probability, target_probability]


def sample_self_loop_batch(state_count: int, episode_count: int, rng: RandomGenerator) -> Batch:
    """Sample `episode_count` episodes per state. Self-loops correlate an episode's returns."""
    lengths = rng.geometric(1 - LOOP_PROBABILITY, state_count * episode_count)
    states = np.arange(state_count, dtype=np.int32).repeat(episode_count).repeat(lengths)
    rewards = rng.integers(0, 3, len(states)).astype(float)
    finals = np.full(len(lengths), FINAL_TERMINATED, np.int32)
    return Batch(compute_offsets(lengths), states, np.zeros_like(states), rewards, finals)


def sample_task_batch(
    task: Task, policy: Floats, episode_count: int, rng: RandomGenerator
) -> Batch:
    episodes = simulator.simulate_episodes(task, policy, episode_count, rng)
    return Batch(
        episodes.offsets,
        episodes.states.astype(np.int32),
        episodes.actions.astype(np.int32),
        episodes.rewards,
        np.where(episodes.truncated, episodes.final_states, FINAL_TERMINATED).astype(np.int32),
        policy[episodes.states, episodes.actions],
    )


def create_sepsis_target_policies() -> dict[str, Floats]:
    """Create targets for the clinicians' log. Those mixed with uniform take unsupported actions."""
    clinicians = load_clinician_policy()
    sharpened = clinicians**1.2 / (clinicians**1.2).sum(axis=1, keepdims=True)
    modal = np.eye(clinicians.shape[1])[clinicians.argmax(axis=1)]
    uniform = np.full_like(clinicians, 1 / clinicians.shape[1])
    return {
        "the clinicians": clinicians,
        "sharpened": sharpened,
        "10% their commonest action": 0.9 * clinicians + 0.1 * modal,
        "always their commonest action": modal,
        "sharpened, 0.2% uniform": 0.998 * sharpened + 0.002 * uniform,
        "0.1% uniform": 0.999 * clinicians + 0.001 * uniform,
        "uniform": uniform,
    }
