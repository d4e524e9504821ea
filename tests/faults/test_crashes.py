"""A batch that always crashes the worker. `make soak` tests this with a real memory limit."""

import signal
from contextlib import closing
from http.client import HTTPConnection

import pytest

from monteq.worker.retries import MAX_ATTEMPTS
from tests.faults.cluster import ApiProcess, Cluster, WorkerProcess
from tests.faults.startup_hooks import HANG_REWARD, KILL_REWARD, RAISE_REWARD, install_worker_faults
from tests.support.api import Api, expect_problem, expect_success, make_episode
from tests.support.processes import wait_until


class FaultyWorker(WorkerProcess):
    startup_hook = install_worker_faults


class FaultyApi(ApiProcess):
    startup_hook = install_worker_faults


def _create_learner_with_backlog(http, *rewards):
    learner = Api(http).create_learner(Api(http).create_mdp())
    for reward in rewards:
        expect_success(learner.try_post([make_episode([0], [0], [reward])]))
    return learner


def test_batch_that_kills_worker_is_isolated_and_can_be_skipped(database_url):
    with Cluster(database_url) as cluster:
        http = cluster.add_api(no_worker=True).client
        cluster.wait_until_ready()
        learner, other = (
            _create_learner_with_backlog(http, 1, KILL_REWARD, 5),
            _create_learner_with_backlog(http, 7),
        )
        worker, crash_count = cluster.enter_context(FaultyWorker(database_url)), 0
        while (
            wait_until(lambda: worker.popen.poll() or learner.get()["set_aside"]) == -signal.SIGKILL
        ):
            crash_count += 1
            assert crash_count <= MAX_ATTEMPTS + 1  # the first crash does not identify the batch
            worker.restart()

        status = learner.get()
        assert (status["version"], "batch 2" in status["set_aside"]) == (1, True)
        assert "monteq_learners_set_aside 1.0" in http.get("/metrics").text
        assert other.post([make_episode([0], [0], [9])])["sequence"] == 2
        assert learner.get("q")["q"][0][0] == 1
        response = http.get(f"{learner.path}/q", params={"min_version": 3, "wait": 3600})
        assert "set aside" in expect_problem(response, 409)["detail"]
        assert "set aside" in learner.get("batches/3", wait=3600)["reason"]

        expect_problem(http.post(f"{learner.path}/batches/3/skip"), 409)
        for _ in range(2):
            assert expect_success(http.post(f"{learner.path}/batches/2/skip"))["status"] == "failed"
        assert learner.get("q", min_version=3, wait=120)["q"][0][0] == 3
        status = learner.get()
        assert [status[field] for field in ("set_aside", "failed_batches", "backlog_steps")] == [
            None,
            1,
            0,
        ]


def test_a_batch_that_raises_is_set_aside_and_can_be_retried(tmp_path):
    with FaultyApi(f"sqlite:///{tmp_path}/monteq.db") as api:
        api.wait_until_ready()
        learner = _create_learner_with_backlog(api.client, RAISE_REWARD)
        assert "MemoryError" in wait_until(lambda: learner.get()["set_aside"])
    with ApiProcess(api.database_url) as healthy_api:
        healthy_api.wait_until_ready()
        learner.http = healthy_api.client
        assert learner.get()["set_aside"]
        expect_success(healthy_api.client.post(f"{learner.path}/batches/1/retry"))
        assert learner.get("q", min_version=1, wait=120)["q"][0][0] == RAISE_REWARD


@pytest.fixture
def hanging_job(tmp_path):
    """Yield a service and a learner whose job never ends."""
    with FaultyApi(f"sqlite:///{tmp_path}/monteq.db") as api:
        api.wait_until_ready()
        learner = _create_learner_with_backlog(api.client, HANG_REWARD)
        wait_until(lambda: "hanging" in api.output)
        yield api, learner


def test_hanging_job_blocks_no_other_and_sigterm_cancels_its_attempt(hanging_job):
    api, _ = hanging_job
    other = _create_learner_with_backlog(api.client, 2)
    assert other.get("q", min_version=1, wait=120)["q"][0][0] == 2
    with Cluster(api.database_url).open_scalar_reader() as query_scalar:
        assert wait_until(lambda: query_scalar("SELECT sum(strikes) FROM cursors")) == 1
        assert api.stop(signal.SIGTERM) == 0
        assert query_scalar("SELECT sum(strikes) FROM cursors") == 0


@pytest.mark.parametrize("route", ["q?min_version=1&", "batches/1?"])
def test_long_poll_returns_404_when_learner_is_deleted(sqlite_cluster, route):
    api = sqlite_cluster.apis[0]
    sqlite_cluster.suspend_outside_transaction(*sqlite_cluster.workers)
    learner = _create_learner_with_backlog(api.client, 1)
    with closing(HTTPConnection("127.0.0.1", api.port, timeout=120)) as waiter:
        waiter.request("GET", f"{learner.path}/{route}wait=3600")
        expect_success(api.client.get(learner.path))
        assert api.client.delete(learner.path).status_code == 204
        assert waiter.getresponse().status == 404
