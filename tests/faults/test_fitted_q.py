"""`fitted_q` under SIGKILL and `prune`, and the isolation of its fits."""

import time
from pathlib import Path

import numpy as np

from tests.faults.cluster import ApiProcess
from tests.faults.startup_hooks import stall_large_fits
from tests.support.api import Api, Learner, expect_success, make_episode
from tests.support.offers import CONTINUOUS_STATES, PROBE_STATES, sample_offers
from tests.support.processes import wait_until


def sample_two_step_episodes(rng, episode_count):
    pairs = zip(sample_offers(rng, episode_count), sample_offers(rng, episode_count), strict=True)
    return [{key: first[key] + second[key] for key in first} for first, second in pairs]


def test_kills_and_prune_leave_the_same_bits_as_a_replay(cluster):
    api, rng = Api(cluster.clients[0]), np.random.default_rng(0)
    mdp = api.create_mdp(CONTINUOUS_STATES, gamma=0.9)
    learner, batches = api.create_learner(mdp, None), []
    for round_index, worker in enumerate(cluster.workers):
        for _ in range(2):
            batches.append(sample_two_step_episodes(rng, 40))
            expect_success(learner.try_post(batches[-1]))
        time.sleep(0.1)  # into the fit
        worker.restart()
        learner.get("history", min_version=len(batches), wait=120)
        if round_index == 0:
            replay = api.create_learner(mdp, None, replay={"learner": learner.name})
            expect_success(api.http.post(f"{learner.path}/prune", json={}))
    for batch in batches[2:]:
        replay.post(batch)

    assert learner.get()["pruned_through"] == 2
    expected = replay.get("network")
    assert expected["behavior"]["served"]
    for http in cluster.clients:  # the second has no cache, so it loads the stored state
        assert Learner(http, learner.name).get("network", min_version=4) == expected
    assert "batches 1 to 2 are left out" in learner.get("evaluation")["reason"]


class StallingApiProcess(ApiProcess):
    startup_hook = stall_large_fits


def test_fit_blocks_neither_its_own_reads_nor_other_learners(database_url):
    with StallingApiProcess(database_url) as server:
        server.wait_until_ready()
        api, rng = Api(server.client), np.random.default_rng(0)
        mdp, directory = api.create_mdp(CONTINUOUS_STATES), Path(server._temporary_directory.name)
        *fitting, other = (api.create_learner(mdp, None) for _ in range(4))
        fitting[0].post(sample_offers(rng, 50))
        expected = fitting[0].act(PROBE_STATES, include_q=True)
        for learner in fitting:
            expect_success(learner.try_post(sample_offers(rng, 120)))
        wait_until(lambda: len(list(directory.glob("fit-*"))) == len(fitting))

        assert fitting[0].act(PROBE_STATES, include_q=True) == expected
        assert fitting[0].get("network")["version"] == 1
        other.post(sample_offers(rng, 20))
        api.create_learner(api.create_mdp()).post([make_episode([0], [0], [1])])
        (directory / "resume").touch()
        assert fitting[0].get("network", min_version=2, wait=120)["version"] == 2
        server.assert_no_traceback()
