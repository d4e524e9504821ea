"""The maximum-likelihood MDP of the counted transitions, and its exact solution."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.layout import PlannerState
from monteq.algorithms.model_based.posterior import compute_effective_counts
from monteq.algorithms.model_based.safe_improvement import compute_q_and_penalties
from monteq.core.arrays import Floats, Ints
from monteq.planning.average_reward import solve_average_reward
from monteq.planning.dynamics import Dynamics
from monteq.planning.policy_iteration import Solution, solve_mdp
from monteq.statistics.intervals import compute_value_bounds


class EmpiricalMdp:
    """An MDP over only the states that occur in the log, so that its cost scales with the data.

    An extra last state, of value 0, represents all other states and termination.
    If steps have durations, each transition's discount is folded into `dynamics` and `gamma` is 1.
    """

    def __init__(
        self, algorithm: AuditedAlgorithm, planner: PlannerState, use_shrinkage: bool = False
    ) -> None:
        """With `use_shrinkage`, probabilities are the plans' posterior means and not count / n."""
        self.algorithm, self.planner = algorithm, planner
        rows = compute_effective_counts(planner, use_shrinkage)
        action_count = algorithm.mdp.actions.size
        states, actions = np.divmod(rows[:, layout.PAIR].astype(np.int32), action_count)
        next_states = rows[:, layout.NEXT_STATE].astype(np.int32)
        is_seen = np.zeros(len(planner.illegal), bool)  # TERMINAL_STATE indexes the spare last row
        is_seen[states] = is_seen[next_states] = is_seen[layout.TERMINAL_STATE] = True
        self.states = np.flatnonzero(is_seen).astype(np.int32)  # local index -> learner's index
        positions = np.where(is_seen, is_seen.cumsum(), len(self.states))
        self.local_indices: Ints = positions.astype(np.int32) - 1
        self.legal = ~planner.illegal[self.states, :-1]

        # Indexed by transition:
        self.pairs = self.local_indices[states] * action_count + actions
        self.next_states = self.local_indices[next_states]
        self.is_nonterminal = next_states != layout.TERMINAL_STATE
        self.counts, self.rewards = rows[:, layout.COUNT].copy(), rows[:, layout.REWARD_MEAN].copy()
        self.reward_squared_deviations = rows[:, layout.REWARD_SQUARED_DEVIATIONS].copy()
        self.duration_statistics = self._scale_duration_statistics()
        self.gamma = self.unit_gamma = algorithm.spec.discount
        self.discounts = np.full(len(rows), self.unit_gamma)
        self.durations: Floats | float = 1.0
        if self.duration_statistics is not None:
            self.gamma, self.durations = (
                1.0,
                1 + self.duration_statistics[:, layout.DURATION_OFFSET],
            )
            self.discounts += self.duration_statistics[:, layout.DISCOUNT_OFFSET]
        self.imputed_values, self.imputed_variances = self._impute_next_values()

        self.visits = self.sum_by_pair(self.counts)
        self.probabilities = self.counts / self.visits.ravel()[self.pairs]

    @cached_property
    def dynamics(self) -> Dynamics:
        has_durations = self.duration_statistics is not None
        weights = self.probabilities * self.discounts if has_durations else self.probabilities
        return self._build_dynamics(weights, self.rewards + self.discounts * self.imputed_values)

    @cached_property
    def undiscounted_dynamics(self) -> Dynamics:
        dynamics = self._build_dynamics(self.probabilities, self.rewards)
        return replace(dynamics, durations=self.sum_by_pair(self.probabilities * self.durations))

    @cached_property
    def start_distribution(self) -> Floats:
        starts = self.algorithm.starts[self.states]
        if not starts.any():  # every logged episode continues an earlier one
            starts = self.visits.sum(axis=1)
        return np.asarray(starts / (starts.sum() or 1))

    def get_greedy_actions(self) -> Ints:
        """Get the greedy plan's action in each state, or −1 where it has none."""
        return np.asarray(self.planner.plan[self.states, layout.GREEDY_ACTION], np.int64) - 1

    def sum_by_pair(self, transition_values: Floats) -> Floats:
        sums = np.bincount(self.pairs, transition_values, self.legal.size)
        return sums.astype(np.float64, copy=False).reshape(self.legal.shape)

    def compute_min_value(self) -> float:
        """Bound any policy's value from below, by the transitions' mean rewards."""
        if self.algorithm.spec.average_reward:
            return -math.inf
        lowest = float(self.rewards[self.is_nonterminal].min(initial=math.inf))
        bound = compute_value_bounds(lowest, lowest, float(self.discounts.max())).lower
        return float(self.rewards[~self.is_nonterminal].min(initial=bound))

    def _scale_duration_statistics(self) -> Floats | None:
        """Rescale `times` to the effective counts, or return None if every duration was 1."""
        transitions, size = self.planner.transitions, len(self.counts)
        if not transitions.times[:size].any():
            return None
        times = transitions.times[:size].copy()
        factors = (self.counts / transitions.counts[:size, layout.COUNT])[:, None]
        times[:, [layout.DURATION_SQUARED_DEVIATIONS, layout.DURATION_REWARD_COMOMENT]] *= factors
        return times

    def _impute_next_values(self) -> tuple[Floats | float, Floats | float]:
        """In control, give a next state with no data the mean and variance of the state values."""
        if self.algorithm.spec.evaluates or self.algorithm.spec.average_reward:
            return 0.0, 0.0
        has_data = self.get_greedy_actions() >= 0
        values = self.planner.plan[self.states[has_data], layout.GREEDY]
        variance = values.std() ** 2 if len(values) else 0.0
        is_imputed = ~has_data[self.next_states] & self.is_nonterminal
        return self.planner.priors[layout.MEAN_STATE_VALUE] * is_imputed, variance * is_imputed

    def _build_dynamics(self, weights: Floats, rewards: Floats) -> Dynamics:
        continues = self.is_nonterminal & (weights > 0)
        entries = weights[continues], (self.pairs[continues], self.next_states[continues])
        return Dynamics(
            csr_array(entries, shape=(self.legal.size, len(self.states))),
            self.sum_by_pair(self.probabilities * rewards),
            available=(self.visits > 0) & self.legal,
        )


