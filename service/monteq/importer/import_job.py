"""Import of a log into a learner. The whole log is validated before any batch is uploaded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from monteq.client import Learner
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.batch_validation import BatchValidator
from monteq.core.mdp import Mdp
from monteq.errors import InvalidInput, MonteqError, format_value
from monteq.formats.batch_to_table import serialize_batch, serialize_table
from monteq.formats.budget import limit_row_count
from monteq.formats.header import BATCH_COLUMN, TIME_COLUMN, UNORDERED_COLUMN, Header
from monteq.formats.step_table import StepTable
from monteq.formats.table_to_batch import convert_table_to_batch
from monteq.importer.batching import MAX_BATCH_ROWS, UnsortedEpisodesError, split_into_batches
from monteq.importer.external_sort import sort_by_episode
from monteq.importer.resume import CheckpointIndex, RollingHash
from monteq.importer.row_layouts import (
    ContinuationDetector,
    RowLayout,
    add_episode_columns,
    deduplicate_decisions,
)
from monteq.importer.sources import FILE_ROW_STRIDE, LogSource, ProgressCallback
from monteq.importer.time_order import TimeOrderedChunks, assign_time_role
from monteq.schemas.learners import LearnerSpec

IMPORT_TAG = "import"
# Drift is tested between batches, so a log that is ordered in time is sent as many of them.
_TIMED_BATCH_COUNT, _MIN_TIMED_BATCH_STEPS = 50, 1000


@dataclass
class ImportSummary:
    """Statistics of a parsed log. The field names are the keys that `monteq import` prints."""

    batches: int = 0
    batches_already_there: int = 0
    steps_already_there: int = 0
    episodes: int = 0
    truncated_episodes: int = 0
    continued_episodes: int = 0
    steps: int = 0
    repeated_rows: int = 0  # duplicate decisions, which are dropped
    min_reward: float = np.inf
    max_reward: float = -np.inf
    has_probabilities: bool = False
    has_durations: bool = False

    def add_batch(self, batch: Batch, repeated_rows: int) -> None:
        self.episodes += batch.episodes
        self.truncated_episodes += int(np.count_nonzero(batch.finals != FINAL_TERMINATED))
        self.continued_episodes += int(np.count_nonzero(batch.continued))
        self.steps += batch.steps
        self.repeated_rows += repeated_rows
        self.min_reward = min(self.min_reward, float(batch.rewards.min()))
        self.max_reward = max(self.max_reward, float(batch.rewards.max()))
        self.has_probabilities |= bool(len(batch.probabilities))
        self.has_durations |= bool(len(batch.durations))


class _SpooledBatch(NamedTuple):
    """A validated batch that awaits upload."""

    extent: tuple[int, int]  # (offset, size) of its body in the spool
    rolling_hash: RollingHash
    step_range: range  # among the steps of `rolling_hash`
    end_hash: int  # the rolling hash at its last step
    is_unordered: bool


class ImportJob:
    """Validates a log into the `spool` file, then uploads it. With no spool it is a dry run."""

    def __init__(
        self,
        source: LogSource,
        header: Header,
        row_layout: RowLayout,
        mdp: Mdp,
        spec: LearnerSpec,
        checkpoints: CheckpointIndex,
        spool: IO[bytes] | None,
        time_column: str | None = None,
    ) -> None:
        header.roles += [BATCH_COLUMN, UNORDERED_COLUMN]
        self._time_role = time_column and assign_time_role(source, header, time_column)
        self.summary = ImportSummary()
        self._source, self._header = source, header
        self._row_layout, self._spool = row_layout, spool
        self._checkpoints, self._is_batchwise = checkpoints, spec.traits.batchwise
        self._is_by_file = not (self._is_batchwise or self._time_role)
        self._validator = BatchValidator(
            mdp, MAX_BATCH_ROWS, spec.traits.needs_probabilities, spec.bootstraps
        )
        self._batches: list[_SpooledBatch] = []
        self._pending_batches: list[tuple[_SpooledBatch, int]] = []  # (batch, steps to skip)
        self._sequences: set[int] = set()  # sequence numbers of this log's stored batches

    def validate_log(
        self, *, ended: bool, batch_steps: int, force: bool, progress: ProgressCallback
    ) -> None:
        if not self._is_batchwise:
            batch_steps = limit_row_count(batch_steps, len(self._validator.mdp.measured_axes))
        if self._time_role:
            self._spool_by_time(self._time_role, ended, batch_steps, progress)
        else:
            self._spool_by_episode(self._iter_chunks, ended, batch_steps, progress)
        was_split = len(self._batches) > 1 and BATCH_COLUMN not in self._header.name_by_role
        if self._is_batchwise and was_split:
            raise InvalidInput(
                "this learner keeps only its last batch's means, and the log would be split into "
                f"{len(self._batches)} batches: give --batch-steps {self.summary.steps}"
            )
        self._skip_imported_steps(force)

    def _spool_by_time(
        self, time_role: str, ended: bool, batch_steps: int, progress: ProgressCallback
    ) -> None:
        header, layout = self._header, self._row_layout
        self._discard_batch_column()

        def read_unsorted() -> Iterator[pa.Table]:
            if layout == "consecutive":  # its episodes are delimited in file order
                return self._iter_chunks(progress)
            return self._source.iter_chunks(header, progress)

        def read_sorted(_: ProgressCallback) -> Iterator[pa.Table]:
            tables = (chunk.drop_columns({TIME_COLUMN} & {time_role}) for chunk in chunks)
            return add_episode_columns(tables, header, layout)

        with TemporaryFile() as file:
            chunks = TimeOrderedChunks(read_unsorted, header, time_role, file)
            if not self._is_batchwise:
                timed_steps = max(chunks.row_count // _TIMED_BATCH_COUNT, _MIN_TIMED_BATCH_STEPS)
                batch_steps = min(batch_steps, timed_steps)
            self._spool_by_episode(read_sorted, ended, batch_steps, progress)

    def _spool_by_episode(
        self,
        read_chunks: Callable[[ProgressCallback], Iterator[pa.Table]],
        ended: bool,
        batch_steps: int,
        progress: ProgressCallback,
    ) -> None:
        header = self._header
        split = partial(
            split_into_batches, header=header, min_rows=batch_steps, by_file=self._is_by_file
        )
        try:
            tables = split(read_chunks(progress))
            try:
                self._spool_batches(tables, ended)
            except InvalidInput:
                # Scan the rest: if the ids are unsorted, the error may be spurious.
                deque(tables, 0)
                raise
        except UnsortedEpisodesError:
            self._discard_batch_column()
            row_count = sum(map(len, read_chunks(lambda fraction: progress(0))))
            chunks = sort_by_episode(read_chunks(lambda _: None), row_count, header, progress)
            self._spool_batches(split(chunks, grouped=True), ended)

    def _discard_batch_column(self) -> None:
        """Stop reading BATCH_COLUMN: a reordered export has lost its batch boundaries."""
        if BATCH_COLUMN in self._header.roles and self._time_role != BATCH_COLUMN:
            self._header.roles.remove(BATCH_COLUMN)
            self._header.name_by_role.pop(BATCH_COLUMN, None)

    def suggest_columns(self) -> list[str]:
        """Return hints for ignored columns whose names resemble a role that has no column."""
        unused = {"episode", "step"} if self._row_layout in ("decisions", "transitions") else set()
        unused |= {BATCH_COLUMN, UNORDERED_COLUMN}
        roles = (role for role in self._header.roles if role not in unused)
        return list(filter(None, map(self._header.suggest_column, roles)))

    def _iter_chunks(self, progress: ProgressCallback) -> Iterator[pa.Table]:
        chunks = self._source.iter_chunks(self._header, progress)
        return add_episode_columns(chunks, self._header, self._row_layout)

    def _spool_batches(self, tables: Iterable[StepTable], ended: bool) -> None:
        self.summary, self._batches = ImportSummary(), []
        if self._spool:
            self._spool.seek(0)
        continuations, mdp = ContinuationDetector(), self._validator.mdp
        is_decisions = self._row_layout == "decisions"
        for file_index, file_tables in groupby(tables, self._get_file_index):
            rolling_hash = None
            for raw_table in file_tables:
                table = deduplicate_decisions(raw_table) if is_decisions else raw_table
                batch = convert_table_to_batch(table, self._validator, ended=ended or is_decisions)
                if self._row_layout == "transitions":
                    batch = continuations.mark_continuations(batch, table)
                self.summary.add_batch(batch, repeated_rows=raw_table.row_count - batch.steps)
                rolling_hash = rolling_hash or self._create_rolling_hash(file_index, table)
                step_range = range(rolling_hash.step_count, rolling_hash.step_count + batch.steps)
                extent, end_hash = self._write_to_spool(batch), rolling_hash.add_batch(batch, mdp)
                is_unordered = not self._time_role and _is_unordered(table)
                self._batches.append(
                    _SpooledBatch(extent, rolling_hash, step_range, end_hash, is_unordered)
                )

    def _get_file_index(self, table: StepTable) -> int | None:
        return table.get_row_number(0) // FILE_ROW_STRIDE if self._is_by_file else None

    def _create_rolling_hash(self, file_index: int | None, first_table: StepTable) -> RollingHash:
        name, digest, partition = self._source.compute_identity(file_index)
        has_ids = "episode" in self._header.name_by_role and self._row_layout != "transitions"
        first_id = first_table["episode"].to_episode_ids()[0].as_py() if has_ids else ""
        return RollingHash(name, digest, f"{partition}/{first_id}", self._checkpoints)

    def _write_to_spool(self, batch: Batch) -> tuple[int, int]:
        if not self._spool:
            return 0, 0
        return self._spool.tell(), self._spool.write(serialize_batch(batch, self._validator.mdp))

    def _skip_imported_steps(self, force: bool) -> None:
        if self._checkpoints.has_checkpoints and not (force or self._is_batchwise):
            # A directory is hashed as one log with --time, and part by part without it.
            digests = self._source.list_directory_digests(by_part=not self._is_by_file)
            if any(map(self._checkpoints.get_checkpoints, digests)):
                raise InvalidInput(
                    f"{format_value(self._source.path.name)} is already in this learner, imported "
                    f"{'with' if self._is_by_file else 'without'} --time: use the same options, "
                    "or import it into a new learner"
                )
        for rolling_hash, batches in groupby(self._batches, attrgetter("rolling_hash")):
            resume_point = rolling_hash.find_resume_point()
            if resume_point.has_conflict and not force:
                raise InvalidInput(
                    f"{format_value(rolling_hash.file_name)} is already in this learner, and "
                    "has since been edited, or was read with other options. Import it into a new "
                    "learner, or give --force to add its last "
                    f"{rolling_hash.step_count - resume_point.step_count:,} steps as well"
                )
            self._sequences |= resume_point.sequences
            self.summary.steps_already_there += resume_point.step_count
            for spooled in batches:
                if spooled.step_range.stop > resume_point.step_count:
                    imported_steps = max(resume_point.step_count - spooled.step_range.start, 0)
                    self._pending_batches.append((spooled, imported_steps))
        self.summary.batches_already_there = len(self._sequences)
        self.summary.batches = len(self._sequences) + len(self._pending_batches)

    def upload_batches(self, learner: Learner, progress: ProgressCallback) -> None:
        """Upload the pending batches, and wait until the learner has applied them."""
        for sent_count, (spooled, imported_steps) in enumerate(self._pending_batches):
            body = self._read_upload_body(spooled, imported_steps)
            key = spooled.rolling_hash.build_idempotency_key(spooled.end_hash)
            try:
                receipt = learner.upload(
                    body, "arrow", unordered=spooled.is_unordered, tag=IMPORT_TAG, key=key
                )
            except MonteqError as error:
                # The service's row numbers refer to the batch, not to the file.
                cause = error.detail if isinstance(error, InvalidInput) else str(error)
                raise MonteqError(
                    f"{cause}. {sent_count} of {len(self._pending_batches)} batches are stored; "
                    "the same command sends the rest, and nothing twice"
                ) from None
            self._sequences.add(receipt.sequence)
            progress(sent_count / len(self._pending_batches))
        if learner.wait().failed_batches:
            for receipt in learner.receipts():
                if receipt.status == "failed" and receipt.sequence in self._sequences:
                    detail = f"batch {receipt.sequence} is stored, but could not be applied"
                    raise MonteqError(f"{detail}: {receipt.reason}")

    def _read_upload_body(self, spooled: _SpooledBatch, imported_steps: int) -> bytes:
        """Read the body without its first `imported_steps`. A split episode is marked continued."""
        assert self._spool, "a dry run has no spool to upload from"
        self._spool.seek(spooled.extent[0])
        body = self._spool.read(spooled.extent[1])
        if not imported_steps:
            return body
        table = pa.ipc.open_stream(body).read_all()
        name = self._header.role_by_standard_column["continued"]
        continued = np.zeros(len(table), bool)
        if name in table.column_names:
            continued, table = np.array(table[name]), table.drop_columns(name)
        continued[imported_steps] |= (
            table["episode"][imported_steps - 1] == table["episode"][imported_steps]
        )
        return serialize_table(table.append_column(name, pa.array(continued))[imported_steps:])


def _is_unordered(table: StepTable) -> bool:
    """Only an export that keeps its batches is ordered, unless it flags the batch as unordered."""
    return BATCH_COLUMN not in table.roles or bool(table.read_flags(UNORDERED_COLUMN).any())
