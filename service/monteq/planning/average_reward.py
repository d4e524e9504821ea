"""Average reward per unit of time in a continuing task (Puterman, chapters 9 and 11).

From each state a policy has a gain g, its reward rate, and a bias h, its total reward in excess of
g. With durations τ they satisfy h = r − g τ + P h, and h has a stationary mean of 0.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array, diags_array

from monteq.core.arrays import Bools, Floats, Ints
from monteq.planning import policy_iteration
from monteq.planning.dynamics import Dynamics
from monteq.planning.markov_chain import MarkovChain, find_closed_classes

_INITIAL_POLICY_GAMMA = 0.999  # per step of mean duration, to find an initial policy
_TIE_TOLERANCE = 1e-9


class GainBiasEvaluation:
    """A policy's gains (`rates`) and biases. They are NaN if it can enter a zero-duration cycle.

    Each closed class has one reference state, and a renewal cycle lies between two visits to it.
    The gain of the class is a cycle's expected reward divided by its expected duration.
    """

    def __init__(self, dynamics: Dynamics, policy: Floats) -> None:
        self._transition_matrix = matrix = dynamics.compute_policy_transitions(policy)
        rewards, self.durations = (
            np.where(dynamics.available, policy * pair_values, 0.0).sum(axis=1)
            for pair_values in (dynamics.rewards, dynamics.durations)
        )
        self._classes, self._is_recurrent = find_closed_classes(matrix)
        self._is_reference = _select_reference_states(matrix, self._classes, self._is_recurrent)
        self.chain = MarkovChain(csr_array(matrix @ diags_array(1.0 * ~self._is_reference)))
        visits = self.chain.compute_expected_visits(self._is_reference.astype(float))
        self._cycle_visits = np.where(self._is_recurrent, visits, 0.0)
        with np.errstate(all="ignore"):
            rates = self._sum_over_cycle(rewards) / self._sum_over_cycle(self.durations)
        has_zero_duration = self._is_recurrent & ~np.isfinite(rates)
        self.rates = self._average_over_classes(np.where(has_zero_duration, 0.0, rates))
        biases = self.chain.compute_expected_sums(rewards - self.rates * self.durations)
        self.biases = self.subtract_stationary_mean(biases)
        if has_zero_duration.any():
            entry_probabilities = self._average_over_classes(has_zero_duration.astype(float))
            is_undefined = entry_probabilities > _TIE_TOLERANCE
            self.rates[is_undefined] = self.biases[is_undefined] = np.nan

    def subtract_stationary_mean(self, values: Floats) -> Floats:
        with np.errstate(invalid="ignore"):
            means = self._sum_over_cycle(values) / self._sum_over_cycle(np.ones(len(values)))
        return values - self._average_over_classes(means)

    def compute_visit_rates(self, start_distribution: Floats) -> Floats:
        """Compute each state's long-run visits per unit of time."""
        arrivals = self.chain.compute_expected_visits(start_distribution) @ self._transition_matrix
        class_probabilities = np.bincount(
            self._classes, np.where(self._is_reference, arrivals, 0.0)
        )
        visits = class_probabilities[self._classes] * self._cycle_visits
        with np.errstate(all="ignore"):
            return np.nan_to_num(visits / self._sum_over_cycle(self.durations))

    def _sum_over_cycle(self, terms: Floats) -> Floats:
        """Compute the expected sum of `terms` over one cycle of each recurrent state's class."""
        return np.bincount(self._classes, self._cycle_visits * terms).astype(float)[self._classes]

    def _average_over_classes(self, class_values: Floats) -> Floats:
        """Compute each state's expectation of `class_values` over the class that absorbs it."""
        reference_values = np.where(self._is_reference, class_values, 0.0)
        if np.count_nonzero(self._is_reference) == 1:
            return np.full(len(class_values), reference_values.sum())
        expectations = self.chain.compute_expected_sums(self._transition_matrix @ reference_values)
        return np.where(self._is_recurrent, class_values, expectations)


