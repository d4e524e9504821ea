"""Chunks of a log as flat arrays, computed once for all candidates.

The estimators' kernels then need no inner loop for each episode, which is slow for short episodes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from monteq.algorithms.episodes import BatchArrays, as_nonnegative_index
from monteq.algorithms.masks import fill_masked_policy
from monteq.core.arrays import Bools, Floats, Ints
from monteq.evaluation.cross_fitting import FoldedBatch
from monteq.evaluation.doubly_robust import Segments
from monteq.evaluation.masked_states import CandidatePolicy, MaskedStateIndex
from monteq.jit import compile_kernel

_EPISODES_PER_CHUNK = 20_000  # amortizes the calls, while the influence terms stay in cache


class StepArrays(NamedTuple):
    """States are masked states. The index `MaskedStateIndex.size` stands for termination."""

    first_step: int  # in its batch
    segments: Segments
    final_states: Ints  # by segment; the remaining arrays are by step
    segment_indices: Ints
    folds: Ints
    states: Ints
    actions: Ints
    next_states: Ints
    durations: Floats


class TargetPolicy(NamedTuple):
    policy: CandidatePolicy
    masked_probabilities: Floats  # under each masked state's mask, or the mean over its masks
    has_mixed_masks: Bools  # by masked state: the policy then differs from step to step
    scratch: Floats


def iter_step_arrays(
    folded: FoldedBatch, state_index: MaskedStateIndex, gamma: float
) -> Iterator[StepArrays]:
    batch, is_joined = folded.steps, folded.find_joined_segments()
    states, finals = state_index.index_steps(batch)
    finals = np.where(finals < 0, np.int32(state_index.size), finals)
    is_start = ~batch.continued if len(batch.continued) else np.ones(len(finals), bool)
    starts = np.flatnonzero(~is_joined)[::_EPISODES_PER_CHUNK].tolist()
    for start, stop in zip(starts, [*starts[1:], len(finals)], strict=True):
        first_step, chunk = int(batch.offsets[start]), slice(start, stop)
        offsets = batch.offsets[start : stop + 1] - first_step
        steps = slice(first_step, first_step + offsets[-1])
        durations, discounts = np.ones(offsets[-1]), np.full(offsets[-1], float(gamma))
        if len(batch.durations):
            durations, discounts = batch.durations[steps], gamma ** batch.durations[steps]
        indices, folds = np.arange(stop - start, dtype=np.int32), folded.folds[chunk]
        if len(indices) < len(durations):
            folds = folds[indices := indices.repeat(np.diff(offsets))]
        next_states = np.roll(states[steps], -1)
        next_states[offsets[1:] - 1] = finals[chunk]
        yield StepArrays(
            first_step,
            Segments(offsets, is_start[chunk], is_joined[chunk], batch.rewards[steps], discounts),
            finals[chunk],
            indices,
            folds,
            states[steps],
            batch.actions[steps],
            next_states,
            durations,
        )


@compile_kernel
def gather_predictions(
    batch: BatchArrays,
    steps: StepArrays,
    target: TargetPolicy,
    is_cross_fitted: bool,
    q: Floats,
    values: Floats,
    out: Floats,
) -> None:
    """Write each step's π(A | S), Q̂(S, A) and V̂(S) to the rows of `out`.

    `q` and `values` are indexed by fold first. If they are empty, only π is written.
    """
    probabilities, preferences = target.policy
    for t in range(len(steps.states)):
        fold, state = as_nonnegative_index(steps.folds[t]), as_nonnegative_index(steps.states[t])
        action, variant = as_nonnegative_index(steps.actions[t]), is_cross_fitted * (1 + fold)
        out[0, t] = target.masked_probabilities[variant, state, action]
        if len(q):
            out[1, t], out[2, t] = q[fold, state, action], values[fold, state]
        if target.has_mixed_masks[state]:
            row, ranking = probabilities[variant, state], preferences[variant, state]
            fill_masked_policy(batch, steps.first_step + t, row, ranking, target.scratch)
            out[0, t], out[2, t] = target.scratch[action], 0.0
            for other in range(len(target.scratch) if len(q) else 0):
                out[2, t] += target.scratch[other] * q[fold, state, other]
