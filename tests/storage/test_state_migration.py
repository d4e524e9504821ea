"""Stored learner state is converted once, atomically, with unchanged responses.

`upgraded_database/` holds 0.1.0's SQLite database after release 0.2.0 applied more batches to most
of its learners and pruned every log, with the responses that 0.2.0 then gave.
"""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from monteq.algorithms.undo_log import Delta, Patch
from monteq.errors import Unavailable
from monteq.services import learners, state_migration
from monteq.services.state_migration import MAX_ATTEMPTS, StoredState, migrate_learner_states
from monteq.storage import checkpoints
from monteq.storage.schema import STATE_FORMAT
from monteq.worker.apply_batches import JobResult
from tests.storage.release_databases import restore_database
from tests.storage.test_stored import assert_answers, read_fixture
from tests.support.processes import Server

UPGRADED_DIRECTORY = Path(__file__).with_name("upgraded_database")
COUNT_OUTDATED = f"SELECT count(*) FROM cursors WHERE state_format < {STATE_FORMAT}"
COUNT_UNREACHABLE_PARTS = f"""
    SELECT count(*) FROM snapshots JOIN cursors USING (learner_id) WHERE part NOT BETWEEN
    snapshot_first_part AND snapshot_first_part + {checkpoints.MAX_SNAPSHOT_PARTS}"""


class SimulatedCrash(BaseException):
    """No handler of the service catches it."""


@pytest.fixture
def context(database_url, open_context):
    """A context on 0.1.0's database, with the current schema and unmigrated learners."""
    dialect = "sqlite" if database_url.startswith("sqlite") else "postgres"
    restore_database(read_fixture(f"0.1.0-{dialect}.dump"), database_url)
    return open_context()


def get_learner(context, name):
    return learners.get_learner_version(context, name).learner


def execute_statement(context, statement):
    with context.database.begin_write() as connection:
        connection.exec_driver_sql(statement)


def read_stored_state(context, name):
    """Return the state format, and the stored state as comparable values."""
    cursor, deltas = checkpoints.read_state(context.database, get_learner(context, name).id)
    state = StoredState(deltas)
    arrays = {key: [a.tobytes() for a in state.merge_patches(key)] for key in state.patches}
    return cursor.state_format, (state.version, state.labels, repr(state.points), arrays)


def test_every_outdated_format_has_a_step():
    assert len(state_migration.MIGRATION_STEPS) == STATE_FORMAT - 1


def test_merged_array_has_the_latest_row_for_each_id():
    patches = Patch(np.array([5, 2]), np.array([[1], [2]])), Patch(np.array([5]), np.array([[0]]))
    ids, rows = StoredState((1, Delta([], {"a": p}, [])) for p in patches).merge_patches("a")
    assert (ids.tolist(), rows.tolist()) == ([2, 5], [[2], [0]])


def test_mixed_deltas_with_pruned_logs_keep_every_response(tmp_path):
    url = f"sqlite:///{tmp_path}/monteq.db"
    restore_database(gzip.decompress((UPGRADED_DIRECTORY / "sqlite.dump.gz").read_bytes()), url)
    responses = json.loads(gzip.decompress((UPGRADED_DIRECTORY / "answers.json.gz").read_bytes()))
    with Server(url, no_worker=True) as server, server.create_http_client() as http:
        statuses = {
            path: http.get(path).json()
            for path in {"/".join(path.split("/")[:4]) for path in responses}
        }
        assert_answers(http, "0.2.0, pruned", responses, statuses)


def test_migration_replaces_old_rows_and_runs_once(context, monkeypatch):
    migrate_learner_states(context)
    assert context.query_scalar(COUNT_OUTDATED) == 0
    assert context.query_scalar(COUNT_UNREACHABLE_PARTS) == 0
    assert context.query_scalar("SELECT count(*) FROM deltas") == 0
    assert context.query_scalar("SELECT max(migration_attempts) FROM cursors") == 0

    context.add_learner("new", {"size": 2})
    calls = []
    monkeypatch.setattr(state_migration, "MIGRATION_STEPS", [lambda *_: calls.append(1)])
    migrate_learner_states(context)
    assert not calls


