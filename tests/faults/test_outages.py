"""The database becomes unavailable and recovers, with no restart of the service."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.flood import send_request
from tests.faults.suspension_points import LARGE_BATCH_STEPS
from tests.support.api import Api, expect_problem, expect_success, make_episode, make_unique_name
from tests.support.postgres import PASSWORD
from tests.support.processes import wait_until


def _assert_retryable(response):
    assert expect_problem(response, 503)["type"].endswith("unavailable")
    assert response.headers["Retry-After"] == "1"


def _count_database_errors(worker):
    return worker.output.count("the database is not available")


def test_service_recovers_from_postgres_crash_under_load(postgres_cluster, tracker):
    cluster = postgres_cluster
    learners = [tracker.create_learner(cluster.clients[0], variant) for variant in range(3)]
    batches = [tracker.make_batch(learners[number % 3]) for number in range(200)]
    with ThreadPoolExecutor(1) as load:
        sending = load.submit(tracker.post_all, batches, *cluster.clients)
        wait_until(lambda: len(tracker.acknowledged[learners[0]]) > 5)
        cluster.postgres.stop()
        try:
            rejected_batch = tracker.make_batch(learners[0])
            for api in cluster.apis:
                _assert_retryable(rejected_batch.post(api.client))
                _assert_retryable(send_request(api.port, "GET", "/readyz"))
                assert send_request(api.port, "GET", "/healthz").status_code == 200
        finally:
            cluster.postgres.start()
        sending.result()
    tracker.post_with_retries(rejected_batch, *cluster.clients)
    tracker.assert_consistent(*cluster.clients)
    assert not any(PASSWORD in process.output for process in cluster.processes)


@pytest.mark.parametrize(
    "lock",
    [["BEGIN EXCLUSIVE"], ["BEGIN", "SELECT count(*) FROM learners"]],
    ids=["by a writer", "by a reader, so that only the commit fails"],
)
def test_service_recovers_from_locked_sqlite_file(sqlite_cluster, tracker, lock):
    cluster, http = sqlite_cluster, sqlite_cluster.clients[0]
    learner = tracker.create_learner(http)
    cluster.suspend_outside_transaction(*cluster.workers)
    tracker.post_new_batch(http, learner)
    rejected_batch = tracker.make_batch(learner)
    worker = cluster.workers[0]
    error_count = _count_database_errors(worker)
    with cluster.open_transaction(*lock):
        worker.resume()
        _assert_retryable(rejected_batch.post(http))
        assert send_request(cluster.apis[0].port, "GET", "/healthz").status_code == 200
        wait_until(lambda: _count_database_errors(worker) > error_count)
    assert tracker.apply_new_batch(http, learner) == 2
    assert tracker.post_with_retries(rejected_batch, http) == 3
    tracker.assert_consistent(*cluster.clients)


def test_a_full_disk_refuses_batches_and_fails_none(cluster, tracker):
    if not (cluster.is_sqlite or cluster.disk.is_mounted):
        pytest.skip("filling Postgres's disk takes the right to mount a tmpfs")
    http, worker = cluster.clients[0], cluster.workers[0]
    learner = tracker.create_learner(http)
    if not cluster.is_sqlite:
        with cluster.connect() as connection:  # or the worker could reuse compacted pages
            connection.execute("VACUUM FULL deltas, delta_pieces, snapshots")
    cluster.suspend_outside_transaction(*cluster.workers)
    tracker.post_new_batch(http, learner, LARGE_BATCH_STEPS)
    error_count = _count_database_errors(worker)

    def get_backlog_steps():
        return expect_success(http.get(learner.path))["backlog_steps"]

    with cluster.disk.fill(cluster.processes):
        for _ in range(500):  # pages that are free within the files go first
            rejected_batch = tracker.make_batch(learner, LARGE_BATCH_STEPS)
            if not tracker.record_response(rejected_batch, response := rejected_batch.post(http)):
                break
        _assert_retryable(response)
        worker.resume()
        wait_until(lambda: _count_database_errors(worker) > error_count or not get_backlog_steps())
        assert _count_database_errors(worker) > error_count
        assert http.get(f"{learner.path}/policy").status_code == 200
    tracker.post_with_retries(rejected_batch, http)
    tracker.assert_consistent(*cluster.clients)


def test_full_disk_fails_readyz_until_prune_or_delete(cluster, tracker):
    if not cluster.disk.is_mounted:
        pytest.skip("this takes the right to mount a tmpfs")
    http, port = cluster.clients[0], cluster.apis[0].port
    pruned, deleted = (Api(http).create_learner(Api(http).create_mdp()) for _ in range(2))
    incompressible_batch = [
        make_episode([0] * 50_000, [0] * 50_000, [tracker.random.random() for _ in range(50_000)])
    ]
    for learner in [pruned, deleted] * 4:
        learner.post(incompressible_batch)
    expect_success(http.post("/v1/policies", json={"name": deleted.name, "learner": deleted.name}))

    for cleanup_request in ("POST", f"{pruned.path}/prune"), ("DELETE", deleted.path):
        with cluster.disk.fill(cluster.processes):
            wait_until(
                lambda: (
                    pruned.try_post(incompressible_batch, key=make_unique_name("key")).status_code
                    == 503
                )
            )
            _assert_retryable(send_request(port, "GET", "/readyz"))
            assert send_request(port, *cleanup_request, body=b"{}").status_code in (200, 204)
            if cluster.is_sqlite:  # Postgres has the room after its next vacuum
                expect_success(send_request(port, "GET", "/readyz"))
                pruned.post(incompressible_batch)
        expect_success(send_request(port, "GET", "/readyz"))
    assert pruned.get()["pruned_through"] >= 4
