"""A masked state is a state together with the actions that were legal in it.

A mask can reveal what the state omits, so steps with different masks are modelled separately.
Masked states are indexed in order of first occurrence, so that a model's size follows the log.
"""

from typing import NamedTuple

import numpy as np

from monteq.algorithms.episodes import BatchArrays
from monteq.algorithms.masks import fill_masked_policy, has_mask, hash_mask
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_inline, compile_kernel

# A state has a slot for unmasked steps, one for each of its first masks, and one for all others.
MAX_DISTINCT_MASKS = 8
UNMASKED_SLOT, OVERFLOW_SLOT = 0, MAX_DISTINCT_MASKS + 1


class MaskedStateIndices(NamedTuple):
    steps: Ints
    finals: Ints  # negative where the batch has no final state


class CandidatePolicy(NamedTuple):
    """Arrays by variant, state and action.

    Variant 0 is the policy to score. If it was learned from this log, variant 1 + k is the policy
    that the same method learns without fold k.
    """

    probabilities: Floats  # before masking
    preferences: Floats  # ranks the legal actions if they all have probability 0; may be empty


class MaskedStateIndex:
    def __init__(self, state_count: int) -> None:
        self.size = 0
        # Zeros use no memory until they are written, so an entry holds its index + 1.
        self._entries = np.zeros((OVERFLOW_SLOT + 1, state_count), np.int32)
        self._mask_hashes = np.zeros((OVERFLOW_SLOT, state_count))

    def index_steps(self, steps: BatchArrays) -> MaskedStateIndices:
        indices = MaskedStateIndices(np.empty_like(steps.states), np.empty_like(steps.finals))
        self.size = _assign_indices(steps, self._entries, self._mask_hashes, self.size, indices)
        return indices

    def decode_all(self) -> tuple[Ints, Bools]:
        """Return each masked state's state, and whether it pools several masks."""
        slots, states = np.nonzero(self._entries)
        order = self._entries[slots, states].argsort()
        return states[order].astype(np.int32), slots[order] == OVERFLOW_SLOT


@compile_kernel
def _assign_indices(
    steps: BatchArrays, entries: Ints, mask_hashes: Floats, size: int, out: MaskedStateIndices
) -> int:
    for t, state in enumerate(steps.states):
        slot = _find_mask_slot(mask_hashes, state, hash_mask(steps, t)) if has_mask(steps, t) else 0
        if entries[slot, state] == 0:
            entries[slot, state] = size = size + 1
        out.steps[t] = entries[slot, state] - 1
    for segment, state in enumerate(steps.finals):
        if state >= 0 and entries[UNMASKED_SLOT, state] == 0:
            entries[UNMASKED_SLOT, state] = size = size + 1
        out.finals[segment] = entries[UNMASKED_SLOT, state] - 1 if state >= 0 else state
    return size


@compile_inline
def _find_mask_slot(mask_hashes: Floats, state: int, mask_hash: float) -> int:
    for slot in range(1, OVERFLOW_SLOT):
        if mask_hashes[slot, state] in (0.0, mask_hash):
            mask_hashes[slot, state] = mask_hash
            return slot
    return OVERFLOW_SLOT


@compile_kernel
def accumulate_masked_policy(
    steps: BatchArrays,
    states: Ints,
    has_mixed_masks: Bools,
    policy: CandidatePolicy,
    sums: Floats,
    scratch: Floats,
) -> None:
    """Add `policy` under each step's mask to `sums`, whose last column counts the steps added."""
    for variant in range(len(sums)):
        for t, state in enumerate(states):
            if has_mask(steps, t) and (has_mixed_masks[state] or sums[variant, state, -1] == 0):
                row = policy.probabilities[variant, state]
                fill_masked_policy(steps, t, row, policy.preferences[variant, state], scratch)
                for action in range(len(scratch)):
                    sums[variant, state, action] += scratch[action]
                sums[variant, state, -1] += 1
