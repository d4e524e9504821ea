"""Throughput of small requests, from a minimal HTTP client that is not the bottleneck."""

import asyncio
import json
import statistics
import time
from collections.abc import Callable, Generator
from itertools import count

import uvloop

from benchmarks.speed.harness import (
    REPEAT_COUNT,
    SEND_SECONDS,
    create_learner,
    print_result,
    run_server,
)
from benchmarks.speed.workloads import create_task_workload

CONNECTION_COUNT = 16

RequestGenerator = Generator[bytes, bytes]  # yields requests and receives response bodies


def measure_small_requests() -> None:
    """Requests a second from 16 connections, beside /healthz's."""
    workload = create_task_workload("Blackjack-v1")
    episode = max(
        workload.to_json_episodes(workload.batches[0])[:5],
        key=lambda episode: len(episode["rewards"]),
    )
    for database in "sqlite", "postgres":
        with run_server(database) as (server, client):
            learner, ingest_learner = (
                create_learner(client, workload),
                create_learner(client, workload),
            )
            learner.send_batch(workload.batches[0])
            learner.wait()
            saved_policy = learner.save_policy("pinned")
            state = {"states": [[14, 3, 0]]}
            requests = {
                "/healthz": (encode_request("GET", "/healthz"), ""),
                "act, one state": (
                    encode_request("POST", f"/v1/learners/{learner.name}/act", state),
                    "60%",
                ),
                "act, drawn from the behaviour": (
                    encode_request(
                        "POST", f"/v1/learners/{learner.name}/act", state | {"kind": "behavior"}
                    ),
                    "",
                ),
                "act on a saved policy": (
                    encode_request("POST", f"/v1/policies/{saved_policy.name}/act", state),
                    "",
                ),
                "one-episode posts": (
                    encode_request(
                        "POST",
                        f"/v1/learners/{ingest_learner.name}/episodes",
                        {"episodes": [episode]},
                    ),
                    "25%",
                ),
            }
            rates: dict[str, list[float]] = {label: [] for label in requests}
            for _ in range(REPEAT_COUNT):
                for label, (request, _) in requests.items():
                    initial_episodes, start_time = (
                        ingest_learner.info().episodes,
                        time.perf_counter(),
                    )
                    response_count = uvloop.run(
                        generate_load(server.url, repeat_request(request), SEND_SECONDS)
                    )
                    applied_episodes = ingest_learner.wait().episodes - initial_episodes
                    rates[label].append(response_count / (time.perf_counter() - start_time))
                    assert applied_episodes == (
                        response_count if label == "one-episode posts" else 0
                    )
            baseline = statistics.median(rates["/healthz"])
            for label, (_, target) in requests.items():
                rate = statistics.median(rates[label])
                print_result(
                    f"{database}, {label}", f"{rate:6.0f} a second  {rate / baseline:4.0%}", target
                )


def encode_request(method: str, path: str, document: object = None) -> bytes:
    body = b"" if document is None else json.dumps(document).encode()
    header = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return header.encode() + body


def repeat_request(request: bytes) -> Callable[[], RequestGenerator]:
    return lambda: (request for _ in count())


async def generate_load(
    url: str, create_requests: Callable[[], RequestGenerator], seconds: float
) -> int:
    """Drive one request generator per connection for `seconds`; return the response count."""
    deadline = time.perf_counter() + seconds

    async def run_connection() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        requests, response_count = create_requests(), 0
        request = next(requests)
        while time.perf_counter() < deadline:
            writer.write(request)
            header = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(
                int(header.partition(b"content-length:")[2].partition(b"\r")[0])
            )
            assert header.startswith(b"HTTP/1.1 20"), body
            request = requests.send(body)
            response_count += 1
        writer.close()
        return response_count

    return sum(await asyncio.gather(*(run_connection() for _ in range(CONNECTION_COUNT))))
