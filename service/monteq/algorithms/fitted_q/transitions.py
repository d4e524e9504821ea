"""Steps as rows of coordinates, in the form in which the replay buffer stores them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import FINAL_MISSING, FINAL_TERMINATED, Batch
from monteq.core.coordinates import get_state_coordinates
from monteq.core.mdp import Mdp

ACTION, REWARD, DURATION, IS_TERMINAL, IS_START, FIRST_COORDINATE = range(6)  # columns
NO_ACTION = -1


class Transitions(NamedTuple):
    """A row for each step, and one with NO_ACTION for the final state of a truncated episode.

    So the next state of a step that is not terminal is in the next row.
    """

    rows: Floats
    masks: NDArray[np.uint8]  # the illegal actions of each row, packed by `np.packbits`

    @classmethod
    def from_batch(cls, mdp: Mdp, batch: Batch, bootstraps: bool = True) -> Self:
        """Without `bootstraps`, a truncated episode counts as terminated."""
        step_coordinates, final_coordinates = get_state_coordinates(mdp, batch)
        step_rows, final_rows, has_final = locate_rows(batch, bootstraps)
        shape = batch.steps + len(final_rows), FIRST_COORDINATE + step_coordinates.shape[1]
        rows = np.zeros(shape)
        rows[step_rows, FIRST_COORDINATE:] = step_coordinates
        rows[final_rows, FIRST_COORDINATE:] = final_coordinates[has_final]
        rows[:, ACTION] = NO_ACTION
        rows[step_rows, ACTION], rows[step_rows, REWARD] = batch.actions, batch.rewards
        rows[step_rows, DURATION] = batch.durations if len(batch.durations) else 1
        is_start = ~batch.continued if len(batch.continued) else True
        rows[step_rows[batch.offsets[:-1]], IS_START] = is_start
        last_rows = step_rows[batch.offsets[1:] - 1]
        is_terminal = (batch.finals == FINAL_TERMINATED) | (not bootstraps)
        rows[last_rows[is_terminal], IS_TERMINAL] = 1
        # A step whose next state is unknown only supplies the next state of the step before it.
        rows[last_rows[~is_terminal & ~has_final], :IS_TERMINAL] = NO_ACTION, 0, 0
        masks = np.zeros((len(rows), count_mask_bytes(mdp)), np.uint8)
        if len(batch.legal_offsets):
            counts = np.diff(batch.legal_offsets)
            masks[step_rows[counts > 0]] = np.packbits(np.ones(mdp.actions.size, bool))
            bytes_, bits = np.divmod(batch.legal_actions, 8)
            cleared = ~(128 >> bits).astype(np.uint8)
            np.bitwise_and.at(masks, (np.repeat(step_rows, counts), bytes_), cleared)
        if mdp.has_restrictions:
            masks[step_rows] |= np.packbits(mdp.illegal[batch.states], axis=1)
            masks[final_rows] |= np.packbits(mdp.illegal[batch.finals[has_final]], axis=1)
        return cls(rows, masks)

    @classmethod
    def concatenate(cls, parts: Sequence[Transitions]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def select(self, rows: slice | Ints | Bools) -> Transitions:
        return Transitions(self.rows[rows], self.masks[rows])

    @property
    def has_steps(self) -> bool:
        return bool((self.rows[:, ACTION] != NO_ACTION).any())

    @property
    def coordinates(self) -> Floats:
        return self.rows[:, FIRST_COORDINATE:]


def locate_rows(batch: Batch, bootstraps: bool) -> tuple[Ints, Ints, Bools]:
    """Return the rows of the steps and of the final states, and which episodes have the latter."""
    has_final = (batch.finals != FINAL_TERMINATED) & (batch.finals != FINAL_MISSING) & bootstraps
    shifts = np.cumsum(has_final) - has_final
    step_rows = np.arange(batch.steps) + np.repeat(shifts, np.diff(batch.offsets))
    return step_rows, (batch.offsets[1:] + shifts)[has_final], has_final


def count_mask_bytes(mdp: Mdp) -> int:
    return -(-mdp.actions.size // 8)


def unpack_masks(masks: NDArray[np.uint8], action_count: int) -> Bools:
    return np.unpackbits(masks, axis=1, count=action_count).view(bool)
