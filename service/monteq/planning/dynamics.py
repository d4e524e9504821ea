"""The dynamics of an MDP, known or estimated, as sparse arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import block_array, csr_array

from monteq.core.arrays import Bools, Floats, Ints
from monteq.planning.markov_chain import RELATIVE_TOLERANCE


@dataclass(frozen=True)
class Dynamics:
    transition_matrix: csr_array  # (S·A, S); 1 − a row's sum is its termination probability
    rewards: Floats  # (S, A), expected
    available: Bools  # (S, A); a state with no available action has the value 0
    durations: Floats | float = 1.0  # (S, A), expected; used only for the average reward

    @classmethod
    def from_transitions(
        cls,
        shape: tuple[int, int],
        states: Ints,
        actions: Ints,
        probabilities: Floats,
        next_states: Ints,
        rewards: Floats,
        terminated: Bools,
        durations: Floats | None = None,
        gamma: float = 1.0,
    ) -> Self:
        """Aggregate rows of outcomes, which may repeat. A terminated row's next state is ignored.

        Each pair's probabilities are normalized, so that rounding is not read as termination.
        With `durations`, γ^duration is folded into the matrix: solve the result with γ = 1.
        """
        pair_count, is_possible = shape[0] * shape[1], probabilities > 0
        pairs = (states.astype(np.int64) * shape[1] + actions)[is_possible]
        sums = np.bincount(pairs, probabilities[is_possible], pair_count)
        normalized = probabilities[is_possible] / sums[pairs]

        def compute_expectation(values: Floats) -> Floats:
            means = np.bincount(pairs, normalized * values[is_possible], pair_count)
            return means.astype(float).reshape(shape)

        weights = normalized if durations is None else normalized * gamma ** durations[is_possible]
        continues = ~terminated[is_possible] & (weights > 0)
        entries = weights[continues], (pairs[continues], next_states[is_possible][continues])
        matrix = csr_array(entries, shape=(pair_count, shape[0]))
        mean_durations = 1.0 if durations is None else compute_expectation(durations)
        return cls(matrix, compute_expectation(rewards), (sums > 0).reshape(shape), mean_durations)

    def compute_expected_next_values(self, values: Floats) -> Floats:
        """Compute P v for each pair. Termination has the value 0."""
        return np.asarray(self.transition_matrix @ values).reshape(self.rewards.shape)

    def compute_policy_transitions(self, policy: Floats) -> csr_array:
        """Compute the (S, S) transition matrix under an (S, A) policy."""
        pairs = np.flatnonzero((policy > 0) & self.available)
        entries = policy.ravel()[pairs], (pairs // policy.shape[1], pairs)
        policy_matrix = csr_array(entries, shape=(len(policy), policy.size))
        return csr_array(policy_matrix @ self.transition_matrix)

    def make_epsilon_greedy_policy(self, greedy_actions: Ints, epsilon: float = 0.0) -> Floats:
        action_counts = self.available.sum(axis=1, keepdims=True)
        policy: Floats = epsilon * self.available / np.maximum(action_counts, 1)
        policy[np.arange(len(greedy_actions)), greedy_actions] += 1 - epsilon
        return policy

    def to_continuing_task(self, start_distribution: Floats) -> Dynamics:
        """Redirect termination to an extra last state, which restarts the episode in zero time.

        A state with no available action gets an action 0 that leads there, also in zero time.
        """
        state_count, action_count = self.rewards.shape
        available = np.vstack([self.available, np.zeros(action_count, bool)])
        available[~available.any(axis=1), 0] = True
        termination = available[:-1].ravel() * (1 - self.transition_matrix.sum(axis=1))
        termination = np.where(termination > RELATIVE_TOLERANCE, termination, 0.0)[:, None]
        starts = np.flatnonzero(start_distribution)
        entries = start_distribution[starts] / start_distribution.sum(), (0 * starts, starts)
        blocks: list[list[csr_array | None]] = [
            [self.transition_matrix, csr_array(termination)],
            [csr_array(entries, shape=(action_count, state_count)), None],
        ]
        rewards, durations = (
            np.vstack([np.where(self.available, pair_values, 0.0), np.zeros(action_count)])
            for pair_values in (self.rewards, self.durations)
        )
        return Dynamics(csr_array(block_array(blocks)), rewards, available, durations)
