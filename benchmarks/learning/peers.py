"""Three baseline algorithms. They run in process, and are given the value and reward scales.

- Q-learning, which updates after each step.
- MBIE-EB (Strehl and Littman 2008), which plans with an exploration bonus of β / √n.
- Optimistic posterior sampling (Tiapkin et al. 2022), which plans on a Dirichlet sample that
  includes pseudo-counts of the best outcome.

The last two replan after each episode, and from episode 400 on after each 0.5% of the episodes so
far. Their greedy policy is optimal for the maximum-likelihood model.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from benchmarks.learning.compiled_environment import (
    EPISODE_STATE_SIZE,
    TABULAR_DYNAMICS,
    CompiledEnvironment,
    get_episode_score,
    reset,
    step,
)
from benchmarks.learning.dynamics import NO_ACTION, Bools, Floats, Ints
from benchmarks.learning.simulator import sample_action
from benchmarks.learning.tasks import Trial
from monteq.jit import compile_function, compile_inline, compile_kernel

Q_LEARNING, MBIE_EB, POSTERIOR_SAMPLING = PEERS = "Q-learning", "MBIE-EB", "posterior sampling"
HYPERPARAMETER_GRIDS: dict[str, list[dict[str, float]]] = {
    # A negative α means the step size n^α, where n is the visit count.
    Q_LEARNING: [
        {"alpha": alpha, "epsilon": epsilon, "optimistic": optimistic}
        for optimistic, epsilon, alpha in product((1, 0), (0.01, 0.1), (0.5, -0.6, 0.1))
    ],
    MBIE_EB: [{"beta": beta} for beta in (0.1, 0.03, 0.3, 0.01, 1, 0.003, 2, 5, 12)],
    POSTERIOR_SAMPLING: [{"prior": prior} for prior in (0.02, 0.1, 0.3, 1)],
}
OPTIMISM_MARGIN = 0.05  # the optimistic value is max V* + OPTIMISM_MARGIN * max |V*|
MAX_OUTCOMES = 1_000_000
TERMINAL_STATE = NO_OUTCOME = -1


class OutcomeCounts(NamedTuple):
    """The observed outcomes of each state-action pair, as linked lists."""

    first_outcomes: Ints  # list heads, indexed by pair
    next_outcomes: Ints  # indexed by outcome, like the next three arrays
    next_states: Ints
    rewards: Floats
    counts: Floats
    outcome_count: Ints  # a one-element array, so that kernels can increment it


class PeerState(NamedTuple):
    q: Floats
    visits: Floats
    model: OutcomeCounts
    alpha: float  # Q-learning's step size; 0 for a model-based peer
    epsilon: float


class Peer:
    def __init__(
        self, trial: Trial, seed: int, optimistic: float = 1, alpha: float = 0, epsilon: float = 0
    ) -> None:
        self.task, self.compiled_environment = trial.task, trial.task.compiled_environment
        self.episode_count, self.step_count, self.score_sum = 0, 0, 0.0
        self.rng = np.random.default_rng(seed)
        self.logged_policy = (
            np.empty((0, 0)) if trial.logged_policy is None else trial.logged_policy
        )
        self.value_scale = max(map(abs, self.task.value_range))
        self.optimistic_value = self.task.value_range[1] + OPTIMISM_MARGIN * self.value_scale
        self.q = np.where(self.task.illegal_mask, -np.inf, optimistic * self.optimistic_value)
        self.visits, first_outcomes = np.zeros(self.q.shape), np.full(self.q.shape, NO_OUTCOME)
        index_arrays, float_arrays = (
            np.empty((2, MAX_OUTCOMES), np.int64),
            np.empty((2, MAX_OUTCOMES)),
        )
        self.model = OutcomeCounts(
            first_outcomes, *index_arrays, *float_arrays, np.zeros(1, np.int64)
        )
        self._state = PeerState(self.q, self.visits, self.model, float(alpha), float(epsilon))

    def _run_episodes(self, episode_count: int, seed: int) -> None:
        episode_state = np.zeros(EPISODE_STATE_SIZE)
        step_count, score_sum = _train_episodes(
            self.compiled_environment,
            self.logged_policy,
            self._state,
            episode_state,
            episode_count,
            seed,
        )
        self.episode_count += episode_count
        self.step_count += step_count
        self.score_sum += score_sum

    def _select_best_visited_actions(self, q: Floats) -> Ints:
        best_actions = np.where(self.visits > 0, q, -np.inf).argmax(axis=1)
        return np.where(self.visits.any(axis=1), best_actions, NO_ACTION)


class QLearner(Peer):
    def run_until(self, episode_count: int) -> None:
        self._run_episodes(episode_count - self.episode_count, self.rng.integers(2**32))

    def get_greedy_actions(self) -> Ints:
        return self._select_best_visited_actions(self.q)


class ModelBasedPeer(Peer):
    def __init__(self, trial: Trial, seed: int, beta: float = 0, prior: float = 0) -> None:
        super().__init__(trial, seed)
        self.exploration_bonus, self.prior_count = beta * self.task.reward_scale, float(prior)

    def run_until(self, episode_count: int) -> None:
        while (batch_size := episode_count - self.episode_count) > 0:
            seed = self.rng.integers(2**32)
            if not self.logged_policy.size:
                batch_size = min(batch_size, max(1, self.episode_count // 200))
                self._update_q(self.q, self.exploration_bonus, self.prior_count, 1e-4, 100)
            self._run_episodes(batch_size, seed)

    def get_greedy_actions(self) -> Ints:
        # Start from a lower bound with γ < 1, so that no cycle ties with a path to the goal.
        is_excluded = (self.visits == 0) & self.visits.any(axis=1, keepdims=True)
        q = np.where(
            is_excluded, -np.inf, self.task.value_range[0] - OPTIMISM_MARGIN * self.value_scale
        )
        self._update_q(q, 0.0, 0.0, 1e-6, 2000, min(self.task.gamma, 1 - 1e-5))
        return self._select_best_visited_actions(q)

    def _update_q(
        self,
        q: Floats,
        bonus: float,
        prior_count: float,
        tolerance: float,
        max_sweeps: int,
        gamma: float | None = None,
    ) -> None:
        noise, seed = self.compiled_environment.reward_noise, self.rng.integers(2**32)
        gamma = gamma or self.compiled_environment.gamma
        sampled_model = _sample_model(
            self._state, bonus, prior_count, self.optimistic_value, noise, gamma, seed
        )
        _run_value_iteration(
            q,
            *sampled_model,
            float(self.optimistic_value),
            tolerance * self.value_scale,
            max_sweeps,
        )


def create_peer(
    name: str, trial: Trial, seed: int, setting: dict[str, float]
) -> QLearner | ModelBasedPeer:
    return (QLearner if name == Q_LEARNING else ModelBasedPeer)(trial, seed, **setting)


@compile_inline
def _select_action(
    q: Floats, logged_policy: Floats, illegal_mask: Bools, state: int, epsilon: float
) -> int:
    """Sample from `logged_policy` if it is nonempty; else act ε-greedily, with random ties."""
    if logged_policy.size:
        return sample_action(logged_policy[state], illegal_mask[state])[0]
    is_exploring = epsilon > 0 and np.random.random() < epsilon
    selected_action, best_value, tie_count = 0, -math.inf, 0
    for action in range(q.shape[1]):
        value = 0.0 if is_exploring else q[state, action]
        if not illegal_mask[state, action] and value >= best_value:
            tie_count = tie_count + 1 if value == best_value else 1
            if tie_count == 1 or np.random.random() * tie_count < 1:
                selected_action, best_value = action, value
    return selected_action


@compile_kernel
def _train_episodes(
    environment: CompiledEnvironment,
    logged_policy: Floats,
    peer: PeerState,
    episode_state: Floats,
    episode_count: int,
    seed: int,
) -> tuple[int, float]:
    np.random.seed(seed)
    step_count, score_sum = 0, 0.0
    for _ in range(episode_count):
        state = reset(environment, episode_state)
        for _ in range(environment.time_limit):
            action = _select_action(
                peer.q, logged_policy, environment.illegal_mask, state, peer.epsilon
            )
            next_state, reward, terminated = step(environment, episode_state, action)
            peer.visits[state, action] += 1
            successor = TERMINAL_STATE if terminated else next_state
            if peer.alpha:
                _apply_q_learning_update(environment, peer, state, action, reward, successor)
            else:
                _record_outcome(environment, peer.model, state, action, reward, successor)
            state, step_count = next_state, step_count + 1
            if terminated:
                break
        score_sum += get_episode_score(episode_state)
    return step_count, score_sum


@compile_inline
def _apply_q_learning_update(
    environment: CompiledEnvironment,
    peer: PeerState,
    state: int,
    action: int,
    reward: float,
    successor: int,
) -> None:
    next_value = -math.inf
    for value in peer.q[successor]:
        next_value = max(next_value, value)
    target = reward + (0 if successor == TERMINAL_STATE else environment.gamma * next_value)
    step_size = peer.alpha if peer.alpha > 0 else peer.visits[state, action] ** peer.alpha
    peer.q[state, action] += step_size * (target - peer.q[state, action])


@compile_inline
def _record_outcome(
    environment: CompiledEnvironment,
    model: OutcomeCounts,
    state: int,
    action: int,
    reward: float,
    successor: int,
) -> None:
    """Count a transition. With continuous rewards, each successor keeps their running mean."""
    has_continuous_rewards = (
        environment.reward_noise > 0 or environment.dynamics_id != TABULAR_DYNAMICS
    )
    outcome = model.first_outcomes[state, action]
    while outcome != NO_OUTCOME and not (
        model.next_states[outcome] == successor
        and (has_continuous_rewards or model.rewards[outcome] == reward)
    ):
        outcome = model.next_outcomes[outcome]
    if outcome == NO_OUTCOME:
        outcome, model.outcome_count[0] = model.outcome_count[0], model.outcome_count[0] + 1
        model.next_outcomes[outcome] = model.first_outcomes[state, action]
        model.first_outcomes[state, action] = outcome
        model.next_states[outcome] = successor
        model.rewards[outcome], model.counts[outcome] = reward, 0
    model.counts[outcome] += 1
    model.rewards[outcome] += (reward - model.rewards[outcome]) / model.counts[outcome]


@compile_function
def _sample_model(
    peer: PeerState,
    bonus: float,
    prior_count: float,
    optimistic_value: float,
    noise: float,
    gamma: float,
    seed: int,
) -> tuple[Ints, Floats, Ints, Ints, Floats]:
    """Return the visited pairs, their mean rewards and their discounted transitions as CSR."""
    np.random.seed(seed)
    model, visits, first_outcomes = (
        peer.model,
        peer.visits.ravel(),
        peer.model.first_outcomes.ravel(),
    )
    pairs = np.flatnonzero(visits)
    mean_rewards, offsets = np.zeros(len(pairs)), np.zeros(len(pairs) + 1, np.int64)
    next_states = np.empty(model.outcome_count[0], np.int64)
    probabilities, end = np.empty(model.outcome_count[0]), 0
    for row, pair in enumerate(pairs):
        total_weight = np.random.standard_gamma(prior_count) if prior_count else 0.0
        reward_sum, outcome = total_weight * optimistic_value, first_outcomes[pair]
        while outcome != NO_OUTCOME:
            weight = model.counts[outcome]
            weight = np.random.standard_gamma(weight) if prior_count else weight
            total_weight, reward_sum = (
                total_weight + weight,
                reward_sum + weight * model.rewards[outcome],
            )
            if model.next_states[outcome] != TERMINAL_STATE:
                next_states[end], probabilities[end] = model.next_states[outcome], weight
                end += 1
            outcome = model.next_outcomes[outcome]
        for index in range(offsets[row], end):
            probabilities[index] *= gamma / total_weight
        perturbation = noise * np.random.standard_normal() if prior_count and noise else bonus
        mean_rewards[row] = reward_sum / total_weight + perturbation / math.sqrt(visits[pair])
        offsets[row + 1] = end
    return pairs, mean_rewards, offsets, next_states, probabilities


@compile_function
def _run_value_iteration(
    q: Floats,
    pairs: Ints,
    mean_rewards: Floats,
    offsets: Ints,
    next_states: Ints,
    probabilities: Floats,
    optimistic_value: float,
    tolerance: float,
    max_sweeps: int,
) -> None:
    """Update `q` in place by sweeps in alternating order, capping V at `optimistic_value`."""
    flat_q, pair_states = q.ravel(), pairs // q.shape[1]
    values = np.empty(len(q))
    for state in range(len(q)):
        values[state] = min(q[state].max(), optimistic_value)
    for sweep in range(max_sweeps):
        max_change, direction = 0.0, 1 if sweep % 2 else -1
        for position in range(len(pairs)):
            row = position if direction == 1 else len(pairs) - 1 - position
            value, state = mean_rewards[row], pair_states[row]
            for index in range(offsets[row], offsets[row + 1]):
                value += probabilities[index] * values[next_states[index]]
            flat_q[pairs[row]] = value
            if position == len(pairs) - 1 or pair_states[row + direction] != state:
                best_value = -math.inf
                for action in range(q.shape[1]):
                    best_value = max(best_value, min(q[state, action], optimistic_value))
                max_change, values[state] = (
                    max(max_change, abs(best_value - values[state])),
                    best_value,
                )
        if max_change <= tolerance:
            return
