"""Resumable import: recognition of a file, even after it has grown, so no step is imported twice.

A file's steps have a rolling hash, and a batch's idempotency key contains the hash at its last
step. The learner's receipts therefore give each file's resume point, for any format or batch size.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.columns import DURATION, PROBABILITY
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels
from monteq.formats.batch_to_table import build_element_columns
from monteq.schemas.batches import Receipt

type Hashes = NDArray[np.uint64]

# A prefix identifies a log once this many of its steps differ from the preceding step.
FINGERPRINT_CHANGE_COUNT = 32
# Keys are DIGEST-FINGERPRINT-END_HASH. Release 0.1 wrote DIGEST-NUMBER.
_IDEMPOTENCY_KEY_PATTERN = re.compile(r"([0-9a-f]{32})-(?:([0-9a-f]{16})-([0-9a-f]{16})|\d+)")


class ImportCheckpoint(NamedTuple):
    """A previously imported batch."""

    sequence: int
    step_count: int
    end_hash: int | None  # the rolling hash at its last step; None for a key of release 0.1


class CheckpointIndex:
    """A learner's import checkpoints, indexed by file digest and by prefix or name fingerprint."""

    def __init__(self, receipts: Iterable[Receipt]) -> None:
        self._by_fingerprint: dict[str, list[ImportCheckpoint]] = defaultdict(list)
        end_hashes = []
        for receipt in receipts:
            if match := _IDEMPOTENCY_KEY_PATTERN.fullmatch(receipt.key or ""):
                digest, fingerprint, end_hex = match.groups()
                end_hash = int(end_hex, 16) if end_hex else None
                checkpoint = ImportCheckpoint(receipt.sequence, receipt.steps, end_hash)
                self._by_fingerprint[digest].append(checkpoint)
                self._by_fingerprint[fingerprint].append(checkpoint)
                end_hashes.append(checkpoint.end_hash or 0)
        self._end_hashes = np.unique(np.array(end_hashes, np.uint64))

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._by_fingerprint)

    def get_checkpoints(self, fingerprint: str | None) -> set[ImportCheckpoint]:
        return set(self._by_fingerprint.get(fingerprint, ())) if fingerprint else set()

    def find_end_indices(self, hashes: Hashes) -> list[int]:
        """Return the indices of `hashes` that equal the end hash of a checkpoint."""
        if not len(self._end_hashes):
            return []
        nearest = self._end_hashes.take(self._end_hashes.searchsorted(hashes), mode="clip")
        return list(map(int, np.flatnonzero(nearest == hashes)))


class ResumePoint(NamedTuple):
    step_count: int  # leading steps of the file that the learner already has
    sequences: set[int]  # of the batches that contain those steps
    has_conflict: bool  # the learner has other steps of this file that no longer match it


