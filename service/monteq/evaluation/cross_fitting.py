"""A log as the evaluator reads it: in merged batches, with each segment assigned to a fold."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from monteq.algorithms.episodes import BatchArrays
from monteq.core.arrays import Bools, Ints
from monteq.core.batch import FINAL_TERMINATED, Batch, compute_offsets, drop_if_all_false
from monteq.core.hash_split import hash_episodes

MIN_MERGED_BATCH_STEPS = 50_000
# Folds and standard errors need many independent samples, so a few long episodes are split.
MIN_UNSPLIT_SEGMENTS, TARGET_SEGMENT_COUNT, MIN_SEGMENT_STEPS = 30, 200, 50
FOLD_COUNT, LARGE_LOG_FOLD_COUNT, LARGE_LOG_STEPS = 3, 2, 2_000_000


class FoldedBatch(NamedTuple):
    batch: Batch
    folds: Ints  # by segment
    first_step: int  # the index in the log of its first step

    @property
    def steps(self) -> BatchArrays:
        return BatchArrays.from_batch(self.batch)

    def find_joined_segments(self) -> Bools:
        """Flag the continued segments that start in the previous segment's final state."""
        batch, is_joined = self.batch, np.zeros(len(self.folds), bool)
        if len(batch.continued):
            first_states = batch.states[batch.offsets[1:-1]]
            is_joined[1:] = batch.continued[1:] & (batch.finals[:-1] == first_states)
        return is_joined


@dataclass(frozen=True)
class EpisodeLog:
    read_batches: Callable[[], Iterable[Batch]]  # with the learner's state indices
    segment_count: int
    step_count: int  # without `skipped_step_count`
    bootstraps: bool
    skipped_step_count: int = 0  # at the start of the first batch, in whole segments
    training_fraction: float = 1.0  # the fraction of the learner's training data that it holds
    warnings: tuple[str, ...] = ()

    @property
    def fold_count(self) -> int:
        return LARGE_LOG_FOLD_COUNT if self.step_count > LARGE_LOG_STEPS else FOLD_COUNT

    def iter_folded_batches(self, min_steps: int = MIN_MERGED_BATCH_STEPS) -> Iterator[FoldedBatch]:
        """Merge batches up to `min_steps`, which does not affect a segment's fold."""
        first_segment, first_step = 0, 0
        for batch in map(concatenate_batches, _group_batches(self.read_batches(), min_steps)):
            if not self.bootstraps:
                batch = replace(batch, finals=np.full_like(batch.finals, FINAL_TERMINATED))
            elif self.segment_count < MIN_UNSPLIT_SEGMENTS:
                max_length = max(self.step_count // TARGET_SEGMENT_COUNT, MIN_SEGMENT_STEPS)
                batch = _split_segments(batch, max_length)
            if self.skipped_step_count and not first_segment:
                batch = batch.select_episodes(batch.offsets[1:] > self.skipped_step_count)
            folds = hash_episodes(first_segment, batch.episodes) * self.fold_count
            yield FoldedBatch(batch, folds.astype(np.int32), first_step)
            first_segment, first_step = first_segment + batch.episodes, first_step + batch.steps


def _group_batches(batches: Iterable[Batch], min_steps: int) -> Iterator[list[Batch]]:
    group, step_count = [], 0
    for batch in batches:
        group.append(batch)
        step_count += batch.steps
        if step_count >= min_steps:
            yield group
            group, step_count = [], 0
    if group:
        yield group


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """An optional column that only some batches have gets its default in the others."""
    if len(batches) == 1:
        return batches[0]

    def concatenate_column(name: str, default: float = 0, axis: str = "steps") -> np.ndarray:
        arrays = [getattr(batch, name) for batch in batches]
        if not any(map(len, arrays)):
            return np.asarray(arrays[0])
        filled = (
            array if len(array) else np.full(getattr(batch, axis), default, array.dtype)
            for array, batch in zip(arrays, batches, strict=True)
        )
        return np.concatenate(list(filled))

    legal_offsets = batches[0].legal_offsets
    if any(len(batch.legal_offsets) for batch in batches):
        counts = (
            np.diff(batch.legal_offsets) if len(batch.legal_offsets) else np.zeros(batch.steps, int)
            for batch in batches
        )
        legal_offsets = compute_offsets(np.concatenate(list(counts)))
    return Batch(
        compute_offsets(np.concatenate([np.diff(batch.offsets) for batch in batches])),
        concatenate_column("states"),
        concatenate_column("actions"),
        concatenate_column("rewards"),
        concatenate_column("finals"),
        probabilities=concatenate_column("probabilities", np.nan),
        legal_offsets=legal_offsets,
        legal_actions=np.concatenate([batch.legal_actions for batch in batches]),
        durations=concatenate_column("durations", 1),
        continued=concatenate_column("continued", False, "episodes"),
        is_unordered=any(batch.is_unordered for batch in batches),
    )


def _split_segments(batch: Batch, max_length: int) -> Batch:
    part_counts = -(-np.diff(batch.offsets) // max_length)
    parents = np.repeat(np.arange(batch.episodes), part_counts)
    part_indices = np.arange(len(parents)) - compute_offsets(part_counts)[parents]
    offsets = np.append(batch.offsets[parents] + part_indices * max_length, batch.steps)
    is_last = part_indices == part_counts[parents] - 1
    finals = np.where(is_last, batch.finals[parents], batch.states.take(offsets[1:], mode="clip"))
    continued = (part_indices > 0) | (batch.continued[parents] if len(batch.continued) else False)
    return replace(batch, offsets=offsets, finals=finals, continued=drop_if_all_false(continued))
