"""Validation and chunking of episodes that arrive step by step, at the recorder or at `/step`.

Each step is validated on arrival, since an error at upload would reject its whole batch.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from monteq.core.mdp import Mdp
from monteq.core.spaces import UNKNOWN_INDEX, make_element_error
from monteq.errors import InvalidInput, format_value
from monteq.schemas.fields import MAX_LABEL_LENGTH
from monteq.schemas.learners import LearnerSpec, LearnerSummary

# The policy is refreshed when its training data has grown by this fraction: early on it changes
# with every episode, later hardly at all.
POLICY_REFRESH_GROWTH = 0.05
# Most episodes end within the first chunk, so the log has their complete return.
FIRST_CHUNK_STEPS = 256
MIN_CHUNK_STEPS = 16
# Monte Carlo bootstraps at the end of each chunk; long chunks discount that estimate heavily.
MONTE_CARLO_CHUNK_STEPS = 1000

# (action, probability) pairs and their cumulative probabilities: `outcomes[bisect(bounds, u)]` is
# a sample for u uniform in [0, 1). A plain tuple unpacks faster than a NamedTuple.
type CategoricalDistribution = tuple[list[tuple[Any, float]], list[float]]


def build_categorical(actions: Sequence[Any], weights: Sequence[float]) -> CategoricalDistribution:
    """Normalize `weights` to a distribution over `actions`, which is uniform if all are 0."""
    weights = weights if any(weights) else [1.0] * len(weights)
    total = sum(weights)
    pairs = zip(actions, weights, strict=True)
    outcomes = [(action, weight / total) for action, weight in pairs if weight]
    # Omit the last bound, so that rounding cannot leave a gap below 1.
    return outcomes, list(accumulate(probability for _, probability in outcomes[:-1]))


def compute_max_chunk_steps(learner: LearnerSpec | LearnerSummary, elapsed_steps: int) -> float:
    """Return the maximum length of an episode's next chunk, after `elapsed_steps` steps.

    The result is infinite if the learner needs complete episodes.
    """
    if learner.truncation != "bootstrap":
        return math.inf
    growth_steps = math.ceil(POLICY_REFRESH_GROWTH * elapsed_steps)
    if learner.traits.stepwise:
        is_continuing = elapsed_steps or learner.gamma is None
        return max(growth_steps, MIN_CHUNK_STEPS) if is_continuing else FIRST_CHUNK_STEPS
    return math.inf if learner.gamma == 1 else max(growth_steps, MONTE_CARLO_CHUNK_STEPS)


def check_state(mdp: Mdp, state: Any) -> int:
    """Validate `state` and return its index: UNKNOWN_INDEX for an open state not in the spec."""
    index = mdp.states.index(state)
    if index == UNKNOWN_INDEX and not mdp.open:
        raise make_element_error(mdp.states, state, "/state")
    if index == UNKNOWN_INDEX and not (isinstance(state, str) and len(state) <= MAX_LABEL_LENGTH):
        raise InvalidInput(f"{format_value(state)} is not {mdp.state_description}", "/state")
    return index


def check_decision(mdp: Mdp, state: Any, legal_actions: Sequence[Any] | None) -> int:
    """Validate a non-terminal `state` and its `legal_actions`, and return the state's index."""
    index = check_state(mdp, state)
    if mdp.terminal[index]:
        detail = f"{format_value(state)} is a terminal state, in which no action can be taken"
        raise InvalidInput(detail, "/state")
    if legal_actions is not None:
        if not legal_actions:
            raise InvalidInput("no action is legal: end the episode", "/legal_actions")
        for action in legal_actions:
            check_action(mdp, index, action, "/legal_actions")
    return index


def check_action(mdp: Mdp, state_index: int, action: Any, pointer: str = "/action") -> int:
    """Validate that `action` is legal in the state, and return its index."""
    index = mdp.actions.index(action)
    if index == UNKNOWN_INDEX:
        raise InvalidInput(f"{format_value(action)} is not {mdp.actions}", pointer)
    if mdp.illegal[state_index, index]:
        detail = f"{format_value(action)} is not among the MDP's legal actions of this state"
        raise InvalidInput(detail, pointer)
    return index


def make_reward_error(mdp: Mdp, reward: float) -> InvalidInput:
    low, high = mdp.reward_range
    return InvalidInput(f"{reward} is not a finite reward from {low:g} to {high:g}", "/reward")
