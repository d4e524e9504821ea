"""Temporary servers, and ingest timing that verifies the learner's counts afterwards."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from itertools import count, takewhile
from typing import Any

import numpy as np

from benchmarks.speed.workloads import Workload
from monteq import Client
from monteq.client import Learner
from monteq.core.batch import Batch
from tests.support.api import make_unique_name
from tests.support.postgres import Postgres
from tests.support.processes import Server

CLIENT_COUNT = 4
REPEAT_COUNT = 3
SEND_SECONDS = 1.0  # duration of each repeat


def print_result(label: str, result: str, target: str = "") -> None:
    print(f"  {label:<52} {result:<56} {target and f'target: {target}'}".rstrip(), flush=True)


def format_throughput(steps_per_second: float) -> str:
    return f"{steps_per_second / 1e6:5.2f} M steps/s"


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


@contextmanager
def create_temporary_database(database: str) -> Iterator[str]:
    with ExitStack() as stack:
        if database == "postgres":
            yield stack.enter_context(Postgres()).create_database()
        else:
            yield f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/monteq.db"


@contextmanager
def run_server(database: str = "sqlite") -> Iterator[tuple[Server, Client]]:
    with (
        create_temporary_database(database) as url,
        Server(url) as server,
        Client(server.url) as client,
    ):
        # JIT compilation would distort the measurements.
        server.wait_for_log_event("warmed up")
        server.wait_for_log_event("all methods are compiled")
        yield server, client


def create_learner(
    client: Client, workload: Workload, algorithm: str = "mc_epsilon_greedy", **settings: Any
) -> Learner:
    client.create_mdp(workload.name, **workload.spec)
    return client.create_learner(
        make_unique_name("bench"), mdp=workload.name, algorithm=algorithm, **settings
    )


BatchSender = Callable[[Learner, int], object]  # posts `workload.batches[batch_index]`


def create_sender_factory(
    url: str, workload: Workload, wire_format: str
) -> Callable[[], BatchSender]:
    """Return a factory of senders that post pre-encoded bodies, each on its own connection."""
    bodies = [workload.encode_body(batch, wire_format) for batch in workload.batches]

    def create_sender() -> BatchSender:
        connection = HTTPConnection(url.removeprefix("http://"), timeout=300)

        def send(learner: Learner, batch_index: int) -> None:
            route, body = bodies[batch_index]
            while True:
                connection.request("POST", f"/v1/learners/{learner.name}/{route}", body)
                response = connection.getresponse()
                text = response.read()
                if response.status != 429:
                    assert response.status == 202, text
                    return
                time.sleep(0.05)

        return send

    return create_sender


def measure_ingest(
    client: Client, workload: Workload, create_sender: Callable[[], BatchSender], **settings: Any
) -> float:
    """Measure median steps per second, from the first byte sent to the last step applied."""
    rates = []
    for seconds in 0.1, *[SEND_SECONDS] * REPEAT_COUNT:  # the first run is a warm-up
        learner = create_learner(client, workload, **settings)
        start_time = time.perf_counter()
        sent_batches = send_for_duration(seconds, [learner] * CLIENT_COUNT, workload, create_sender)
        learner.wait()
        rates.append(
            sum(batch.steps for batch in sent_batches) / (time.perf_counter() - start_time)
        )
        verify_learner_counts(learner, workload, sent_batches)
        learner.delete()
    return statistics.median(rates[1:])


def send_for_duration(
    seconds: float,
    learners: list[Learner],
    workload: Workload,
    create_sender: Callable[[], BatchSender],
) -> list[Batch]:
    """Send batches for `seconds` from one thread per item of `learners`, and return them."""
    deadline = time.perf_counter() + seconds

    def send_until_deadline(learner: Learner) -> list[Batch]:
        send, sent_batches = create_sender(), []
        for index in takewhile(lambda index: index == 0 or time.perf_counter() < deadline, count()):
            send(learner, index % len(workload.batches))
            sent_batches.append(workload.batches[index % len(workload.batches)])
        return sent_batches

    with ThreadPoolExecutor(len(learners)) as executor:
        return [
            batch
            for sent_batches in executor.map(send_until_deadline, learners)
            for batch in sent_batches
        ]


def verify_learner_counts(learner: Learner, workload: Workload, sent_batches: list[Batch]) -> None:
    """Assert the learner's totals and, for a first-visit learner, each pair's visit count."""
    info = learner.info()
    assert (info.version, info.failed_batches) == (len(sent_batches), 0)
    assert info.steps == sum(batch.steps for batch in sent_batches)
    assert info.episodes == sum(batch.episodes for batch in sent_batches)
    cell_count = workload.mdp.states.size * workload.mdp.actions.size
    if info.algorithm == "mc_epsilon_greedy" and info.visits == "first" and cell_count <= 100_000:
        expected = np.zeros(cell_count, np.int64)
        for batch in workload.batches:
            episodes = np.repeat(np.arange(batch.episodes), np.diff(batch.offsets))
            visited = np.unique(
                episodes * cell_count + batch.states * workload.mdp.actions.size + batch.actions
            )
            expected += np.bincount(visited % cell_count, minlength=cell_count) * sum(
                sent_batch is batch for sent_batch in sent_batches
            )
        assert np.array_equal(learner.q().visits.ravel(), expected)
