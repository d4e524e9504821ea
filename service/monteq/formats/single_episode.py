"""The JSON episode struct, and a fast path from one small episode to a batch.

The vectorized path makes about 50 numpy calls regardless of size. For the few steps that a
simulator posts at a time, Python lists are three times as fast.
"""

from typing import Any

import msgspec
import numpy as np

from monteq.core.batch import FINAL_MISSING, FINAL_TERMINATED, Batch
from monteq.core.columns import NUMERIC_STEP_COLUMNS
from monteq.core.mdp import Mdp

_NULL = msgspec.Raw(b"null")
_NUMBERS_DECODER = msgspec.json.Decoder(list[float])
_ELEMENTS_DECODER = msgspec.json.Decoder(list[Any])


class RawEpisode(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """`schemas.batches.Episode`, with its long arrays left as unparsed JSON."""

    states: msgspec.Raw
    rewards: msgspec.Raw
    actions: msgspec.Raw = _NULL
    behavior_probabilities: msgspec.Raw = _NULL
    durations: msgspec.Raw = _NULL
    policy_ids: msgspec.Raw = _NULL
    legal_actions: list[list[Any] | None] | None = None
    truncated: bool = False
    continued: bool = False


def try_convert_episode(episode: RawEpisode, mdp: Mdp) -> Batch | None:
    """Convert `episode`, or return None to leave rare and invalid input to the vectorized path."""
    if mdp.open or mdp.measured_axes or mdp.binned_action_axes or episode.legal_actions is not None:
        return None
    try:
        states = _ELEMENTS_DECODER.decode(episode.states)
        actions = _ELEMENTS_DECODER.decode(episode.actions)
        rewards = _NUMBERS_DECODER.decode(episode.rewards)
        step_values = {
            step_column: _NUMBERS_DECODER.decode(text)
            for step_column in NUMERIC_STEP_COLUMNS
            if (text := getattr(episode, step_column.argument)) != _NULL
        }
    except msgspec.ValidationError:
        return None
    step_count = len(rewards)
    if not step_count or len(actions) != step_count or len(states) - step_count not in (0, 1):
        return None
    optional: dict[str, Any] = {"continued": np.ones(1, bool)} if episode.continued else {}
    for step_column, values in step_values.items():
        if len(values) != step_count:
            return None
        optional[step_column.field] = step_column.drop_if_all_default(np.array(values))
    final = mdp.states.index(states.pop()) if len(states) > step_count else FINAL_MISSING
    return Batch(
        np.array([0, step_count]),
        mdp.states.encode(states),
        mdp.actions.encode(actions),
        np.array(rewards),
        np.array([final if episode.truncated else FINAL_TERMINATED], np.int32),
        **optional,
    )
