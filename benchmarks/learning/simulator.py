"""Compiled rollouts of a tabular policy, at millions of steps per second."""

from typing import NamedTuple, Protocol

import numpy as np

from benchmarks.learning.compiled_environment import (
    EPISODE_STATE_SIZE,
    CompiledEnvironment,
    get_episode_score,
    reset,
    step,
)
from benchmarks.learning.dynamics import Bools, Floats, Ints
from monteq.jit import compile_function, compile_inline


class Episodes(NamedTuple):
    """Episode e has the steps from `offsets[e]` up to `offsets[e + 1]`."""

    offsets: Ints
    states: Ints
    actions: Ints
    rewards: Floats
    probabilities: Floats
    measurements: Floats  # a column for each binned dimension
    final_states: Ints
    final_measurements: Floats
    truncated: Bools
    scores: Floats  # not shown to agents; see `compiled_environment.SCORE_INDEX`


class Simulatable(Protocol):
    @property
    def compiled_environment(self) -> CompiledEnvironment: ...


def simulate_episodes(
    task: Simulatable, policy: Floats, episode_count: int, rng: np.random.Generator
) -> Episodes:
    return Episodes(
        *_collect_rollouts(
            task.compiled_environment,
            np.ascontiguousarray(policy),
            episode_count,
            rng.integers(2**32),
        )
    )


@compile_inline
def sample_action(probabilities: Floats, illegal_mask: Bools) -> tuple[int, float]:
    """Sample a legal action and return it with its probability.

    `probabilities` is renormalized over the legal actions, or uniform if their sum is 0.
    """
    total, legal_count = 0.0, 0
    for action in range(len(probabilities)):
        if not illegal_mask[action]:
            total, legal_count = total + probabilities[action], legal_count + 1
    remaining, selected_action, selected_probability = np.random.random(), -1, 0.0
    for action in range(len(probabilities)):
        probability = probabilities[action] / total if total > 0 else 1 / legal_count
        if not illegal_mask[action] and probability > 0 and remaining >= 0:
            selected_action, selected_probability, remaining = (
                action,
                probability,
                remaining - probability,
            )
    return selected_action, selected_probability


@compile_function
def _collect_rollouts(
    environment: CompiledEnvironment, policy: Floats, episode_count: int, seed: int
) -> tuple[np.ndarray, ...]:
    np.random.seed(seed)
    max_steps, measurement_count = episode_count * environment.time_limit, len(environment.bins)
    states, actions = np.empty(max_steps, np.int64), np.empty(max_steps, np.int64)
    rewards, probabilities, measurements = (
        np.empty(max_steps),
        np.empty(max_steps),
        np.empty((max_steps, measurement_count)),
    )
    offsets, final_states = np.zeros(episode_count + 1, np.int64), np.empty(episode_count, np.int64)
    final_measurements, truncated = (
        np.empty((episode_count, measurement_count)),
        np.empty(episode_count, np.bool_),
    )
    episode_state, scores, t = np.zeros(EPISODE_STATE_SIZE), np.empty(episode_count), 0
    for episode in range(episode_count):
        state, terminated = reset(environment, episode_state), False
        while not terminated and t - offsets[episode] < environment.time_limit:
            states[t] = state
            for index in range(measurement_count):
                measurements[t, index] = episode_state[index]
            actions[t], probabilities[t] = sample_action(
                policy[state], environment.illegal_mask[state]
            )
            state, rewards[t], terminated = step(environment, episode_state, actions[t])
            t += 1
        offsets[episode + 1], final_states[episode], truncated[episode] = t, state, not terminated
        scores[episode] = get_episode_score(episode_state)
        for index in range(measurement_count):
            final_measurements[episode, index] = episode_state[index]
    return (
        offsets,
        states[:t].copy(),
        actions[:t].copy(),
        rewards[:t].copy(),
        probabilities[:t].copy(),
        measurements[:t].copy(),
        final_states,
        final_measurements,
        truncated,
        scores,
    )
