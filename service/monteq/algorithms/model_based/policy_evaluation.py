"""A policy's values in the empirical MDP, and their standard errors.

By the delta method, a pair's sampling error e = σ/√n acts like an error in its reward. The error of
the values is then N (π·e), where N = (I − γP)⁻¹ is the fundamental matrix. The e are independent.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from monteq.algorithms.model_based import layout
from monteq.algorithms.model_based.empirical_mdp import EmpiricalMdp
from monteq.core.arrays import Floats, Ints
from monteq.planning import average_reward
from monteq.planning.markov_chain import MarkovChain, remove_recurrent_transitions
from monteq.planning.policy_iteration import compute_action_values, evaluate_policy

# One probe vector per state gives exact variances. Above this budget of model size times probes,
# states share a probe with random signs (Hutchinson's estimator), which keeps them unbiased.
_PROBE_BUDGET = 500_000_000
_MIN_PROBE_COUNT, _MAX_PROBE_COUNT = 32, 1024
# A pair's variance is shrunk toward its state's, and that toward the model's, by so many samples.
_PAIR_PRIOR_SAMPLES, _STATE_PRIOR_SAMPLES = 3, 8


class PolicyEvaluation:
    """The evaluation of an (S, A) policy over the sampled pairs. An undefined value is NaN."""

    reward_rate: float | None = None  # the cost per unit of time that replaces discounting

    def __init__(self, model: EmpiricalMdp, policy: Floats) -> None:
        self.model, self.policy = model, policy
        self.dynamics, self.gamma = model.dynamics, model.gamma

    @cached_property
    def values(self) -> Floats:
        return evaluate_policy(self.dynamics, self.gamma, self.policy)

    @cached_property
    def q(self) -> Floats:
        return compute_action_values(self.dynamics, self.gamma, self.values)

    def count_visits(self, weights: Floats) -> Floats:
        """Compute the discounted sum of the states' `weights`, from each state."""
        return np.abs(self.compute_reward_effect(weights)) if weights.any() else weights

    def compute_state_occupancy(self) -> Floats:
        return self.chain.compute_expected_visits(self.model.start_distribution)

    def compute_discounted_next_values(self, values: Floats) -> Floats:
        return self.gamma * self.dynamics.compute_expected_next_values(values)

    def compute_reward_effect(self, rewards: Floats) -> Floats:
        """Compute the change in `values` from adding these `rewards` to the states."""
        return self.chain.compute_expected_sums(rewards)

    @cached_property
    def chain(self) -> MarkovChain:
        matrix = self.dynamics.compute_policy_transitions(self.policy)
        if self.gamma == 1:
            return MarkovChain(remove_recurrent_transitions(matrix)[0])
        return MarkovChain(self.gamma * matrix)

    @cached_property
    def observed_variance_of_mean(self) -> Floats:
        """Each pair's e², shrunk toward its state's variance or the model's if that is larger."""
        visits, sums = self.model.visits, self._sum_squared_deviations()
        degrees_of_freedom = np.maximum(visits - 1, 0)
        model_variance = sums.sum() / max(degrees_of_freedom.sum(), 1)
        state_sums = sums.sum(axis=1) + _STATE_PRIOR_SAMPLES * model_variance
        state_variances = state_sums / (degrees_of_freedom.sum(axis=1) + _STATE_PRIOR_SAMPLES)
        sums += _PAIR_PRIOR_SAMPLES * np.maximum(state_variances, model_variance)[:, None]
        return np.asarray(sums / (degrees_of_freedom + _PAIR_PRIOR_SAMPLES) / np.maximum(visits, 1))

    @cached_property
    def variance_of_mean(self) -> Floats:
        """If no outcome has ever varied, this assumes that the next may, by a typical reward."""
        visits, rewards = self.model.visits, self.model.rewards
        if self.observed_variance_of_mean.any() or not len(rewards):
            return self.observed_variance_of_mean
        variance = np.abs(rewards).mean() ** 2 / (np.maximum(visits - 1, 0).sum() + 1)
        return np.asarray(variance / np.maximum(visits, 1) ** 2)

    def compute_outcomes(self) -> tuple[Floats, Floats]:
        """By transition: r + γ V(s′) or r − rate · duration + V(s′), and its loss per unit time."""
        model = self.model
        next_values = np.nan_to_num(self.values)[model.next_states]
        if self.reward_rate is None:
            continuation = model.discounts * (next_values + model.imputed_values)
            time_cost = -math.log(model.unit_gamma or 1) * continuation
        else:
            continuation = next_values - self.reward_rate * model.durations
            time_cost = np.full(len(next_values), self.reward_rate)
        return model.rewards + continuation, time_cost

    def _sum_squared_deviations(self) -> Floats:
        model, (outcomes, time_cost) = self.model, self.compute_outcomes()
        means = model.sum_by_pair(model.probabilities * outcomes).ravel()[model.pairs]
        sums = model.counts * (outcomes - means) ** 2 + model.reward_squared_deviations
        if (times := model.duration_statistics) is not None:
            sums += time_cost**2 * times[:, layout.DURATION_SQUARED_DEVIATIONS]
            sums -= 2 * time_cost * times[:, layout.DURATION_REWARD_COMOMENT]
        return model.sum_by_pair(np.maximum(sums, 0))

    @cached_property
    def standard_errors(self) -> tuple[Floats, Floats]:
        """The errors of `values` and of `q`."""
        variances = self.variance_of_mean
        state_errors = np.sqrt((self.policy**2 * variances).sum(axis=1))  # of π·e
        # The component of a pair's e that is correlated with its state's π·e.
        loadings = self.policy * variances / np.where(state_errors > 0, state_errors, 1.0)[:, None]
        value_variances = np.zeros(len(state_errors))
        q_variances = np.maximum(variances - loadings**2, 0)
        for signs in self._generate_probe_vectors(np.flatnonzero(state_errors)):
            effects = self.compute_reward_effect(state_errors * signs)
            next_effects = self.compute_discounted_next_values(effects)
            value_variances += effects**2
            q_variances += (loadings * signs[:, None] + next_effects) ** 2
        return np.sqrt(value_variances), np.sqrt(q_variances)

    def _generate_probe_vectors(self, states: Ints) -> Iterator[Floats]:
        limit = _PROBE_BUDGET // (self.model.dynamics.transition_matrix.nnz + 4 * self.policy.size)
        if not self.chain.is_factorized:
            limit //= 100  # an iterative solve takes about this many passes
        probe_count = min(len(states), max(_MIN_PROBE_COUNT, min(limit, _MAX_PROBE_COUNT)))
        rng = np.random.default_rng(0)
        for group in np.array_split(rng.permutation(states), probe_count) if probe_count else ():
            signs = np.zeros(len(self.policy))
            signs[group] = rng.choice([-1.0, 1.0], len(group))
            yield signs


