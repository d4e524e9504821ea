"""Keeps a process's cached copy of each learner's state up to date with the database."""

from collections.abc import Iterable
from contextlib import suppress

from monteq.algorithms.base import Algorithm
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.undo_log import Delta
from monteq.errors import Unavailable, format_value
from monteq.services.context import AppContext
from monteq.services.learners import Learner, LearnerVersion
from monteq.storage import checkpoints
from monteq.storage.schema import STATE_FORMAT


def get_cache_key(learner_id: int) -> tuple[str, int]:
    return "state", learner_id


def get_cached_state(context: AppContext, learner_version: LearnerVersion) -> Algorithm | None:
    """Return the state if it is cached at `learner_version` or later. Never query the database."""
    algorithm: Algorithm | None = context.cache.peek(get_cache_key(learner_version.learner.id))
    if algorithm is None or algorithm.version < learner_version.version:
        return None
    return algorithm


def get_current_state(context: AppContext, learner_version: LearnerVersion) -> Algorithm:
    """Return the state at `learner_version` or later, loading what the cache lacks."""
    key = get_cache_key(learner_version.learner.id)
    with context.cache.get_key_lock(key):
        algorithm: Algorithm | None = context.cache.peek(key)
        if algorithm is None or algorithm.version < learner_version.version:
            if algorithm is None or not _apply_stored_deltas(context, learner_version, algorithm):
                algorithm = _load_state(context, learner_version.learner)
            context.cache.put(key, algorithm)
        return algorithm


def get_current_tables(context: AppContext, learner_version: LearnerVersion) -> TabularAlgorithm:
    """Call `get_current_state` for a learner whose algorithm is tabular."""
    algorithm = get_current_state(context, learner_version)
    assert isinstance(algorithm, TabularAlgorithm)
    return algorithm


def apply_committed_delta(
    algorithm: Algorithm, base_version: int, version: int, chunks: Iterable[Delta]
) -> bool:
    """Apply a delta unless another thread has. Return False if an earlier delta is missing."""
    with algorithm.lock:
        if algorithm.version == base_version:
            for chunk in chunks:
                algorithm.apply_delta(chunk, version)
        return algorithm.version >= version


def _apply_stored_deltas(
    context: AppContext, learner_version: LearnerVersion, algorithm: Algorithm
) -> bool:
    """Return False if the deltas have been compacted, or deleted with their learner."""
    learner_id = learner_version.learner.id
    deltas = checkpoints.iter_deltas_after(context.database, learner_id, algorithm.version)
    try:
        # Other threads read `algorithm`, so fetch all chunks of a delta before applying any.
        is_contiguous = all(
            apply_committed_delta(algorithm, base_version, version, list(chunks))
            for base_version, version, chunks in deltas
        )
    except checkpoints.CheckpointMissingError:
        return False
    except MemoryError:
        context.cache.evict_owner(learner_id)  # the delta may be partly applied
        raise
    return is_contiguous and algorithm.version >= learner_version.version


def _load_state(context: AppContext, learner: Learner) -> Algorithm:
    """Load the snapshot and the deltas, and start over if a compaction replaces them meanwhile."""
    name, failed_snapshot_version = format_value(learner.spec.name), None
    while True:
        cursor, deltas = checkpoints.read_state(context.database, learner.id)
        if cursor.state_format != STATE_FORMAT:
            raise Unavailable(
                f"learner {name} is stored in state format {cursor.state_format}, expected "
                f"{STATE_FORMAT}: run `monteq migrate` and read its log"
            )
        if cursor.snapshot_version == failed_snapshot_version:
            raise RuntimeError(f"the stored state of learner {name} is missing a delta")
        algorithm = create_algorithm(learner.mdp, learner.spec, learner.policy)
        with suppress(checkpoints.CheckpointMissingError):
            for version, delta in deltas:
                algorithm.apply_delta(delta, version)
            return algorithm
        failed_snapshot_version = cursor.snapshot_version
