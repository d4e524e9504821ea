"""Derives an MDP spec from an environment: its spaces, display and known dynamics."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import ActionWrapper, Env, ObservationWrapper, spaces, wrappers
from gymnasium.vector import VectorEnv

from monteq.client.connection import JsonObject
from monteq.client.gymnasium.discretization import BinsLike
from monteq.client.gymnasium.environments import (
    Environment,
    get_spaces,
    iter_wrappers,
    open_single_env,
)
from monteq.client.gymnasium.known_tasks import get_display_spec, name_dimensions
from monteq.client.gymnasium.random_rollouts import sample_random_rollouts
from monteq.client.gymnasium.spaces import build_space_spec

# Any other wrapper may change states, actions or rewards, which invalidates the dynamics in `P`.
_DYNAMICS_PRESERVING_WRAPPERS = (
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)


def spec_of(env: Environment, bins: BinsLike = None, action_bins: BinsLike = None) -> JsonObject:
    """Return the keyword arguments of `Client.create_mdp`, except `name` and `gamma`.

    A Box observation stays continuous unless `bins` is given. If `bins` does not fully specify the
    bins, this runs random rollouts.
    """
    states, actions = get_spaces(env)
    spec = {"actions": build_space_spec(actions, "action", action_bins)}
    sample_rollouts = partial(sample_random_rollouts, env, spec["actions"])
    spec["states"] = build_space_spec(states, "state", bins, sample_rollouts)
    if isinstance(env, VectorEnv) and env is not env.unwrapped:
        return spec
    with open_single_env(env) as single_env:
        if single_env is None or _has_unwrapped_spaces(single_env):
            unwrapped = (single_env or env).unwrapped
            name_dimensions(spec, unwrapped)
            if display := get_display_spec(unwrapped):
                spec["display"] = display
        if single_env is None:
            return spec
        is_discrete = isinstance(states, spaces.Discrete) and isinstance(actions, spaces.Discrete)
        if is_discrete and _has_known_dynamics(single_env):
            spec |= _extract_dynamics(single_env.unwrapped, spec["states"]["start"])
    return spec


def _has_unwrapped_spaces(env: Env[Any, Any]) -> bool:
    space_wrappers = ActionWrapper | ObservationWrapper
    return get_spaces(env) == get_spaces(env.unwrapped) and not any(
        isinstance(wrapper, space_wrappers) for wrapper in iter_wrappers(env)
    )


def _has_known_dynamics(env: Env[Any, Any]) -> bool:
    return (
        isinstance(getattr(env.unwrapped, "P", None), Mapping)
        and all(type(wrapper) in _DYNAMICS_PRESERVING_WRAPPERS for wrapper in iter_wrappers(env))
        # Taxi's fickle passenger changes destination outside `P`.
        and not getattr(env.unwrapped, "fickle_passenger", False)
    )


def _extract_dynamics(env: Any, first_state: int) -> JsonObject:
    rows = [
        (
            int(state),
            int(action),
            float(probability),
            int(next_state),
            float(reward),
            bool(terminated),
        )
        for state, by_action in env.P.items()
        for action, outcomes in by_action.items()
        for probability, next_state, reward, terminated in outcomes
    ]
    names = "states", "actions", "probabilities", "next_states", "rewards", "terminated"
    dynamics = {"transitions": dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))}
    if hasattr(env, "initial_state_distrib"):
        probabilities = np.asarray(env.initial_state_distrib, float)
        starts = probabilities.nonzero()[0]
        dynamics["initial"] = {
            "states": (starts + first_state).tolist(),
            "probabilities": probabilities[starts].tolist(),
        }
    return dynamics