class AverageRewardEvaluation(PolicyEvaluation):
    """Under the average reward, `values` are biases."""

    def __init__(self, model: EmpiricalMdp, policy: Floats) -> None:
        super().__init__(model, policy)
        self.dynamics, self.gamma = model.undiscounted_dynamics, 1.0
        # A state in which the policy has no action restarts the episode, as termination does.
        available = self.dynamics.available & policy.any(axis=1, keepdims=True)
        dynamics = replace(self.dynamics, available=available)
        self._continuing_dynamics = dynamics.to_continuing_task(model.start_distribution)
        policy = np.pad(policy, ((0, 1), (0, 0)))
        policy[~policy.any(axis=1), 0] = 1
        self._solution = average_reward.GainBiasEvaluation(self._continuing_dynamics, policy)
        self.values, self.chain = self._solution.biases[:-1], self._solution.chain
        self.reward_rate = float(np.nan_to_num(self._solution.rates[-1]))
        self._occupancy = self._solution.compute_visit_rates(
            np.append(model.start_distribution, 0)
        )[:-1]

    @cached_property
    def q(self) -> Floats:
        q = average_reward.compute_action_values(self._continuing_dynamics, self._solution)[:-1]
        return np.where(self.dynamics.available, q, np.nan)

    def compute_state_occupancy(self) -> Floats:
        return self._occupancy

    def count_visits(self, weights: Floats) -> Floats:
        """Compute the long-run mean of the states' `weights` per step."""
        occupancy = self._occupancy if self._occupancy.any() else self.model.start_distribution
        return np.full(len(weights), occupancy @ weights / (occupancy.sum() or 1))

    def compute_reward_effect(self, rewards: Floats) -> Floats:
        solution, rate_change = self._solution, self._occupancy @ rewards
        net_rewards = np.append(rewards, 0) - rate_change * solution.durations
        return solution.subtract_stationary_mean(self.chain.compute_expected_sums(net_rewards))[:-1]


def evaluate_in_model(model: EmpiricalMdp, policy: Floats) -> PolicyEvaluation:
    is_average_reward = model.algorithm.spec.average_reward
    return (AverageRewardEvaluation if is_average_reward else PolicyEvaluation)(model, policy)
