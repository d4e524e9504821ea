"""The maximum-likelihood MDP of a log, and the evaluation of a policy in it."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from monteq.core.arrays import Floats, Ints
from monteq.evaluation.transition_counts import REWARDS, TIME, VISITS, FoldTransitionCounts
from monteq.planning import average_reward
from monteq.planning.dynamics import Dynamics
from monteq.planning.markov_chain import MarkovChain, remove_recurrent_transitions
from monteq.planning.policy_iteration import compute_action_values, evaluate_policy
from monteq.statistics.intervals import RELATIVE_TOLERANCE

_SHRINKAGE_PSEUDOCOUNT = (
    5  # a control variate's Q is shrunk toward its state's by this many samples
)


class BellmanEquation(NamedTuple):
    """q(s, a) = E[reward_weight · R − rates(s) · duration + discount · values(S′)].

    To first order, a pair's mean TD error changes the policy's value by its `occupancy`.
    `values` and `rates` have a last entry for termination. NaN means divergence.
    """

    reward_weight: float
    rates: Floats
    values: Floats
    q: Floats
    occupancy: Floats  # by pair: discounted visits in an episode, or visits in a unit of time


class PolicySolution(NamedTuple):
    value: float
    start_values: Floats  # by state: the value or reward rate of starting there
    policy: Floats  # with the behavior policy's actions substituted for unsupported ones
    unsupported_probability: Floats  # by state: the probability that was substituted
    # The equation of the values or biases. With several closed classes, that of the gains follows.
    equations: list[BellmanEquation]


class EmpiricalMdp:
    def __init__(self, counts: FoldTransitionCounts, excluded_fold: int | None = None) -> None:
        is_included = np.arange(counts.fold_count) != excluded_fold
        sums = np.einsum("safx,f->sax", counts.sums, is_included)
        self.counts, self.visits = counts, sums[..., VISITS]
        self.state_visits = self.visits.sum(axis=1)
        self.behavior_policy = self.visits / np.maximum(self.state_visits, 1)[:, None]
        starts = counts.start_counts if counts.start_counts.any() else self.state_visits
        self.start_distribution = starts / max(starts.sum(), 1)

        weights = 1 / np.maximum(self.visits, 1)
        rows = np.flatnonzero(is_included & (counts.sums[..., VISITS] > 0))
        pairs, shape = rows // counts.fold_count, (weights.size, counts.transitions.shape[0])
        matrix = csr_array((weights.ravel()[pairs], (pairs, rows)), shape) @ counts.transitions

        # A final state has no logged mask. So action 0 of a masked state with no steps leads to
        # the other masked states of its state, in zero time.
        self._is_unvisited = self.state_visits == 0
        redirects = _build_mask_transitions(counts.states, self.state_visits, counts.action_count)
        self._is_unknown = self._is_unvisited & (redirects.sum(axis=1)[:: counts.action_count] == 0)
        rewards, available = sums[..., REWARDS] * weights, self.visits > 0
        available[self._is_unvisited, 0] = True
        if counts.gamma < 1 and sums[..., TIME].any():
            # A state with no steps at all is imputed the mean reward for ever.
            step_count, reward_sum, time = sums.sum(axis=(0, 1))
            horizon = 1 / (1 - counts.gamma ** (time / step_count))
            rewards[self._is_unknown, 0] = horizon * reward_sum / step_count
        self._dynamics = Dynamics(matrix + redirects, rewards, available, sums[..., TIME] * weights)

    def evaluate_policy(self, target: Floats) -> PolicySolution:
        policy, unsupported = self._restrict_to_support(target)
        if self.counts.is_average_reward:
            equations = self._solve_average_reward(policy)
            start_values = equations[0].rates
        else:
            values = evaluate_policy(self._dynamics, 1.0, policy)
            q = compute_action_values(self._dynamics, 1.0, values)
            occupancy = _count_transient_visits(self._dynamics, policy, self.start_distribution)
            start_values = np.append(values, 0.0)
            equations = [
                BellmanEquation(1.0, np.zeros(len(values) + 1), start_values, q, occupancy)
            ]
        starts = np.flatnonzero(self.start_distribution)
        value = float(self.start_distribution[starts] @ start_values[starts])
        return PolicySolution(value, start_values, policy, unsupported, equations)

    def compute_control_variate(self, target: Floats, default_value: float) -> Floats:
        """Compute a shrunk Q of `target`, since a noisy one adds more variance than it removes."""
        values = evaluate_policy(self._dynamics, 1.0, self._restrict_to_support(target)[0])
        q = compute_action_values(self._dynamics, 1.0, values)
        visits, q, prior = self.visits * np.isfinite(q), np.nan_to_num(q), _SHRINKAGE_PSEUDOCOUNT
        means = ((visits * q).sum(axis=1) + prior * default_value) / (visits.sum(axis=1) + prior)
        return np.asarray((visits * q + prior * means[:, None]) / (visits + prior))

    def _restrict_to_support(self, target: Floats) -> tuple[Floats, Floats]:
        unsupported = (target * (self.visits == 0)).sum(axis=1)
        unsupported = np.where(self._is_unvisited, self._is_unknown, unsupported)
        policy = target * (self.visits > 0) + unsupported[:, None] * self.behavior_policy
        policy[self._is_unvisited, 0] = 1
        policy /= policy.sum(axis=1, keepdims=True)  # or rounding error would read as termination
        return policy, unsupported

    def _solve_average_reward(self, policy: Floats) -> list[BellmanEquation]:
        dynamics = self._dynamics.to_continuing_task(self.start_distribution)
        starts = np.append(self.start_distribution, 0.0)
        padded_policy = np.vstack([policy, np.eye(1, policy.shape[1])])
        solution = average_reward.GainBiasEvaluation(dynamics, padded_policy)
        rates, q = solution.rates, average_reward.compute_action_values(dynamics, solution)[:-1]
        occupancy = np.maximum(solution.compute_visit_rates(starts), 0)[:-1, None] * policy
        equations = [BellmanEquation(1.0, rates, solution.biases, q, occupancy)]
        if np.ptp(np.nan_to_num(rates)) > RELATIVE_TOLERANCE * np.abs(np.nan_to_num(rates)).max():
            # The gain then also depends on the transitions that select a closed class.
            occupancy = _count_transient_visits(dynamics, padded_policy, starts)[:-1]
            next_rates = dynamics.compute_expected_next_values(rates)[:-1]
            equations.append(
                BellmanEquation(0.0, np.zeros(len(rates)), rates, next_rates, occupancy)
            )
        return equations


def _count_transient_visits(dynamics: Dynamics, policy: Floats, starts: Floats) -> Floats:
    """Count the expected visits to each pair. A closed class counts only on entry."""
    matrix, _ = remove_recurrent_transitions(dynamics.compute_policy_transitions(policy))
    return np.maximum(MarkovChain(matrix).compute_expected_visits(starts), 0)[:, None] * policy


def _build_mask_transitions(states: Ints, visits: Floats, action_count: int) -> csr_array:
    """Connect action 0 of each unvisited masked state to those of its state, by their visits."""
    size, unvisited = len(states), np.flatnonzero(visits == 0)
    groups = np.unique(states, return_inverse=True)[1]
    fractions = visits / np.maximum(np.bincount(groups, visits), 1)[groups]
    entries = np.ones(len(unvisited)), (unvisited * action_count, groups[unvisited])
    to_group = csr_array(entries, (size * action_count, size))
    from_group = csr_array((np.ones(size), (groups, np.arange(size))), (size, size))
    matrix = csr_array(to_group @ from_group @ diags_array(fractions))
    matrix.eliminate_zeros()
    return matrix
