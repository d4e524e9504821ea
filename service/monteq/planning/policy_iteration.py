"""Exact policy evaluation and policy iteration, for discounted and total reward."""

from dataclasses import dataclass
from itertools import count

import numpy as np
from scipy.sparse import csgraph, csr_array

from monteq.core.arrays import Bools, Floats, Ints
from monteq.planning.dynamics import Dynamics
from monteq.planning.markov_chain import (
    RELATIVE_TOLERANCE,
    ExpectedReturns,
    compute_discounted_returns,
    compute_undiscounted_returns,
)

# At γ = 1 a step toward the goal ties with a step into a cycle. This discount breaks the tie.
_TIE_BREAK_GAMMA = 1 - 1e-6
_TIE_TOLERANCE = 10 * RELATIVE_TOLERANCE
_VALUE_ITERATION_SWEEPS = 10  # between two exact evaluations
_SHORTEST_PATH_INTERVAL = 3  # in iterations


@dataclass(frozen=True)
class Solution:
    """The optimal ε-greedy policy and its values, which are NaN where they diverge."""

    greedy_actions: Ints  # (S,), -1 where no action is available
    values: Floats  # (S,)
    q: Floats  # (S, A), NaN for an unavailable pair


def evaluate_policy(dynamics: Dynamics, gamma: float, policy: Floats) -> Floats:
    """Compute the state values of an (S, A) policy, with NaN where they diverge.

    An unavailable action terminates the episode with no reward.
    """
    return _replace_infinite_with_nan(_compute_returns(dynamics, gamma, policy).values)


def compute_action_values(dynamics: Dynamics, gamma: float, values: Floats) -> Floats:
    """Compute q = r + γ P v, with NaN for unavailable pairs."""
    q = dynamics.rewards + gamma * dynamics.compute_expected_next_values(values)
    return np.where(dynamics.available, q, np.nan)


def solve_mdp(
    dynamics: Dynamics, gamma: float, epsilon: float = 0.0, initial_actions: Ints | None = None
) -> Solution:
    """Find the optimal ε-greedy policy. Ties go to the lowest action index."""
    solver = _PolicyIteration(dynamics, _TIE_BREAK_GAMMA if gamma == 1 else gamma, epsilon)
    if initial_actions is None:
        initial_actions = solver.run_value_iteration(np.zeros(len(dynamics.rewards)))
    actions, returns = solver.improve_policy(initial_actions)
    first_best = solver.find_best_actions(returns).argmax(axis=1)
    if gamma == 1 or not np.array_equal(first_best, actions):
        # Only a strict improvement changes an action from here, so no tied cycle is reintroduced.
        actions, returns = _PolicyIteration(dynamics, gamma, epsilon).improve_policy(first_best)
    values = _replace_infinite_with_nan(returns.values)
    actions = np.where(dynamics.available.any(axis=1), actions, -1)
    return Solution(actions, values, compute_action_values(dynamics, gamma, values))


def _replace_infinite_with_nan(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values + 0.0, np.nan)  # adding 0 turns -0 into 0


def _compute_returns(dynamics: Dynamics, gamma: float, policy: Floats) -> ExpectedReturns:
    terms = np.where(dynamics.available, policy * dynamics.rewards, 0.0)
    rewards, matrix = terms.sum(axis=1), dynamics.compute_policy_transitions(policy)
    if gamma < 1:
        matrix = gamma * matrix
        return compute_discounted_returns(matrix, rewards)
    # Rewards with a mean of 0 must not diverge through their rounding error.
    rewards[np.abs(rewards) < RELATIVE_TOLERANCE * np.abs(terms).sum(axis=1)] = 0.0
    return compute_undiscounted_returns(matrix, rewards)


