"""Rollouts of single and vector environments."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, SupportsFloat

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from monteq.client.gymnasium.action_masks import make_mask_decoder
from monteq.client.gymnasium.environments import Environment, has_no_time_limit
from monteq.client.gymnasium.spaces import make_element_converter, make_value_converter
from monteq.client.recorder import Recorder
from monteq.client.tables import Element
from monteq.errors import InvalidInput

DEFAULT_MAX_STEPS = 1000  # without a time limit, an episode might never terminate


class EpisodeWriter(Protocol):
    """The methods of `Episode` that a rollout calls."""

    @property
    def score(self) -> float: ...

    def act(self, state: Element, legal_actions: Sequence[Element] | None) -> Element: ...

    def reward(self, reward: SupportsFloat) -> None: ...

    def end(self) -> None: ...

    def truncate(self, final_state: Element, *, interrupted: bool = False) -> None: ...


class Agent(Protocol):
    def episode(self) -> EpisodeWriter: ...


def play(
    recorder: Recorder,
    env: Environment,
    episodes: int | None = None,
    *,
    steps: int | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
    on_episode: Callable[[float], object] | None = None,
) -> None:
    """Run the recorder's policy until either the `episodes` or the `steps` budget is exhausted.

    An episode is truncated after `max_steps`, by default the environment's time limit or 1,000.
    """
    for score in run_rollouts(recorder, env, episodes, steps, seed, max_steps):
        if on_episode is not None:
            on_episode(score)


def run_rollouts(
    agent: Agent,
    env: Environment,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
) -> Iterator[float]:
    """Run rollouts lazily, as `play` does, yielding each episode's undiscounted return."""
    if episodes is None and steps is None:
        raise InvalidInput("either episodes or steps is required")
    max_length = max_steps or (DEFAULT_MAX_STEPS if has_no_time_limit(env) else math.inf)
    budget = (math.inf if count is None else count for count in (episodes, steps))
    if isinstance(env, VectorEnv):
        return _run_vector_env(agent, env, seed, max_length, *budget)
    return _run_single_env(agent, env, seed, max_length, *budget)


def _run_single_env(
    agent: Agent,
    env: Env[Any, Any],
    seed: int | None,
    max_length: float,
    episodes: float,
    steps: float,
) -> Iterator[float]:
    to_state = make_element_converter(env.observation_space)
    to_env_action = make_value_converter(env.action_space)
    decode_mask = make_mask_decoder(env.action_space)
    while episodes > 0 and steps > 0:
        observation, info = env.reset(seed=seed)
        episode, done = agent.episode(), False
        length, length_limit = 0, min(max_length, steps)
        while not done:
            legal = decode_mask(info["action_mask"]) if "action_mask" in info else None
            action = episode.act(to_state(observation), legal)
            observation, reward, terminated, truncated, info = env.step(to_env_action(action))
            episode.reward(reward)
            length += 1
            done = terminated or truncated or length >= length_limit
        if terminated:
            episode.end()
        else:
            is_out_of_budget = not truncated and length < max_length
            episode.truncate(to_state(observation), interrupted=is_out_of_budget)
        seed, episodes, steps = None, episodes - 1, steps - length
        yield episode.score


def _run_vector_env(
    agent: Agent,
    env: VectorEnv[Any, Any, Any],
    seed: int | None,
    max_length: float,
    episodes: float,
    steps: float,
) -> Iterator[float]:
    """Run every recorded episode to its end: stopping at the n-th end would favor short ones.

    Sub-environments step together, so one without a recorded episode keeps stepping, unrecorded.
    """
    mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    # Native vector environments ignore `reset_mask` and reset every sub-environment. There, a
    # truncated one runs unrecorded until its episode ends, or until none is being recorded.
    supports_reset_mask = mode is AutoresetMode.DISABLED or isinstance(
        env.unwrapped, SyncVectorEnv | AsyncVectorEnv
    )
    action_space, env_indices = env.single_action_space, range(env.num_envs)
    to_state = make_element_converter(env.single_observation_space)
    to_env_action = make_value_converter(action_space)
    decode_mask = make_mask_decoder(action_space)

    def extract_states_and_masks(observations: Any, info: Any) -> list[tuple[Element, Any]]:
        states = map(to_state, iterate(env.observation_space, observations))
        return [
            (state, _get_info_value(info, "action_mask", env_index))
            for env_index, state in enumerate(states)
        ]

    states_and_masks = extract_states_and_masks(*env.reset(seed=seed))
    active: dict[int, EpisodeWriter] = {}
    lengths = [0 for _ in env_indices]  # steps since the reset; -1 if the next step is an autoreset
    actions = [action_space.sample() for _ in env_indices]
    while active or (episodes > 0 and steps > 0):
        if not active and min(lengths) > 0:
            states_and_masks = extract_states_and_masks(*env.reset())
            lengths = [0 for _ in env_indices]
        for env_index, (state, mask) in enumerate(states_and_masks):
            if lengths[env_index] == 0 and episodes > 0 and steps > 0:
                active[env_index], episodes = agent.episode(), episodes - 1
            if env_index in active and steps <= 0:
                (episode := active.pop(env_index)).truncate(state, interrupted=True)
                yield episode.score
            if env_index in active:
                actions[env_index] = to_env_action(active[env_index].act(state, decode_mask(mask)))
                steps -= 1
            elif lengths[env_index] >= 0 and (legal := decode_mask(mask)):
                actions[env_index] = to_env_action(legal[0])
        if not active and steps <= 0:
            return

        action_buffer: Any = create_empty_array(action_space, len(env_indices))
        batched = concatenate(action_space, actions, action_buffer)
        observations, rewards, terminated, truncated, info = env.step(batched)
        states_and_masks = extract_states_and_masks(observations, info)
        reset_mask = np.zeros(len(env_indices), bool)
        for env_index in env_indices:
            lengths[env_index] += 1
            done = terminated[env_index] or truncated[env_index]
            at_limit = lengths[env_index] >= max_length
            if env_index in active:
                active[env_index].reward(rewards[env_index])
            if env_index in active and (done or at_limit):
                episode = active.pop(env_index)
                if terminated[env_index]:
                    episode.end()
                elif done and mode is AutoresetMode.SAME_STEP:
                    episode.truncate(to_state(_get_info_value(info, "final_obs", env_index)))
                else:
                    episode.truncate(states_and_masks[env_index][0])
                yield episode.score
            if done:
                lengths[env_index] = -1 if mode is AutoresetMode.NEXT_STEP else 0
            reset_mask[env_index] = (
                mode is AutoresetMode.DISABLED if done else at_limit and supports_reset_mask
            )
        if reset_mask.any():
            after_reset = extract_states_and_masks(*env.reset(options={"reset_mask": reset_mask}))
            for env_index in np.flatnonzero(reset_mask).tolist():
                states_and_masks[env_index], lengths[env_index] = after_reset[env_index], 0


def _get_info_value(info: Any, key: str, env_index: int) -> Any:
    """Return one sub-environment's value for `key` in a vector `info`, or None."""
    if not isinstance(info, Mapping):  # a list, under DictInfoToList
        return info[env_index].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][env_index]):
        return None
    entry = info[key]
    if isinstance(entry, Mapping):
        mask_keys = {f"_{subkey}" for subkey in entry}
        subkeys = (subkey for subkey in entry if subkey not in mask_keys)
        return {subkey: _get_info_value(entry, subkey, env_index) for subkey in subkeys}
    return entry[env_index]
