import gc
import threading
import traceback
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from monteq import Client
from monteq.client import connection
from monteq.errors import Conflict, InvalidInput, MonteqError, Unavailable

EPISODE = {"states": [0], "actions": [0], "rewards": [1]}
DROP_RESPONSE = "drop the response"


class FaultInjectingHandler(BaseHTTPRequestHandler):
    """Forwards requests to the real service, injecting the next of `server.faults` into each."""

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_headers.append(self.headers)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.send_reply(fault, b"<html>", {"Retry-After": "3"})
        if callable(fault):
            fault()
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        response = self.server.http.request(self.command, self.path, content=body, headers=headers)
        return (
            None
            if fault == DROP_RESPONSE
            else self.send_reply(response.status_code, response.content)
        )

    do_GET = do_POST = do_DELETE = forward_request  # noqa: N815

    def send_reply(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class FakeClock:
    """A fake `time` module whose clock advances only in `sleep`."""

    def __init__(self):
        self.delays = []
        self.sleep = self.delays.append

    def monotonic(self):
        return 1 + sum(self.delays)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(connection, "time", clock := FakeClock())
    return clock


@pytest.fixture
def proxy(sqlite_server, clock):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as proxy,
        sqlite_server.create_http_client() as http,
    ):
        proxy.http, proxy.faults, proxy.request_headers = http, [], []
        proxy.address = f"127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        with Client(f"http://{proxy.address}", "", retry_seconds=20) as proxy.client:
            yield proxy
        proxy.shutdown()


def test_batch_is_stored_once_despite_dropped_responses_and_retries(proxy, clock, create_learner):
    learner = proxy.client.learner(create_learner().name)
    proxy.faults = [DROP_RESPONSE, 429, 503, DROP_RESPONSE]
    assert learner.send([EPISODE]).sequence == 1
    assert learner.wait().episodes == 1
    assert clock.delays[0] == 0
    assert min(clock.delays[1:3]) >= 3


def test_recorder_resends_unacknowledged_batch(proxy, clock, create_learner):
    learner = proxy.client.learner(create_learner().name)
    recorder = learner.recorder()
    for faults in [DROP_RESPONSE] + [503] * 20, []:
        episode = recorder.episode()
        episode.took(0, 0)
        episode.reward(1)
        episode.end()
        proxy.faults = faults
        if faults:
            with pytest.raises(Unavailable):
                recorder.flush()
    recorder.flush()
    assert learner.wait().episodes == 2
    assert sum(clock.delays) <= 20


def test_delete_succeeds_after_dropped_response(proxy, client, create_learner):
    learner = proxy.client.learner(create_learner().name)
    proxy.faults = [DROP_RESPONSE]
    learner.delete()
    assert learner.name not in [summary.name for summary in client.learners()]


def test_table_read_restarts_when_version_changes(proxy, create_learner):
    writer = create_learner(states=600, actions=200)
    reader = proxy.client.learner(writer.name)
    episodes = [EPISODE, EPISODE | {"states": [599]}]
    proxy.faults = [None, lambda: writer.send(episodes, wait=60)]
    q = reader.q()
    assert (q.version, q.q[0, 0], q.q[599, 0]) == (1, 1, 1)


def test_read_raises_conflict_if_min_version_is_not_reached(proxy, create_learner, monkeypatch):
    monkeypatch.setattr("monteq.client.session.WAIT_SECONDS", 0.01)
    with pytest.raises(Conflict, match=r"min_version.5"):
        create_learner().values(min_version=5)


@pytest.mark.parametrize("status", [200, 404, 500])
def test_foreign_response_raises_without_retry(proxy, clock, status):
    proxy.faults = [status]
    with pytest.raises(MonteqError, match=f"returned {status} .*check the URL"):
        proxy.client.learners()
    assert clock.delays == []


def test_secrets_are_sent_but_absent_from_reprs_and_errors(proxy, clock, monkeypatch):
    secret = "hunter" + "2"
    monkeypatch.setenv("MONTEQ_URL", f"http://{proxy.address}")
    monkeypatch.setenv("MONTEQ_API_KEY", f"{secret}\n")
    with Client() as client:
        client.learners()
        assert proxy.request_headers[-1]["Authorization"] == f"Bearer {secret}"
        texts = [repr(client), repr(vars(client._connection))]

    proxy.faults = [DROP_RESPONSE] * 50
    with Client(f"http://me:{secret}@{proxy.address}") as client:
        with pytest.raises(Unavailable, match="monteq serve") as no_response:
            client.learners()
        texts.append(repr(client))
    assert sum(clock.delays) <= connection.INITIAL_CONNECT_RETRY_SECONDS
    with pytest.raises(InvalidInput) as bad_key:
        Client(api_key=f"{secret}\nmore")
    with pytest.raises(InvalidInput) as bad_url:
        Client(f"me:{secret}@nowhere")
    for caught in no_response, bad_key, bad_url:
        texts += traceback.format_exception(caught.value)
    assert secret not in "".join(texts)


def test_bodies_are_freed_without_garbage_collection(client, name):
    client.create_mdp(name, states=1, actions=1, gamma=1)
    learner = client.create_learner(name, mdp=name, algorithm="mc_prediction")
    episode = {"states": [0] * 20_000, "rewards": [0.25] * 20_000}
    learner.episodes(learner.send([episode]).sequence)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(20):
            learner.episodes(learner.send([episode]).sequence)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained_bytes < 1_000_000  # the bodies total more than ten times this limit