class _PolicyIteration:
    """Howard's policy iteration over ε-greedy policies, each represented by its greedy actions."""

    def __init__(self, dynamics: Dynamics, gamma: float, epsilon: float) -> None:
        self.dynamics, self.gamma, self.epsilon = dynamics, gamma, epsilon
        self.states = np.arange(len(dynamics.rewards))
        self.has_action = dynamics.available.any(axis=1)
        self.uniform_policy = dynamics.make_epsilon_greedy_policy(0 * self.states, epsilon=1.0)

    def improve_policy(self, actions: Ints) -> tuple[Ints, ExpectedReturns]:
        """Alternate evaluation and improvement until no state has a better action."""
        returns = self.evaluate_actions(actions)
        for iteration in count(1):
            is_best = self.find_best_actions(returns)
            is_improvable = is_best.any(axis=1) & ~is_best[self.states, actions]
            if not is_improvable.any():
                break
            if self.gamma == 1:
                new_actions = np.where(is_improvable, is_best.argmax(axis=1), actions)
            elif iteration % _SHORTEST_PATH_INTERVAL:
                new_actions = self.run_value_iteration(returns.values)
            else:
                path_policy = self.find_shortest_path_policy(is_improvable, actions, returns.values)
                path_values = self.evaluate_actions(path_policy).values
                new_actions = self.run_value_iteration(np.maximum(returns.values, path_values))
            new_returns = self.evaluate_actions(new_actions)
            if not _is_improvement(returns, new_returns):
                break
            actions, returns = new_actions, new_returns
        return actions, returns

    def evaluate_actions(self, actions: Ints) -> ExpectedReturns:
        policy = self.dynamics.make_epsilon_greedy_policy(actions, self.epsilon)
        return _compute_returns(self.dynamics, self.gamma, policy)

    def compute_q_values(self, values: Floats) -> Floats:
        """Compute action values, with -inf for unavailable pairs and undefined values."""
        return np.fmax(compute_action_values(self.dynamics, self.gamma, values), -np.inf)

    def find_best_actions(self, returns: ExpectedReturns) -> Bools:
        """Find the actions whose Q is maximal up to rounding error."""
        q = self.compute_q_values(returns.values)
        next_magnitudes = self.dynamics.compute_expected_next_values(returns.magnitudes)
        tolerance = _TIE_TOLERANCE * (np.abs(self.dynamics.rewards) + next_magnitudes)
        is_best = q + tolerance >= (q - tolerance).max(axis=1, keepdims=True)
        return np.asarray((is_best | np.isnan(returns.values)[:, None]) & self.dynamics.available)

    def run_value_iteration(self, values: Floats) -> Ints:
        """Return the greedy actions after a few sweeps, which saves exact evaluations."""
        for _ in range(_VALUE_ITERATION_SWEEPS):
            q = self.compute_q_values(values)
            actions: Ints = q.argmax(axis=1)
            values = (1 - self.epsilon) * np.where(self.has_action, q[self.states, actions], 0.0)
            if self.epsilon:
                terms = self.uniform_policy * np.where(self.dynamics.available, q, 0.0)
                values += self.epsilon * terms.sum(axis=1)
        return actions

    def find_shortest_path_policy(
        self, is_improvable: Bools, actions: Ints, values: Floats
    ) -> Ints:
        """Find the policy that takes the likeliest and cheapest path to an improvable state.

        Policy improvement propagates a gain by one state per iteration; this covers a whole path.
        """
        q = self.compute_q_values(values)
        current_q, max_q = np.where(self.has_action, q[self.states, actions], 0.0), q.max(axis=1)
        max_gain = (max_q - current_q)[is_improvable].max()
        losses = np.clip(current_q[:, None] - q, 0.0, max_gain).ravel() / max_gain
        matrix = self.dynamics.transition_matrix.tocoo()
        pairs, next_states = matrix.coords
        # The nodes are the states and then the pairs. Edges point backward in time.
        state_count, node_count = len(values), len(values) + q.size
        available_pairs = np.flatnonzero(self.dynamics.available)
        costs = np.concatenate([np.abs(np.log(matrix.data)), losses[available_pairs]])
        sources = np.concatenate([next_states, state_count + available_pairs])
        targets = np.concatenate([state_count + pairs, available_pairs // q.shape[1]])
        edges = costs + RELATIVE_TOLERANCE, (sources, targets)
        graph = csr_array(edges, shape=(node_count, node_count))
        _, next_nodes, goals = csgraph.dijkstra(
            graph, indices=np.flatnonzero(is_improvable), min_only=True, return_predecessors=True
        )
        next_nodes, goals = next_nodes[:state_count], goals[:state_count]
        # A state with a higher value than its goal lies beyond it, and keeps its action.
        should_follow = (next_nodes >= 0) & (values < max_q[np.maximum(goals, 0)])
        path_actions = np.where(should_follow, (next_nodes - state_count) % q.shape[1], actions)
        return np.where(is_improvable, q.argmax(axis=1), path_actions)


def _is_improvement(old: ExpectedReturns, new: ExpectedReturns) -> bool:
    """Check that some value increases and none decreases, beyond rounding error."""
    increases = new.values > old.values + RELATIVE_TOLERANCE * old.magnitudes
    decreases = new.values < old.values - np.sqrt(RELATIVE_TOLERANCE) * old.magnitudes.max()
    return bool(increases.any() and not decreases.any())
