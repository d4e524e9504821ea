"""The environment interface for Numba kernels: `reset`, then `step` until the episode ends.

Both use Numba's random generator, which the caller seeds. The `episode_state` array holds the true
state (or the continuous measurements), followed by the score, discount and tail value.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.learning import physics
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_inline

TABULAR_DYNAMICS = -1  # a `dynamics_id` that is not one of the `physics` models
# The score is the return so far. A tabular task uses an estimator with the same mean and far lower
# variance: V*(start) - Σ γ^t (V*(s_t) - Q*(s_t, a_t)) - γ^T V*(s_T). V*(s_T) is the tail value.
SCORE_INDEX, DISCOUNT_INDEX, TAIL_VALUE_INDEX = range(
    physics.MAX_MEASUREMENTS, physics.MAX_MEASUREMENTS + 3
)
EPISODE_STATE_SIZE = TAIL_VALUE_INDEX + 1


class CompiledEnvironment(NamedTuple):
    """A tabular task leaves `bins` empty; a physics task leaves the arrays after it empty."""

    dynamics_id: int
    gamma: float
    time_limit: int
    illegal_mask: Bools
    bins: Floats = np.empty((0, 3))  # per measurement: low, high, bin count
    cumulative_start_probabilities: Floats = np.empty(0)
    observations: Ints = np.empty(0, np.int64)
    offsets: Ints = np.empty(0, np.int64)
    cumulative_probabilities: Floats = np.empty(0)
    next_states: Ints = np.empty(0, np.int64)
    rewards: Floats = np.empty(0)
    terminated: Bools = np.empty(0, bool)
    reward_noise: float = 0.0
    optimal_value: float = 0.0
    optimal_values: Floats = np.empty(0)
    optimal_q: Floats = np.empty((0, 0))


@compile_inline
def sample_categorical(cumulative_probabilities: Floats) -> int:
    threshold, low, high = (
        np.random.random() * cumulative_probabilities[-1],
        0,
        len(cumulative_probabilities) - 1,
    )
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if threshold < cumulative_probabilities[middle] else (middle + 1, high)
        )
    return low


@compile_inline
def discretize_state(bins: Floats, episode_state: Floats) -> int:
    state = 0
    for index in range(len(bins)):
        low, high, bin_count = bins[index, 0], bins[index, 1], int(bins[index, 2])
        bin_index = int((episode_state[index] - low) / (high - low) * bin_count)
        state = state * bin_count + min(max(bin_index, 0), bin_count - 1)
    return state


@compile_inline
def reset(environment: CompiledEnvironment, episode_state: Floats) -> int:
    if environment.dynamics_id != TABULAR_DYNAMICS:
        physics.sample_initial_state(environment.dynamics_id, episode_state)
        return discretize_state(environment.bins, episode_state)
    state = sample_categorical(environment.cumulative_start_probabilities)
    episode_state[0] = state
    episode_state[SCORE_INDEX] = environment.optimal_value
    episode_state[DISCOUNT_INDEX] = 1.0
    episode_state[TAIL_VALUE_INDEX] = 0.0
    return int(environment.observations[state])


@compile_inline
def step(
    environment: CompiledEnvironment, episode_state: Floats, action: int
) -> tuple[int, float, bool]:
    """Apply `action` and return (next state, reward, terminated)."""
    if environment.dynamics_id != TABULAR_DYNAMICS:
        reward, terminated = physics.step_dynamics(environment.dynamics_id, episode_state, action)
        episode_state[SCORE_INDEX] += reward
        return discretize_state(environment.bins, episode_state), reward, terminated
    state = int(episode_state[0])
    pair = state * environment.illegal_mask.shape[1] + action
    first_outcome = environment.offsets[pair]
    outcome = first_outcome + sample_categorical(
        environment.cumulative_probabilities[first_outcome : environment.offsets[pair + 1]]
    )
    next_state, terminated = environment.next_states[outcome], environment.terminated[outcome]
    reward = environment.rewards[outcome]
    if environment.reward_noise:
        reward += environment.reward_noise * np.random.standard_normal()
    episode_state[SCORE_INDEX] -= episode_state[DISCOUNT_INDEX] * (
        environment.optimal_values[state] - environment.optimal_q[state, action]
    )
    episode_state[DISCOUNT_INDEX] *= environment.gamma
    episode_state[0] = next_state
    episode_state[TAIL_VALUE_INDEX] = 0.0 if terminated else environment.optimal_values[next_state]
    return int(environment.observations[next_state]), reward, terminated


@compile_inline
def get_episode_score(episode_state: Floats) -> float:
    return float(
        episode_state[SCORE_INDEX] - episode_state[DISCOUNT_INDEX] * episode_state[TAIL_VALUE_INDEX]
    )
