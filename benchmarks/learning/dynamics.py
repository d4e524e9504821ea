"""Tabular tasks with known dynamics, and exact policy evaluation on them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve

from benchmarks.learning.compiled_environment import TABULAR_DYNAMICS, CompiledEnvironment

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# (probability, next state, reward, terminated), as in Gymnasium's `P[s][a]`.
Outcome = tuple[float, int, float, bool]
NO_ACTION = -1
MAX_DISCOUNT = 1 - 1e-10  # replaces γ = 1, where a nonterminating policy's system is singular


@dataclass(frozen=True)
class Task:
    """A finite MDP in compressed sparse row form.

    The outcomes of pair (s, a) run from `offsets[s * action_count + a]` to the next offset. An
    illegal pair has none. A learner observes state s as `observations[s]`, which is s in every task
    but Blackjack. A policy has one row for each of the `state_count` observations.
    """

    action_count: int
    gamma: float
    time_limit: int
    start_distribution: Floats
    observations: Ints
    offsets: Ints
    probabilities: Floats
    next_states: Ints
    rewards: Floats
    terminated: Bools
    reward_noise: float = 0.0  # standard deviation of Gaussian noise added to each reward
    cap_regret_scale: bool = True
    labels: list[str] | None = None  # if set, learners get open states and legal-action masks
    tolerance: float = 0.05  # the regret at which the task counts as solved
    is_average_reward: bool = False  # the learner's objective; `gamma` then only scores policies

    @classmethod
    def tabulate(
        cls,
        get_outcomes: Callable[[int, int], Iterable[Outcome]],
        start_distribution: Floats,
        action_count: int,
        gamma: float,
        time_limit: int,
        **options: Any,
    ) -> Self:
        outcomes_by_pair = [
            [outcome for outcome in get_outcomes(state, action) if outcome[0] > 0]
            for state in range(len(start_distribution))
            for action in range(action_count)
        ]
        table = np.array(list(chain.from_iterable(outcomes_by_pair)), np.float64)
        return cls(
            action_count=action_count,
            gamma=gamma,
            time_limit=time_limit,
            start_distribution=start_distribution,
            observations=options.pop("observations", np.arange(len(start_distribution))),
            offsets=np.cumsum([0, *map(len, outcomes_by_pair)]),
            probabilities=table[:, 0].copy(),
            next_states=table[:, 1].astype(np.int64),
            rewards=table[:, 2].copy(),
            terminated=table[:, 3].astype(bool),
            **options,
        )

    def scale_rewards(self, factor: float) -> Self:
        return replace(self, rewards=self.rewards * factor, reward_noise=self.reward_noise * factor)

    @cached_property
    def state_count(self) -> int:
        return int(self.observations.max()) + 1

    @cached_property
    def cumulative_probabilities(self) -> Floats:
        """Cumulative sums within each pair, for sampling outcomes."""
        pairs = np.split(self.probabilities, self.offsets[1:-1])
        return np.concatenate([pair.cumsum() for pair in pairs])

    @cached_property
    def illegal_mask(self) -> Bools:
        return (np.diff(self.offsets) == 0).reshape(-1, self.action_count)[: self.state_count]

    @cached_property
    def compiled_environment(self) -> CompiledEnvironment:
        return CompiledEnvironment(
            dynamics_id=TABULAR_DYNAMICS,
            gamma=float(self.gamma),
            time_limit=self.time_limit,
            illegal_mask=self.illegal_mask,
            cumulative_start_probabilities=self.start_distribution.cumsum(),
            observations=self.observations,
            offsets=self.offsets,
            cumulative_probabilities=self.cumulative_probabilities,
            next_states=self.next_states,
            rewards=self.rewards,
            terminated=self.terminated,
            reward_noise=float(self.reward_noise),
            optimal_value=self.optimal_value,
            optimal_values=self.optimal_q.max(axis=1),
            optimal_q=self.optimal_q,
        )

    def build_greedy_policy(self, greedy_actions: Ints) -> Floats:
        return build_greedy_policy(greedy_actions, self.illegal_mask)

    def build_uniform_policy(self) -> Floats:
        return build_greedy_policy(np.full(self.state_count, NO_ACTION), self.illegal_mask)

    def evaluate_policy(self, policy: Floats) -> float:
        """Compute the expected discounted return from the start, with no time limit."""
        return float(self.start_distribution @ self._solve_state_values(policy[self.observations]))

    def compute_true_values(self, policy: Floats) -> tuple[Floats, Floats]:
        """Compute V and Q by observation, with NaN where an observation aliases several states."""
        values = self._solve_state_values(policy[self.observations])
        nan_if_aliased = np.where(np.bincount(self.observations) == 1, 1, np.nan)
        q = self._compute_q(values)
        return values[: self.state_count] * nan_if_aliased, q[: self.state_count] * nan_if_aliased[
            :, None
        ]

    def compute_regret(self, greedy_actions: Ints) -> float:
        value = self.evaluate_policy(build_greedy_policy(greedy_actions, self.illegal_mask))
        return (self.optimal_value - value) / self.regret_scale

    @cached_property
    def regret_scale(self) -> float:
        """The optimal policy's gain over the uniform policy, capped at |V*|.

        Without the cap, if the uniform policy is catastrophic, any policy that avoids the
        catastrophe would meet the tolerance.
        """
        gain = self.optimal_value - self.uniform_policy_value
        return (min(gain, abs(self.optimal_value)) if self.cap_regret_scale else gain) or 1.0

    @cached_property
    def uniform_policy_value(self) -> float:
        return self.evaluate_policy(self.build_uniform_policy())

    @cached_property
    def optimal_value(self) -> float:
        return float(self.start_distribution @ self.optimal_q.max(axis=1))

    @cached_property
    def optimal_q(self) -> Floats:
        """Q* by policy iteration, with one row per true state, not per observation."""
        values = self._solve_state_values(self.build_uniform_policy()[self.observations])
        while True:
            improved_values = self._solve_state_values(
                np.eye(self.action_count)[self._compute_q(values).argmax(axis=1)]
            )
            if (improved_values - values).max() <= 1e-9 * np.abs(improved_values).max():
                return self._compute_q(improved_values)
            values = improved_values

    @cached_property
    def optimal_score(self) -> float:
        """The optimal policy's discounted return within the time limit."""
        states = np.arange(len(self.start_distribution))
        optimal_pairs = states * self.action_count + self.optimal_q.argmax(axis=1)
        transitions, values = self._transition_matrix[optimal_pairs], np.zeros(len(optimal_pairs))
        for _ in range(self.time_limit):
            values = self._mean_rewards[optimal_pairs] + self.gamma * (transitions @ values)
        return float(self.start_distribution @ values)

    @cached_property
    def value_range(self) -> tuple[float, float]:
        """The minimum and maximum of V* over the reachable states."""
        reached, previously_reached = self.start_distribution > 0, None
        while not np.array_equal(reached, previously_reached):
            inflow = np.repeat(reached, self.action_count) @ self._transition_matrix
            reached, previously_reached = reached | (inflow > 0), reached
        values = self.optimal_q[reached].max(axis=1)
        return float(values.min()), float(values.max())

    @cached_property
    def reward_scale(self) -> float:
        """The mean absolute reward of a legal pair, with its noise."""
        legal_pair_count = np.count_nonzero(np.diff(self.offsets))
        return float(
            self.probabilities @ np.hypot(self.rewards, self.reward_noise) / legal_pair_count
        )

    @cached_property
    def _mean_rewards(self) -> Floats:
        counts = np.diff(self.offsets)
        pairs = np.repeat(np.arange(len(counts)), counts)
        return np.bincount(pairs, self.probabilities * self.rewards, len(counts))

    @cached_property
    def _transition_matrix(self) -> sparse.csr_array:
        """P(next state and not terminated | pair), with shape (pairs, states)."""
        probabilities = np.where(self.terminated, 0, self.probabilities)
        shape = (len(self.offsets) - 1, len(self.start_distribution))
        return sparse.csr_array((probabilities, self.next_states, self.offsets), shape, copy=True)

    def _compute_q(self, values: Floats) -> Floats:
        q = self._mean_rewards + min(self.gamma, MAX_DISCOUNT) * (self._transition_matrix @ values)
        return np.where(np.diff(self.offsets) > 0, q, -np.inf).reshape(-1, self.action_count)

    def _solve_state_values(self, policy: Floats) -> Floats:
        states, actions = policy.nonzero()
        policy_matrix = sparse.csr_array(
            (policy[states, actions], (states, states * self.action_count + actions)),
            shape=(len(policy), policy.size),
        )
        transitions = min(self.gamma, MAX_DISCOUNT) * (policy_matrix @ self._transition_matrix)
        system = sparse.eye_array(len(policy)) - transitions
        return np.asarray(
            spsolve(system.tocsc(), policy_matrix @ self._mean_rewards), dtype=np.float64
        )


def build_greedy_policy(greedy_actions: Ints, illegal_mask: Bools) -> Floats:
    """Build the policy that takes `greedy_actions[s]`, or a uniform legal one at `NO_ACTION`."""
    is_selected = np.where(
        greedy_actions[:, None] == NO_ACTION,
        ~illegal_mask,
        greedy_actions[:, None] == np.arange(illegal_mask.shape[1]),
    )
    return is_selected / is_selected.sum(axis=1, keepdims=True)


def create_one_hot_distribution(state: int, state_count: int) -> Floats:
    return np.eye(1, state_count, state)[0]


def create_uniform_distribution(state_count: int) -> Floats:
    return np.full(state_count, 1 / state_count)