def solve_greedy_plan(algorithm: AuditedAlgorithm, planner: PlannerState) -> None:
    """Replace the greedy plan with its exact solution, by policy iteration from the current plan.

    Backups propagate a change around a long cycle slowly, and can leave a stale value in it.
    """
    model, priors = EmpiricalMdp(algorithm, planner, use_shrinkage=True), planner.priors
    actions = model.get_greedy_actions()
    penalties = np.nan_to_num(compute_q_and_penalties(planner, model.states)[1])
    dynamics = model.undiscounted_dynamics if algorithm.spec.average_reward else model.dynamics
    dynamics = replace(dynamics, rewards=dynamics.rewards - penalties)
    available = dynamics.available
    # An untried baseline action is kept, although the model has no transitions for it.
    is_fixed = (planner.settings.input_policy_role == layout.BASELINE) & (actions >= 0)
    is_fixed &= ~available[np.arange(len(actions)), actions]

    solution: Solution
    if algorithm.spec.average_reward:
        solution = solve_average_reward(dynamics.to_continuing_task(model.start_distribution))
        priors[layout.REWARD_RATE] = np.nan_to_num(solution.rates[-1])
        priors[layout.RESTART_VALUE] = np.nan_to_num(solution.values[-1])
    else:
        initial_actions = np.where((actions < 0) | is_fixed, available.argmax(axis=1), actions)
        solution = solve_mdp(dynamics, model.gamma, initial_actions=initial_actions)
        diverges = np.isnan(solution.values).any()
        priors[layout.EXTRA_DISCOUNT] = (1 - constants.MAX_PLANNING_GAMMA) * diverges
        if diverges:
            gamma = model.gamma * constants.MAX_PLANNING_GAMMA
            solution = solve_mdp(dynamics, gamma, initial_actions=initial_actions)
    is_finite = np.isfinite(solution.values[: len(actions)])
    solved = np.flatnonzero(available.any(axis=1) & ~is_fixed & is_finite)
    planner.plan[model.states[solved], layout.GREEDY] = solution.values[solved]
    planner.plan[model.states[solved], layout.GREEDY_ACTION] = solution.greedy_actions[solved] + 1
