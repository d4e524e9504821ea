"""Detection of episodes that are both in a log and in a policy's training data."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monteq.schemas.comparisons import Candidate
from monteq.services.context import AppContext
from monteq.services.learners import Learner
from monteq.storage import catalog, provenance, schema
from monteq.storage.provenance import ORIGIN_DTYPE, Origins

BATCHES_PER_QUERY = 5000  # the database is released between queries


@dataclass
class _OverlapSearch:
    """The progress of a search. Logs are append-only, so each batch is checked once."""

    training_origins: Origins  # sorted by origin
    last_disjoint_sequence: int = 0

    @property
    def nbytes(self) -> int:
        return self.training_origins.nbytes


def detect_data_leakage(context: AppContext, learner: Learner, version: int) -> str | None:
    """Return the reason to withhold estimates, if the target policy was trained on this log."""
    if not learner.spec.target_policy:
        return None
    if not (sequence := find_first_overlap(context, learner.id, learner.id, version)):
        return None
    return (
        f"the target policy was learned from episodes of batch {sequence}, and would "
        "flatter itself: score it on others, such as the rest of a replay's share"
    )


def detect_candidate_leakage(
    context: AppContext, log_version: tuple[int, int], candidate: Candidate, saved_id: int | None
) -> str | None:
    """Return the reason not to score `candidate` on the log `(learner id, version)`, if any."""
    sequence = None
    if saved_id is not None:
        sequence = find_first_overlap(context, saved_id, *log_version)
    elif candidate.learner:
        with context.database.connect() as connection:
            source = catalog.find_by_name(connection, schema.learners, candidate.learner)
        if source is not None:
            version = source.version if candidate.version is None else candidate.version
            version = min(version, source.version)
            sequence = find_first_overlap_with_learner(context, source.id, version, *log_version)
    if not sequence:
        return None
    return (
        f"it was learned from episodes of batch {sequence}, and would flatter itself: compare "
        "`learned` in its place, or score it on a later log"
    )


def find_first_overlap(
    context: AppContext, owner_id: int, learner_id: int, version: int
) -> int | None:
    """Return the learner's first batch, up to `version`, that the owner's policy was trained on.

    The owner is a saved policy, or a learner that has a target policy.
    """
    with context.database.connect() as connection:
        source = provenance.get_source_learner(connection, owner_id)
    if source is None:
        return None
    return find_first_overlap_with_learner(context, *source, learner_id, version)


def find_first_overlap_with_learner(
    context: AppContext, source_id: int, source_version: int, learner_id: int, version: int
) -> int | None:
    """Return the learner's first batch that overlaps the source's log up to `source_version`."""

    def create_search() -> _OverlapSearch:
        chunks = _iter_origins(context, source_id, 1, source_version)
        origins = np.concatenate([np.zeros(0, ORIGIN_DTYPE), *chunks])
        return _OverlapSearch(origins[origins["origin"].argsort()])

    key = "overlap", learner_id, source_id, source_version
    search = context.cache.get_or_load(key, create_search)
    if len(search.training_origins):
        for chunk in _iter_origins(context, learner_id, search.last_disjoint_sequence + 1, version):
            if len(overlapping := _select_overlapping(chunk, search.training_origins)):
                first_sequence = int(overlapping["sequence"].min())
                search.last_disjoint_sequence = first_sequence - 1
                return first_sequence
        search.last_disjoint_sequence = max(search.last_disjoint_sequence, version)
    return None


def _select_overlapping(origins: Origins, training: Origins) -> Origins:
    start = training["origin"].searchsorted(origins["origin"], "left")
    stop = training["origin"].searchsorted(origins["origin"], "right")
    match = training.take(start, mode="clip")
    # A file's episodes hash differently at another log offset, so its shares are not comparable.
    is_incomparable = (stop - start > 1) | (match["origin_first"] != origins["origin_first"])
    shares_intersect = (match["share_low"] < origins["share_high"]) & (
        origins["share_low"] < match["share_high"]
    )
    overlapping: Origins = origins[(stop > start) & (is_incomparable | shares_intersect)]
    return overlapping


def _iter_origins(context: AppContext, learner_id: int, first: int, last: int) -> Iterator[Origins]:
    for start in range(first, last + 1, BATCHES_PER_QUERY):
        with context.database.connect() as connection:
            stop = min(start + BATCHES_PER_QUERY - 1, last)
            chunk = provenance.fetch_origins(connection, learner_id, start, stop)
        yield chunk
