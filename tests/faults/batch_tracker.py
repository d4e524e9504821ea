"""Tracks acknowledged batches, and checks that each was applied exactly once and in order."""

import json
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import httpx
import numpy as np

from tests.support.api import Api, Learner, expect_success, make_episode, make_unique_name

TIMEOUT_SECONDS = 300  # only a hang should reach it
CLIENT_COUNT = 8
STATES, ACTIONS = 2000, 4
# The result of each depends on the order of its episodes.
SETTINGS = (
    {"algorithm": "mc_epsilon_greedy", "step_size": 0.1},
    {"algorithm": "off_policy_control"},
    {"algorithm": "mc_prediction", "visits": "every", "recency": 1.0},
    {"algorithm": "mc_control"},
    {"algorithm": "mc_basic"},
)


class TrackedLearner(NamedTuple):
    """A learner under test. `variant` selects its settings and its MDP."""

    name: str
    variant: int

    @property
    def path(self):
        return f"/v1/learners/{self.name}"

    @property
    def has_labels(self):
        return self.variant % 2 == 1

    def get_spec(self):
        mdp = "labelled" if self.has_labels else "numbered"
        return {"name": self.name, "mdp": mdp} | SETTINGS[self.variant % len(SETTINGS)]


class TrackedBatch(NamedTuple):
    """A batch whose idempotency key is also its tag, and whose episodes `seed` determines."""

    learner: TrackedLearner
    key: str
    seed: int
    steps: int

    @property
    def body(self):
        return _generate_body(self.seed, self.steps, self.learner.has_labels)

    @property
    def target(self):
        return f"{self.learner.path}/episodes?tag={self.key}"

    @property
    def headers(self):
        return {"Idempotency-Key": self.key, "Content-Type": "application/json"}

    def post(self, http, wait=0):
        return http.post(f"{self.target}&wait={wait}", content=self.body, headers=self.headers)


@lru_cache(32)
def _generate_body(seed, steps, has_labels):
    rng, episodes = np.random.default_rng(seed), []
    for start in range(0, steps, 50):
        length = min(50, steps - start)
        states = rng.integers(STATES, size=length + 1).tolist()
        episodes.append(
            make_episode(
                [f"s{state}" for state in states] if has_labels else states,
                rng.integers(ACTIONS, size=length).tolist(),
                rng.normal(size=length).round(3).tolist(),
                [1 / ACTIONS] * length,
                truncated=bool(rng.random() < 0.3),
            )
        )
    return json.dumps({"episodes": episodes}).encode()


def create_tracked_learner(http, learner, **settings):
    for name, states in ("numbered", {"size": STATES}), ("labelled", {"open": True}):
        mdp = {"name": name, "gamma": 0.9, "states": states, "actions": {"size": ACTIONS}}
        expect_success(http.post("/v1/mdps", json=mdp))
    expect_success(http.post("/v1/learners", json=learner.get_spec() | settings))
    return learner


class BatchTracker:
    """Sends batches with retries, and records each acknowledgement."""

    def __init__(self, reference_api: Api, seed=0):
        """`reference_api` is a service with no injected faults."""
        self._reference_client = reference_api.http
        self.random = random.Random(seed)
        self.acknowledged = defaultdict(dict)  # sequence numbers, by learner and batch
        self.retry_counts = Counter()  # by HTTP status, or "disconnected"

    def create_learner(self, http, variant=0):
        return create_tracked_learner(http, TrackedLearner(make_unique_name("subject"), variant))

    def make_batch(self, learner, steps=100):
        return TrackedBatch(learner, make_unique_name("key"), self.random.getrandbits(63), steps)

    def record_response(self, batch, response):
        """Return whether the batch was acknowledged. Only retryable errors are allowed."""
        if response.status_code in (429, 503):
            assert int(response.headers["Retry-After"]) > 0
            self.retry_counts[response.status_code] += 1
            return False
        sequence = expect_success(response)["sequence"]
        first = self.acknowledged[batch.learner].setdefault(batch, sequence)
        assert sequence == first, f"one batch was given the numbers {first} and {sequence}"
        return True

    def post_with_retries(self, batch, *clients, wait=0):
        """Post through a random one of `clients`, and retry until acknowledged."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                if self.record_response(batch, batch.post(random.choice(clients), wait)):
                    return self.acknowledged[batch.learner][batch]
            except httpx.TransportError:
                self.retry_counts["disconnected"] += 1
            assert time.monotonic() < deadline, f"no acknowledgement came: {self.retry_counts}"
            time.sleep(0.05)

    def post_all(self, batches, *clients):
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            return list(
                executor.map(lambda batch: self.post_with_retries(batch, *clients), batches)
            )

    def post_new_batch(self, http, learner, steps=100, wait=0):
        return self.post_with_retries(self.make_batch(learner, steps), http, wait=wait)

    def apply_new_batch(self, http, learner, steps=100):
        """Send a batch, and wait until it has been applied."""
        sequence = self.post_new_batch(http, learner, steps, wait=TIMEOUT_SECONDS / 2)
        assert expect_success(http.get(learner.path))["version"] >= sequence, (
            "the batch was not applied"
        )
        return sequence

    def assert_consistent(self, *readers):
        """Assert that each of `readers` returns what a fault-free replay of the batches does."""
        assert self.acknowledged
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda learner: self._check_learner(learner, readers), self.acknowledged))

    def _check_learner(self, learner, readers):
        sequences = self.acknowledged[learner]
        batches = sorted(sequences, key=sequences.get)
        gapless = list(range(1, len(batches) + 1))
        assert sorted(sequences.values()) == gapless, "acknowledged numbers repeat or have a gap"

        reference = create_tracked_learner(
            self._reference_client, learner._replace(name=make_unique_name("reference"))
        )
        for batch in batches:
            expect_success(batch._replace(learner=reference).post(self._reference_client))
        expected = _fetch_results(self._reference_client, reference, len(batches))
        self._reference_client.delete(reference.path).raise_for_status()
        assert expected["status"]["failed_batches"] == 0

        for http in readers:
            actual = _fetch_results(http, learner, len(batches))
            assert actual["status"] == expected["status"], (actual["status"], expected["status"])
            differing = [key for key in expected if actual[key] != expected[key]]
            assert not differing, f"{learner} differs from its fault-free replay in {differing}"


def _fetch_results(http, learner, version):
    """Return the tables as text, which keeps every bit and distinguishes -0.0 from 0.0."""
    client = Learner(http, learner.name)
    history = client.get("history", min_version=version, wait=TIMEOUT_SECONDS / 2)
    status, receipts = client.get(), []
    while len(receipts) < status["accepted"]:
        page = client.get("batches", offset=len(receipts))["batches"]
        assert page, "the last receipts are missing"
        receipts += page
    counts = "accepted", "version", "episodes", "steps", "backlog_steps", "failed_batches"
    receipt_fields = "sequence", "tag", "status", "steps", "min_reward", "max_reward"
    return {
        "status": {count: status[count] for count in counts},
        "receipts": [[receipt[field] for field in receipt_fields] for receipt in receipts],
        "history": repr(history),
    } | {route: repr(table) for route, table in client.get_tables().items()}
