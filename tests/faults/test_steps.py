"""POST /step counts each step once through lost responses, kill -9 and two API processes."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pyarrow as pa

from tests.support.api import Api, expect_success
from tests.support.processes import wait_until

STEPS = 330  # per simulator: enough for the endless episode to be split several times


def run_simulator(cluster, path, number, progress):
    """Return the steps that the simulator took. Each reward is a unique step id."""
    rng, steps_taken = random.Random(number), []

    def post_step(**body):
        while True:
            try:
                response = rng.choice(cluster.clients).post(f"{path}/step", json=body)
            except httpx.TransportError:
                continue
            if response.status_code != 429 and rng.random() > 0.25:  # else the response is lost
                return expect_success(response)

    state, response = 0, {"trail": None}
    for index in range(STEPS):
        response = response if response["trail"] else post_step(state=state)
        reward = number * STEPS + index
        steps_taken.append((reward, state, response["action"], response["probability"]))
        progress.append(reward)
        state, ended = rng.randrange(3), number > 0 and rng.random() < 0.05
        flags = {"terminated": ended, "truncated": index == STEPS - 1}
        response = post_step(trail=response["trail"], reward=reward, state=state, **flags)
    return steps_taken


def test_each_step_counts_once(cluster):
    api = Api(cluster.clients[0])
    learner, progress = api.create_learner(api.create_mdp(3, 2, 0.9), None), []
    with ThreadPoolExecutor(2) as simulators:
        runs = [
            simulators.submit(run_simulator, cluster, learner.path, n, progress) for n in range(2)
        ]
        for target_process, after in zip(cluster.apis, (100, 500), strict=True):
            wait_until(lambda after=after: len(progress) > after or any(run.done() for run in runs))
            target_process.restart()
            target_process.wait_until_ready()
        steps_taken = [step for run in runs for step in run.result()]

    accepted = learner.get()["accepted"]
    learner.get("history", min_version=accepted, wait=120)
    assert learner.get()["steps"] == 2 * STEPS
    logged = []
    for sequence in range(1, accepted + 1):
        table = pa.ipc.open_stream(
            api.http.get(f"{learner.path}/batches/{sequence}/episodes").content
        )
        columns = table.read_all().select(["reward", "state", "action", "behavior_probability"])
        logged += zip(*columns.to_pydict().values(), strict=True)
    assert sorted(logged) == steps_taken
