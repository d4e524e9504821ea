"""The columnar representation of a batch of episodes that every wire format decodes to."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.columns import NUMERIC_STEP_COLUMNS

FINAL_TERMINATED = -2  # in `finals`: the episode terminated, so its final state is irrelevant
FINAL_MISSING = -3  # in `finals`: the episode was truncated, and its final state was not sent

# The axis that indexes each array. An optional array is empty if no episode provides it.
_AXIS_BY_FIELD = {
    "states": "step",
    "actions": "step",
    "rewards": "step",
    "finals": "episode",
    "continued": "episode",
    "legal_actions": "legal action",
    **{column.field: "step" for column in NUMERIC_STEP_COLUMNS},
}


@dataclass(frozen=True)
class Batch:
    """Concatenated episodes. Episode e has the steps `offsets[e]:offsets[e + 1]`.

    States and actions are indices into their spaces; open states index the batch's own `labels`.
    States that are not enumerable all have index 0, and their values are in `measurements`.
    Offsets are int64, indices int32 and the rest float64, each array contiguous.
    """

    offsets: Ints
    states: Ints
    actions: Ints
    rewards: Floats
    # Per episode: the state in which it was truncated, FINAL_TERMINATED or FINAL_MISSING.
    finals: Ints
    # Behavior probabilities. Empty if no episode has them; NaN throughout an episode without them.
    probabilities: Floats = field(default_factory=lambda: np.empty(0))
    # Step t allowed legal_actions[legal_offsets[t]:legal_offsets[t + 1]]; an empty slice means
    # not reported. Both arrays are empty if no step reports legal actions.
    legal_offsets: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    legal_actions: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    labels: list[str] = field(default_factory=list)
    # Empty if every duration is 1.
    durations: Floats = field(default_factory=lambda: np.empty(0))
    # Per episode: whether it continues a truncated episode. Empty if none does.
    continued: Bools = field(default_factory=lambda: np.empty(0, bool))
    # The coordinates along `get_measured_axes`, keyed by the field that holds the indices, with
    # shape (index count, axis count). If those of bins are absent, their midpoints are used.
    measurements: dict[str, Floats] = field(default_factory=dict)
    # The episodes are part of a file whose row order does not represent time.
    is_unordered: bool = False
    # The policy that played each step (see core/network_behavior.py). Empty if every id is 0.
    policy_ids: Floats = field(default_factory=lambda: np.empty(0))

    @property
    def episodes(self) -> int:
        return len(self.finals)

    @property
    def steps(self) -> int:
        return len(self.rewards)

    def select_episodes(self, episode_mask: Bools) -> Batch:
        """Return a batch of the episodes for which `episode_mask` is true."""
        episode_lengths, legal_counts = np.diff(self.offsets), np.diff(self.legal_offsets)
        step_mask = (
            episode_mask
            if self.steps == self.episodes
            else np.repeat(episode_mask, episode_lengths)
        )
        # Integer indexing is several times faster than indexing with an irregular boolean mask.
        selected = {"episode": np.flatnonzero(episode_mask), "step": np.flatnonzero(step_mask)}
        changes: dict[str, Any] = {"offsets": compute_offsets(episode_lengths[selected["episode"]])}
        if len(legal_counts):
            selected["legal action"] = np.flatnonzero(np.repeat(step_mask, legal_counts))
            changes["legal_offsets"] = compute_offsets(legal_counts[selected["step"]])
        for name, axis in _AXIS_BY_FIELD.items():
            if len(array := getattr(self, name)):
                changes[name] = array.take(selected[axis])
        changes["measurements"] = {
            name: values[selected[_AXIS_BY_FIELD[name]]]
            for name, values in self.measurements.items()
        }
        return replace(self, **changes)

    def get_label_order(self) -> Ints:
        """Return the indices into `labels` of the visited open states, by first occurrence."""
        has_final = self.finals >= 0
        visited = np.insert(self.states, self.offsets[1:][has_final], self.finals[has_final])
        first_occurrence = np.full(len(self.labels), len(visited))
        np.minimum.at(first_occurrence, visited, np.arange(len(visited)))
        return first_occurrence.argsort()[: np.count_nonzero(first_occurrence < len(visited))]

    def normalize_labels(self) -> Batch:
        """Drop unused labels and order the rest by first occurrence."""
        order = self.get_label_order()
        new_indices = np.empty(len(self.labels), np.int32)
        new_indices[order] = np.arange(len(order))
        return self.remap_states(
            new_indices, [self.labels[position] for position in order.tolist()]
        )

    def remap_states(self, new_indices: Ints, labels: list[str]) -> Batch:
        """Replace each state index i with `new_indices[i]`, which indexes the new `labels`."""
        finals = np.where(self.finals < 0, self.finals, new_indices.take(self.finals, mode="clip"))
        return replace(self, states=new_indices.take(self.states), finals=finals, labels=labels)


def drop_if_all_false(flags: Bools) -> Bools:
    return flags if flags.any() else flags[:0]


def compute_offsets(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def locate_in_segments(offsets: Ints, flat_index: int) -> tuple[int, int]:
    """Return the segment that contains `flat_index`, and the index within that segment."""
    segment = int(np.searchsorted(offsets, flat_index, side="right")) - 1
    return segment, flat_index - int(offsets[segment])