def _select_reference_states(matrix: csr_array, classes: Ints, is_recurrent: Bools) -> Bools:
    """Select each closed class's most visited state: long cycles cannot be summed accurately."""
    chain = MarkovChain(_INITIAL_POLICY_GAMMA * matrix)
    order = np.lexsort((-chain.compute_expected_visits(is_recurrent.astype(float)), classes))
    is_most_visited = np.zeros(len(classes), bool)
    is_most_visited[order[np.unique(classes[order], return_index=True)[1]]] = True
    return is_most_visited & is_recurrent


@dataclass(frozen=True)
class AverageRewardSolution(policy_iteration.Solution):
    """Its `values` are the biases, and `q` is r − g τ + P h."""

    rates: Floats


def compute_action_values(dynamics: Dynamics, evaluation: GainBiasEvaluation) -> Floats:
    net_rewards = dynamics.rewards - evaluation.rates[:, None] * dynamics.durations
    net_dynamics = replace(dynamics, rewards=net_rewards)
    return policy_iteration.compute_action_values(net_dynamics, 1.0, evaluation.biases)


def solve_average_reward(dynamics: Dynamics, epsilon: float = 0.0) -> AverageRewardSolution:
    """Run Howard's multichain policy iteration: improve the gain first, and then the bias."""
    states, discounted = np.arange(len(dynamics.rewards)), _build_discounted_dynamics(dynamics)
    actions = policy_iteration.solve_mdp(discounted, _INITIAL_POLICY_GAMMA, epsilon).greedy_actions
    seen_policies: set[bytes] = set()
    while actions.tobytes() not in seen_policies:
        seen_policies.add(actions.tobytes())
        policy = dynamics.make_epsilon_greedy_policy(actions, epsilon)
        evaluation = GainBiasEvaluation(dynamics, policy)
        rates, biases = evaluation.rates, evaluation.biases
        q = compute_action_values(dynamics, evaluation)
        solution = AverageRewardSolution(actions, biases, q, rates)
        next_rates = dynamics.compute_expected_next_values(rates)
        is_best = _find_best_actions(next_rates, dynamics.available, rates)
        if is_best[states, actions].all():
            is_best = _find_best_actions(q, is_best, dynamics.rewards[dynamics.available], biases)
        actions = np.where(is_best[states, actions], actions, is_best.argmax(axis=1))
    return solution


def _build_discounted_dynamics(dynamics: Dynamics) -> Dynamics:
    """Discount each step by its duration, with a minimum so that every cycle is discounted.

    Adding a constant reward per unit of time preserves the ranking of policies, and makes any
    progress preferable to a zero-duration cycle.
    """
    durations = np.broadcast_to(dynamics.durations, dynamics.rewards.shape)
    mean_duration = durations[dynamics.available].mean() or 1.0
    discounts = _INITIAL_POLICY_GAMMA ** np.maximum(durations.ravel() / mean_duration - 1, -0.999)
    rate_offset = 2 * max(-dynamics.rewards[dynamics.available].min(), 0.0) / mean_duration
    matrix = csr_array(diags_array(discounts) @ dynamics.transition_matrix)
    rewards = dynamics.rewards + rate_offset * durations
    return replace(dynamics, transition_matrix=matrix, rewards=rewards)


def _find_best_actions(scores: Floats, is_candidate: Bools, *scales: Floats) -> Bools:
    """Find the candidates that tie for a row's best score, to a tolerance relative to `scales`."""
    scores = np.where(is_candidate, np.nan_to_num(scores, nan=-np.inf), -np.inf)
    tolerance = _TIE_TOLERANCE * max(np.abs(np.nan_to_num(scale)).max() for scale in scales)
    return np.asarray(is_candidate & (scores >= scores.max(axis=1, keepdims=True) - tolerance))