def test_migrated_model_learns_identically_in_every_process(context, open_context):
    migrate_learner_states(context)
    learner = get_learner(context, "model")
    follower = open_context()
    assert follower.get_state(learner).get_stored_arrays()["plan"].any()
    assert context.run_job(learner) is JobResult.COMPLETE
    expected = context.get_state(learner).get_stored_arrays()
    for reader in follower, open_context():
        np.testing.assert_equal(reader.get_state(learner).get_stored_arrays(), expected)


def test_crash_at_any_transaction_leaves_the_old_or_the_new_state(context, monkeypatch):
    name = "folded-model"  # has a snapshot and deltas
    others = f"learner_id != {get_learner(context, name).id}"
    execute_statement(context, f"UPDATE cursors SET deleted = 1 WHERE {others}")
    _, old_state = read_stored_state(context, name)
    begin_write = context.database.begin_write

    for crash_index in count():
        indices = count()

        def begin_write_or_crash(indices=indices, crash_index=crash_index):
            if next(indices) >= crash_index:
                raise SimulatedCrash
            return begin_write()

        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            patch.setattr(context.database, "begin_write", begin_write_or_crash)
            migrate_learner_states(context)
        state_format, state = read_stored_state(context, name)
        if state_format == STATE_FORMAT:
            break
        assert state == old_state
        execute_statement(context, "UPDATE cursors SET migration_attempts = 0")

    assert crash_index > 3
    assert state[:2] == old_state[:2]  # the version and the labels
    assert state[3]["counts"] == old_state[3]["counts"]
    assert "plan" in state[3].keys() - old_state[3].keys()
    assert context.get_state(get_learner(context, name)).version == old_state[0]


def test_concurrent_processes_migrate_each_learner_once(context, open_context, monkeypatch):
    replace_state, winners = checkpoints.replace_state, []

    def record_winner(database, cursor, *arguments):
        if is_replaced := replace_state(database, cursor, *arguments):
            winners.append(cursor.learner_id)
        return is_replaced

    def start_process(process_context):
        barrier.wait(60)
        migrate_learner_states(process_context)

    monkeypatch.setattr(checkpoints, "replace_state", record_winner)
    learner_count, barrier = context.query_scalar(COUNT_OUTDATED), threading.Barrier(4)
    _, old_state = read_stored_state(context, "folded")
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(start_process, [open_context() for _ in range(4)]))
    assert len(winners) == len(set(winners)) == learner_count
    assert context.query_scalar(COUNT_UNREACHABLE_PARTS) == 0
    assert read_stored_state(context, "folded")[1][3]["cells"] == old_state[3]["cells"]


def test_process_that_loses_the_race_changes_nothing(context):
    cursor, _ = checkpoints.read_state(context.database, get_learner(context, "folded").id)
    migrate_learner_states(context)
    expected = read_stored_state(context, "folded")
    stale_parts = [Delta(["stale"], {}, [])]
    assert not checkpoints.replace_state(context.database, cursor, cursor.version, stale_parts)
    assert read_stored_state(context, "folded") == expected
    assert context.query_scalar(COUNT_UNREACHABLE_PARTS) == 0


def test_failing_learner_keeps_its_state_and_blocks_no_other(context, monkeypatch):
    def fail_for_one_learner(state, learner):
        if learner.spec.name == "soft":
            raise MemoryError

    learner, expected = get_learner(context, "soft"), read_stored_state(context, "soft")
    with monkeypatch.context() as patch:
        steps = [*state_migration.MIGRATION_STEPS, fail_for_one_learner]
        patch.setattr(state_migration, "MIGRATION_STEPS", steps)
        migrate_learner_states(context)
    assert context.query_scalar(COUNT_OUTDATED) == 1
    assert read_stored_state(context, "soft") == expected
    with pytest.raises(Unavailable, match="state format 1, expected"):
        context.get_state(learner)
    assert context.run_job(learner) is JobResult.NO_PROGRESS
    assert context.run_job(get_learner(context, "control")) is JobResult.COMPLETE

    migrate_learner_states(context)
    assert context.run_job(learner) is JobResult.COMPLETE


def test_learner_that_repeatedly_kills_the_process_is_skipped_for_one_start(context):
    learner_id = get_learner(context, "soft").id
    execute_statement(
        context,
        f"UPDATE cursors SET migration_attempts = {MAX_ATTEMPTS} WHERE learner_id = {learner_id}",
    )
    for expected_count in 1, 0:
        migrate_learner_states(context)
        assert context.query_scalar(COUNT_OUTDATED) == expected_count
