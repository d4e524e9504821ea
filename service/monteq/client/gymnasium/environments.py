"""Introspection of single and vector environments."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gymnasium import Env, Space, Wrapper, wrappers
from gymnasium.vector import VectorEnv

Environment = Env[Any, Any] | VectorEnv[Any, Any, Any]


def get_spaces(env: Environment) -> tuple[Space[Any], Space[Any]]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def has_no_time_limit(env: Environment) -> bool:
    with open_single_env(env) as single_env:
        if single_env is None:
            return not getattr(env.unwrapped.spec, "max_episode_steps", None)
        return not any(
            isinstance(wrapper, wrappers.TimeLimit) for wrapper in iter_wrappers(single_env)
        )


@contextmanager
def open_single_env(env: Environment) -> Iterator[Env[Any, Any] | None]:
    """Yield `env`, a new sub-environment of a vector `env`, or None if natively vectorized."""
    if not isinstance(env, VectorEnv):
        yield env
    elif env_factories := getattr(env.unwrapped, "env_fns", None):
        with env_factories[0]() as single_env:
            yield single_env
    else:
        yield None


def iter_wrappers(env: Env[Any, Any]) -> Iterator[Env[Any, Any]]:
    while isinstance(env, Wrapper):
        yield env
        env = env.env
