"""Short random rollouts, which estimate the range of an environment's observations."""

import random
from collections.abc import Sequence
from typing import Self, SupportsFloat

import numpy as np

from monteq.client.connection import JsonObject
from monteq.client.gymnasium.discretization import RolloutSample
from monteq.client.gymnasium.environments import Environment
from monteq.client.gymnasium.rollouts import run_rollouts
from monteq.client.tables import Element
from monteq.core.spaces import build_space
from monteq.schemas.mdps import SpaceSpec

RANDOM_ROLLOUT_STEPS = 2000


def sample_random_rollouts(env: Environment, action_spec: JsonObject) -> RolloutSample:
    """Sample observations with a fixed seed, so that an environment always gets the same bins."""
    actions = build_space(SpaceSpec.model_validate(action_spec))
    agent = _RandomAgent(actions.decode(np.arange(actions.size)))
    episode_count = sum(1 for _ in run_rollouts(agent, env, steps=RANDOM_ROLLOUT_STEPS, seed=0))
    return RolloutSample(np.array(agent.states, float), 2 * agent.terminated_count > episode_count)


class _RandomAgent:
    """Implements `Agent` and `EpisodeWriter` with a uniform policy, and records only states."""

    score = 0.0

    def __init__(self, actions: list[Element]) -> None:
        self._actions, self._random = actions, random.Random(0)
        self.states: list[Element] = []
        self.terminated_count = 0

    def episode(self) -> Self:
        return self

    def act(self, state: Element, legal_actions: Sequence[Element] | None) -> Element:
        self.states.append(state)
        return self._random.choice(legal_actions or self._actions)

    def reward(self, reward: SupportsFloat) -> None:
        pass

    def end(self) -> None:
        self.terminated_count += 1

    def truncate(self, final_state: Element, *, interrupted: bool = False) -> None:
        self.states.append(final_state)
