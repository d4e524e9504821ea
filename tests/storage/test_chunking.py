"""Large deltas, snapshots and deletions are split into small transactions."""

import numpy as np
import pytest

from monteq.errors import NotFound
from monteq.schemas.policies import PolicySpec
from monteq.services import data_leakage, learners, policies
from monteq.storage import catalog, checkpoints, deletion, schema
from monteq.worker import apply_batches
from monteq.worker.apply_batches import JobResult
from tests.support.api import make_episode

OPEN_SPACE = {"open": True}


def make_episodes(first, count, length=10):
    labels = [f"{number:0{length}}" for number in range(first, first + count)]
    return [
        make_episode(labels, [number % 2 for number in range(count)], [0.1 * first + 1] * count)
    ]


def serialize_state(algorithm):
    rows = {
        name: array[array.any(axis=1)].tobytes()
        for name, array in algorithm.get_stored_arrays().items()
    }
    history = np.array(algorithm.history, float).tobytes()
    return algorithm.version, algorithm.states.labels, history, rows


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(checkpoints, "DELTA_CHUNK_BYTES", 2**12)


@pytest.mark.parametrize("algorithm", ["mc_epsilon_greedy", "empirical_model"])
def test_chunked_deltas_and_snapshots_restore_the_same_state(
    open_context, small_chunks, monkeypatch, algorithm
):
    worker, follower = open_context(), open_context()
    learner = worker.add_learner("a", OPEN_SPACE, algorithm)
    for first in 0, 200, 400:
        if first == 400:
            monkeypatch.setattr(checkpoints, "MIN_COMPACTION_BYTES", 0)
        worker.post(learner, make_episodes(first, 300, length=100))
        assert worker.run_job(learner) is JobResult.COMPLETE
        expected = serialize_state(worker.get_state(learner))
        assert serialize_state(follower.get_state(learner)) == expected
        assert serialize_state(open_context().get_state(learner)) == expected
    assert worker.query_scalar("SELECT min(version) FROM delta_pieces") == 3
    for table in "deltas", "delta_pieces", "snapshots":
        assert (
            0
            < worker.query_scalar(f"SELECT max(length(blob)) FROM {table}")
            < 2 * checkpoints.DELTA_CHUNK_BYTES
        )


def test_losing_worker_deletes_its_delta_chunks(open_context, small_chunks, monkeypatch):
    slow, fast = open_context(), open_context()
    learner = slow.add_learner("a", OPEN_SPACE)
    slow.post(learner, make_episodes(0, 300, length=100))
    commit = checkpoints.commit_delta

    def commit_twice(database, advance, delta):
        assert commit(fast.database, advance, delta)
        return commit(database, advance, delta)

    monkeypatch.setattr(checkpoints, "commit_delta", commit_twice)
    assert slow.run_job(learner) is JobResult.NO_PROGRESS
    assert (
        slow.query_scalar("SELECT count(*) FROM delta_pieces")
        == slow.query_scalar("SELECT pieces FROM deltas")
        > 0
    )
    assert len(slow.get_state(learner).states.labels) == 300


def test_load_releases_connection_and_survives_compaction(open_context, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_COMPACTION_BYTES", 0)
    worker, reader = open_context(), open_context()
    learner = worker.add_learner("a", OPEN_SPACE)

    def run_compaction():
        before = worker.query_scalar("SELECT snapshot_version FROM cursors")
        while worker.query_scalar("SELECT snapshot_version FROM cursors") == before:
            worker.post(learner, make_episodes(0, 5))
            worker.run_job(learner)

    def fetch_after_compaction(*arguments):
        monkeypatch.setattr(checkpoints, "_fetch_chunk", fetch_chunk)
        assert reader.query_scalar("SELECT 1")  # SQLite's only connection is free
        run_compaction()
        return fetch_chunk(*arguments)

    run_compaction()
    fetch_chunk = checkpoints._fetch_chunk
    monkeypatch.setattr(checkpoints, "_fetch_chunk", fetch_after_compaction)
    assert serialize_state(reader.get_state(learner)) == serialize_state(worker.get_state(learner))


def test_job_is_limited_by_decompressed_size(open_context, monkeypatch):
    monkeypatch.setattr(apply_batches, "MAX_JOB_BYTES", 10**6)
    monkeypatch.setattr(apply_batches, "MAX_SMALL_JOB_BYTES", 10**5)
    context = open_context()
    learner = context.add_learner("a", OPEN_SPACE)
    context.post(learner, make_episodes(0, 100, length=4000), times=5)
    assert context.query_scalar("SELECT stored_bytes FROM logs") < 10**5
    assert context.run_job(learner, large=False) is JobResult.TOO_LARGE
    assert context.run_job(learner) is JobResult.PARTIAL
    assert context.get_state(learner).version == 2


def test_interrupted_deletion_is_invisible_and_resumed(open_context):
    context = open_context()
    learner = context.add_learner("a", OPEN_SPACE)
    context.post(learner, make_episodes(0, 2), times=deletion.MAX_CHUNK_ROWS + 5)
    with context.database.begin_write() as connection:
        catalog.remove_resource(connection, schema.learners, learner.id)
    assert not apply_batches.list_learners_with_backlog(context)
    with pytest.raises(NotFound):
        context.run_job(learner)
    context.post(learner, make_episodes(0, 2))
    assert context.query_scalar("SELECT count(*) FROM payloads") == deletion.MAX_CHUNK_ROWS + 5
    assert context.add_learner("a", OPEN_SPACE).id != learner.id
    deletion.purge_deleted_resources(context.database)
    left = [
        context.query_scalar(f"SELECT count(*) FROM {table}") for table in ("learners", "batches")
    ]
    assert left == [1, 0]


def test_saved_policies_share_origins_after_source_is_deleted(open_context):
    context = open_context()
    source = context.add_learner("teacher", OPEN_SPACE)
    for name in "early", "late":
        context.post(source, make_episodes(0, 2), times=150)
        context.run_job(source)
        policies.save_policy(context, PolicySpec(name=name, learner="teacher"))
    copy = context.add_learner(
        "copy", OPEN_SPACE, replay={"learner": "teacher", "exclude": [[1, 200]]}
    )
    assert context.query_scalar("SELECT count(*) FROM taught_batches") == 0

    def find_overlaps():
        fresh = open_context()
        owners = (policies.get_policy_by_name(fresh, name).id for name in ("early", "late"))
        return [data_leakage.find_first_overlap(fresh, owner, copy.id, 100) for owner in owners]

    assert find_overlaps() == [None, 1]
    learners.delete_learner(context, "teacher")
    assert find_overlaps() == [None, 1]
    for name in "early", "late":
        assert context.query_scalar("SELECT count(*) FROM taught_batches") == 300
        policies.delete_policy(context, name)
        deletion.purge_deleted_resources(context.database)
    assert context.query_scalar("SELECT count(*) FROM taught_batches") == 0
