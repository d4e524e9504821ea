"""A tabular environment with a vectorized simulator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
TERMINAL = None
Outcome = tuple[float, Any, float]  # probability, next state or TERMINAL, reward


class TabularEnvironment:
    """An MDP given by its outcomes. The service sees indices into `states` and `actions`."""

    def __init__(
        self,
        states: Sequence[Any],
        actions: Sequence[str],
        gamma: float,
        get_outcomes: Callable[[Any, str], Iterable[Outcome]],
    ) -> None:
        self.states, self.actions, self.gamma = list(states), list(actions), gamma
        table = [[list(get_outcomes(state, action)) for action in actions] for state in states]
        shape = len(states), len(actions), max(len(pair) for row in table for pair in row)
        self._probabilities, self._rewards = np.zeros(shape), np.zeros(shape)
        self._next_states = np.full(shape, -1)
        for pair in np.ndindex(shape[:2]):
            for index, (probability, next_state, reward) in enumerate(table[pair[0]][pair[1]]):
                self._probabilities[pair][index], self._rewards[pair][index] = probability, reward
                self._next_states[pair][index] = (
                    -1 if next_state is TERMINAL else self.states.index(next_state)
                )

    def get_spec(self) -> dict[str, Any]:
        """Return the MDP spec. Its transitions serve exact solutions; learners never read them."""
        states, actions, _ = rows = self._probabilities.nonzero()
        transitions = {
            "states": states,
            "actions": actions,
            "probabilities": self._probabilities[rows],
            "next_states": self._next_states[rows],
            "rewards": self._rewards[rows],
            "terminated": self._next_states[rows] < 0,
        }
        sizes = {"states": len(self.states), "actions": len(self.actions)}
        return sizes | {"gamma": self.gamma, "transitions": transitions}

    def sample_episodes(
        self,
        policy: Array,
        starts: Sequence[int] | Array,
        rng: np.random.Generator,
        first_actions: Sequence[int] | None = None,
        max_steps: int = 10_000,
    ) -> dict[str, Array]:
        """Sample one episode from each start, as keyword arguments for `Learner.send_arrays`."""
        current_states, steps = np.array(starts), []
        active = np.arange(len(current_states))
        while len(active) and len(steps) < max_steps:
            states = current_states[active]
            use_first_actions = first_actions is not None and not steps
            actions = (
                np.array(first_actions)
                if use_first_actions
                else _sample_categorical(policy[states], rng)
            )
            outcome = (
                states,
                actions,
                _sample_categorical(self._probabilities[states, actions], rng),
            )
            steps.append((active, states, actions, self._rewards[outcome]))
            current_states[active] = self._next_states[outcome]
            active = active[current_states[active] >= 0]
        episodes, states, actions, rewards = map(np.concatenate, zip(*steps, strict=True))
        order = episodes.argsort(kind="stable")
        return {
            "lengths": np.bincount(episodes),
            "states": states[order],
            "actions": actions[order],
            "rewards": rewards[order],
            "truncated": current_states >= 0,
            "final_states": current_states,
        }


def _sample_categorical(probabilities: Array, rng: np.random.Generator) -> Array:
    """Sample a column index for each row of `probabilities`."""
    bounds = probabilities.cumsum(axis=1)
    return (rng.random((len(bounds), 1)) * bounds[:, -1:] >= bounds).sum(axis=1)