class RollingHash:
    """The rolling hash of the episodes that start in one file.

    Files with equal steps count as different logs if their `seed` differs.
    """

    def __init__(
        self, file_name: str, digest: str, seed: str, checkpoints: CheckpointIndex
    ) -> None:
        self.file_name, self.step_count = file_name, 0
        self._digest, self._checkpoints = digest, checkpoints
        self._hash = xxhash.xxh3_64_intdigest(seed.encode(errors="replace"))
        self._change_count, self._last_step_hash = 0, np.zeros(1, np.uint64)
        self._prefix_fingerprint: str | None = None
        self._step_count_by_end_hash: dict[int, int] = {}  # of the checkpoints matched so far

    def add_batch(self, batch: Batch, mdp: Mdp) -> int:
        """Hash the steps of `batch`, and return the rolling hash at its last step."""
        step_hashes = np.zeros(batch.steps, np.uint64)
        for values in _iter_hashed_columns(batch, mdp):
            step_hashes = _mix_hashes(step_hashes, (values + 0.0).view(np.uint64))
        first_step = self.step_count + 1
        step_numbers = np.arange(first_step, first_step + batch.steps, dtype=np.uint64)
        terms = _mix_hashes(_mix_hashes(step_hashes, step_numbers), step_numbers)
        rolling_hashes = terms.cumsum(dtype=np.uint64) + np.uint64(self._hash)
        if self._prefix_fingerprint is None:
            changes = np.flatnonzero(np.diff(step_hashes, prepend=self._last_step_hash))
            if self._change_count + len(changes) >= FINGERPRINT_CHANGE_COUNT:
                prefix_end = changes[FINGERPRINT_CHANGE_COUNT - self._change_count - 1]
                self._prefix_fingerprint = f"{rolling_hashes[prefix_end]:016x}"
            self._change_count += len(changes)
            self._last_step_hash = step_hashes[-1:].copy()
        for index in self._checkpoints.find_end_indices(rolling_hashes):
            self._step_count_by_end_hash[int(rolling_hashes[index])] = first_step + index
        self.step_count, self._hash = self.step_count + batch.steps, int(rolling_hashes[-1])
        return self._hash

    def build_idempotency_key(self, end_hash: int) -> str:
        fingerprint = self._prefix_fingerprint or self._name_fingerprint
        return f"{self._digest}-{fingerprint}-{end_hash:016x}"

    def find_resume_point(self) -> ResumePoint:
        by_content = self._checkpoints.get_checkpoints(self._digest)
        by_content |= self._checkpoints.get_checkpoints(self._prefix_fingerprint)
        candidates = by_content | self._checkpoints.get_checkpoints(self._name_fingerprint)
        step_counts = self._step_count_by_end_hash
        matched = {checkpoint for checkpoint in candidates if checkpoint.end_hash in step_counts}
        legacy = {checkpoint for checkpoint in by_content if checkpoint.end_hash is None}
        ends = [step_counts[checkpoint.end_hash or 0] for checkpoint in matched]
        ends.append(sum(checkpoint.step_count for checkpoint in legacy))
        step_count = min(max(ends), self.step_count)
        sequences = {checkpoint.sequence for checkpoint in matched | legacy}
        has_conflict = step_count < self.step_count and bool(by_content - matched - legacy)
        return ResumePoint(step_count, sequences, has_conflict)

    @property
    def _name_fingerprint(self) -> str:
        """The fallback for a file that is too short or too repetitive for a prefix fingerprint."""
        return xxhash.xxh3_64_hexdigest(self.file_name.encode(errors="replace"))


def _iter_hashed_columns(batch: Batch, mdp: Mdp) -> Iterator[NDArray[np.float64]]:
    """Yield step values that do not depend on the batching or on the MDP's index order.

    Truncation is excluded, since a truncated episode may continue when the file grows.
    """
    spaces = {"states": Labels(batch.labels) if mdp.open else mdp.states, "actions": mdp.actions}
    for name, space in spaces.items():
        indices, measurements = getattr(batch, name), batch.measurements.get(name)
        for column in build_element_columns(space, indices, name, measurements).values():
            if isinstance(column, pa.DictionaryArray):
                labels = column.dictionary.cast(pa.binary()).to_pylist()
                yield np.fromiter(map(zlib.crc32, labels), np.float64)[column.indices.to_numpy()]
            else:
                yield column.to_numpy(zero_copy_only=False).astype(np.float64)
    yield batch.rewards
    for step_column in PROBABILITY, DURATION:  # stored hashes cover exactly these
        values = getattr(batch, step_column.field)
        yield np.nan_to_num(values if len(values) else np.array([step_column.default], np.float64))
    boundaries = np.zeros(batch.steps)
    boundaries[batch.offsets[:-1]] = 1
    boundaries[batch.offsets[1:][batch.finals == FINAL_TERMINATED] - 1] += 2
    yield boundaries


def _mix_hashes(hashes: Hashes, words: Hashes) -> Hashes:
    mixed = (hashes ^ words) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    return mixed
