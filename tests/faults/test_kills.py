"""SIGKILL at random times and at critical points."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.faults.batch_tracker import TrackedLearner, create_tracked_learner
from tests.faults.random_kills import kill_under_load
from tests.faults.suspension_points import build_learner_condition, suspend_during_compaction
from tests.support.api import make_unique_name

REPLAY_CHUNK_BATCHES = 500  # batches per transaction


def test_random_kills_lose_and_duplicate_no_batch(cluster, tracker):
    learners = [tracker.create_learner(cluster.clients[0], variant) for variant in range(4)]
    for target_process in cluster.processes:
        kill_under_load(cluster, tracker, learners, target_process, batch_count=30)
    tracker.assert_consistent(*cluster.clients)


def test_interrupted_compaction_is_ignored_and_cleaned_up(cluster, tracker):
    http, target_process = cluster.clients[0], cluster.workers[0]
    learner = tracker.create_learner(http, variant=1)
    suspend_during_compaction(cluster, tracker, target_process, learner)
    target_process.restart()
    tracker.assert_consistent(*cluster.clients)

    cluster.wait_until_ready()
    one_snapshot = f"""
        SELECT min(snapshots.version) = max(snapshot_version)
        FROM snapshots JOIN cursors USING (learner_id) WHERE {build_learner_condition(learner)}"""
    with cluster.open_scalar_reader() as query_scalar:
        for _ in range(50):
            tracker.apply_new_batch(http, learner)
            if query_scalar(one_snapshot):
                break
        else:
            raise AssertionError("the parts of the unfinished snapshot are still there")
    tracker.assert_consistent(*cluster.clients)


def test_interrupted_replay_leaves_no_learner_and_can_be_repeated(cluster, tracker):
    target_process, http = cluster.apis[1], cluster.clients[0]
    source = tracker.create_learner(http)
    tracker.post_all(
        [tracker.make_batch(source, 2) for _ in range(REPLAY_CHUNK_BATCHES + 20)], http
    )
    in_progress_query = f"""
        SELECT count(*) FROM learners JOIN logs ON id = learner_id
        WHERE name IS NULL AND accepted = {REPLAY_CHUNK_BATCHES}"""
    replay = {"learner": source.name}

    with ThreadPoolExecutor(1) as caller, cluster.open_scalar_reader() as query_scalar:
        is_interrupted = False
        while not is_interrupted:
            copy = TrackedLearner(make_unique_name("copy"), source.variant)
            target_process.resume()
            call = caller.submit(create_tracked_learner, target_process.client, copy, replay=replay)
            target_process.suspend_when(
                lambda call=call: call.done() or query_scalar(in_progress_query)
            )
            is_interrupted = not call.done()
            assert is_interrupted or call.result()
        target_process.restart()
    assert isinstance(call.exception(), httpx.TransportError)
    assert http.get(copy.path).status_code == 404

    create_tracked_learner(http, copy, replay=replay)
    tracker.acknowledged[copy] = tracker.acknowledged.pop(source)
    target_process.wait_until_ready()
    tracker.assert_consistent(*cluster.clients)


def test_fork_server_preload_module_imports():
    """multiprocessing hides an ImportError there, and every restart would just be slow."""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-m", "tests.faults.preloaded"], cwd=root)
    assert result.returncode == 0
