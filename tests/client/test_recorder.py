import random
from fractions import Fraction

import numpy as np
import pytest

from monteq import Client
from monteq.errors import InvalidInput, MonteqError
from tests.client.conftest import read_log
from tests.support.processes import Server


def run_corridor(recorder, episodes, rng):
    """Run episodes of a corridor in which only action 1 advances."""
    for _ in range(episodes):
        episode, state = recorder.episode(), 0
        while state < 3 and len(episode) < 10:
            state += episode.act(state)
            episode.reward(rng.gauss(-1, 0.1))
        if state == 3:
            episode.end()
        else:
            episode.truncate(state)


def test_seeded_run_is_reproducible_and_batches_grow(create_learner):
    first, second = create_learner(), create_learner()
    for learner in first, second:
        with learner.recorder(seed=1) as recorder:
            run_corridor(recorder, 200, random.Random(2))
    assert first.policy().greedy == [1, 1, 1]
    assert first.info().episodes == 200
    np.testing.assert_array_equal(first.q().q, second.q().q)
    sizes = [receipt.episodes for receipt in first.receipts()]
    assert max(sizes) > 5
    assert all(size <= max(1, sum(sizes[:index]) / 20) for index, size in enumerate(sizes))


@pytest.mark.parametrize(("starts", "sizes"), [(1, {1}), (8, {1, 2, 4, 8})])
def test_batch_size_covers_state_revisit_interval(create_learner, starts, sizes):
    learner = create_learner(states=8)
    with learner.recorder(seed=0) as recorder:
        for index in range(16):
            episode = recorder.episode()
            episode.reward(episode.act(index % starts))
            episode.end()
    assert {receipt.episodes for receipt in learner.receipts()} == sizes


def test_log_matches_recorded_steps(create_learner):
    learner = create_learner(states={"dimensions": [{"name": "x", "size": 9}]}, actions=3)
    with learner.recorder(batch_steps=100) as recorder:
        sampled, external, unfinished = (recorder.episode() for _ in range(3))
        state = np.array([4])
        action = sampled.act(state, legal_actions=[0, 2])
        state += 1
        unfinished.act(state)
        external.took(state, 1)
        external.reward(np.float32(0.5))
        external.act(state)
        external.reward(0)
        external.end()
        sampled.reward(2)
        sampled.truncate(state)
    log = learner.episodes(1).to_pydict()
    assert log["x"] == [5, 5, 4]
    assert (log["action"][0], log["action"][2]) == (1, action)
    assert log["reward"] == [0.5, 0, 2]
    assert log["behavior_probability"] == [None, None, 0.5]
    assert log["legal_actions"] == [None, None, [0, 2]]
    assert (log["truncated"], log["next_x"][2]) == ([False, False, True], 5)


def test_unseen_open_states_are_explored(create_learner):
    learner = create_learner(states={"open": True})
    with learner.recorder(seed=0, batch_steps=10) as recorder:
        for index in range(60):
            episode = recorder.episode()
            episode.reward(episode.act(f"room {index % 2}") == index % 2)
            episode.end()
    assert (learner.policy()["room 0"], learner.policy()["room 1"]) == (0, 1)


def test_baseline_is_followed_in_unvisited_open_states(create_learner):
    baseline = {"states": ["known"], "greedy": [7], "otherwise": "uniform"}
    learner = create_learner(None, {"open": True}, 100, baseline=baseline)
    with learner.recorder(seed=0) as recorder:
        episode = recorder.episode()
        for state, legal in ("known", None), ("new", [1, 2]):
            episode.act(state, legal)
            episode.reward(0)
        episode.end()
    log = learner.episodes(1).to_pydict()
    assert (log["action"][0], log["behavior_probability"]) == (7, [1, 0.5])


def test_fixed_policy_is_not_refreshed(create_learner):
    learner = create_learner()
    learner.send([{"states": [0], "actions": [0], "rewards": [1]}])
    with learner.recorder(learner.policy(), batch_steps=1) as recorder:
        learner.send([{"states": [0], "actions": [1], "rewards": [9]}])
        for _ in range(5):
            episode = recorder.episode()
            assert episode.act(0) == 0
            episode.reward(0)
            episode.end()


def test_finished_episodes_are_sent_after_simulator_exception(create_learner):
    learner = create_learner()
    with pytest.raises(ZeroDivisionError), learner.recorder() as recorder:
        run_corridor(recorder, 3, random.Random(0))
        recorder.episode().act(1 // 0)
    assert learner.wait().episodes == 3


def test_unclosed_recorder_warns_of_unsent_steps(create_learner):
    recorder = create_learner().recorder()
    episode = recorder.episode()
    episode.took(0, 0)
    episode.reward(1)
    episode.end()
    with pytest.warns(match="1 recorded steps were never sent"):
        del recorder


def test_invalid_step_raises_immediately_and_keeps_other_episodes(create_learner):
    rules = {"terminal_states": [4], "legal_actions": [{"state": 3, "actions": [1]}]}
    learner = create_learner(states=5, mdp=rules | {"reward_range": [-10, 10]})
    with learner.recorder() as recorder:
        run_corridor(recorder, 2, random.Random(0))
        episode = recorder.episode()
        for invalid_call, message in [
            (lambda: episode.reward(1), "before any action"),
            (episode.end, "at least one action"),
            (lambda: episode.act(7), "7 is not"),
            (lambda: episode.took(7, 0), "7 is not"),
            (lambda: episode.took(0, "up"), "'up' is not"),
            (lambda: episode.act(4), "terminal state"),
            (lambda: episode.took(4, 0), "terminal state"),
            (lambda: episode.took(3, 0), "MDP's legal actions"),
            (lambda: episode.act(3, [0, 1]), "MDP's legal actions"),
            (lambda: episode.took(0, 0, 0.0), "probability"),
            (lambda: episode.took(0, 0, legal_actions=[1]), "not in legal_actions"),
            (lambda: (episode.act(0), episode.act(0)), "no reward yet"),
            (lambda: episode.reward(float("nan")), "finite"),
            (lambda: episode.reward(11), "from -10 to 10"),
            (lambda: episode.reward(1, duration=-1), "duration must be"),
            (lambda: episode.reward(1, duration=float("nan")), "duration must be"),
            (lambda: (episode.reward(6), episode.reward(6)), "12.0 is not"),
            (lambda: episode.truncate(7), "7 is not"),
            (lambda: (episode.end(), episode.act(0)), "is finished"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                invalid_call()
    assert learner.wait().episodes == 3


def test_episode_rejected_by_service_keeps_other_episodes(create_learner):
    target = {"states": ["in"], "greedy": [0]}
    learner = create_learner("off_policy_prediction", {"open": True}, target_policy=target)
    with (
        pytest.raises(InvalidInput, match="'out' is not in the target"),
        learner.recorder() as recorder,
    ):
        for state in "in", "in", "out", "in", "in":
            episode = recorder.episode()
            with pytest.raises(InvalidInput, match="probability is required"):
                episode.took(state, 0)
            episode.took(state, 0, 0.5)
            episode.reward(1)
            episode.end()
    assert learner.wait().episodes == 4


def test_worker_failure_is_raised(tmp_path):
    with Server(f"sqlite:///{tmp_path}/db", max_cells=4) as server, Client(server.url) as client:
        client.create_mdp("m", states={"open": True}, actions=2, gamma=1)
        learner = client.create_learner("l", mdp="m", algorithm="mc_epsilon_greedy")
        with (
            pytest.raises(MonteqError, match=r"batch 1: .*MAX_CELLS"),
            learner.recorder() as recorder,
        ):
            episode = recorder.episode()
            for state in "abc":
                episode.took(state, 0)
                episode.reward(0)
            episode.end()


@pytest.mark.parametrize(("kind", "epsilon"), [("greedy", 0), ("epsilon_greedy", 0.4)])
def test_policy_of_each_kind_is_refreshed(create_learner, kind, epsilon):
    learner = create_learner()
    with learner.recorder(kind, epsilon=epsilon or None) as recorder:
        for best, reward in (0, 1), (1, 2):
            episode = recorder.episode()
            episode.took(1, best)
            episode.reward(reward)
            episode.end()
            recorder.flush()
            assert recorder.policy.probabilities[1, best] == pytest.approx(1 - epsilon / 2)
            served = learner.policy(kind, epsilon=epsilon or None)
            np.testing.assert_array_equal(recorder.policy.probabilities, served.probabilities)
            assert recorder.policy.greedy == served.greedy
    with pytest.raises(InvalidInput, match="one of greedy, epsilon_greedy, behavior"):
        learner.recorder("best")


@pytest.mark.parametrize("algorithm", ["mc_epsilon_greedy", "empirical_model"])
def test_long_episode_is_sent_in_segments(create_learner, algorithm):
    learner, steps = create_learner(algorithm), 1200
    with learner.recorder(seed=0) as recorder:
        episode = recorder.episode()
        for step in range(steps):
            episode.reward(episode.act(step % 3))
        assert learner.info().steps >= 1000
        assert len(episode) == steps
        assert None not in recorder.policy.greedy
        score = episode.score
    log = read_log(learner)
    assert [row["state"] for row in log] == [step % 3 for step in range(steps - 1)]
    assert score - sum(row["reward"] for row in log) in (0, 1)
    truncations = [
        (index, row["next_state"]) for index, row in enumerate(log, 1) if row["truncated"]
    ]
    assert all(state == index % 3 for index, state in truncations)
    continued = [index for index, row in enumerate(log) if row.get("continued") and not row["step"]]
    assert continued == [index for index, _ in truncations[:-1]]


def test_terminal_truncation_disables_segments(create_learner):
    learner = create_learner(truncation="terminal")
    with pytest.warns(match="1 unfinished episodes were not"), learner.recorder() as recorder:
        finished, unfinished, discarded = episodes = [recorder.episode() for _ in range(3)]
        for episode in episodes * 1100:
            episode.act(0)
            episode.reward(1)
        finished.end()
        discarded.discard()
    assert [(receipt.episodes, receipt.steps) for receipt in learner.receipts()] == [
        (1, len(unfinished))
    ]


def test_measurements_are_stored_and_rewards_and_durations_accumulate(create_learner):
    learner = create_learner(states={"dimensions": [{"name": "wear", "edges": [0.5]}]})
    with learner.recorder() as recorder:
        episode = recorder.episode()
        episode.act(np.array([0.125]), legal_actions=[1])
        episode.reward(2, duration=0.5)
        episode.reward(3)
        episode.reward(-1, duration=2)
        episode.act([0.7])
        episode.reward(7)
        episode.truncate((0.9,))
    log = learner.episodes(1).to_pydict()
    assert (log["wear"], log["next_wear"][1]) == ([0.125, 0.7], 0.9)
    assert (log["reward"], log["duration"]) == ([4, 7], [2.5, 1])
    assert log["legal_actions"] == [[1], None]
    assert learner.act([[0.3]]).actions == [learner.policy()[0.49,]] == [1]


def test_elements_may_be_numpy_scalars_and_subclasses(create_learner):
    class Name(str):
        pass

    axes = [{"name": "x", "size": 3}, {"name": "y", "labels": ["u"]}, {"name": "z", "edges": [0]}]
    learner = create_learner(states={"dimensions": axes})
    with learner.recorder() as recorder:
        episode = recorder.episode()
        episode.took((np.int8(2), Name("u"), np.float64(0.5)), np.True_, np.float32(0.5))
        episode.reward(np.int64(3))
        episode.truncate((Fraction(1), np.str_("u"), Fraction(1, 4)))
    [row] = read_log(learner)
    names = "x", "y", "z", "action", "behavior_probability", "next_x", "next_z"
    assert list(map(row.get, names)) == [2, "u", 0.5, 1, 0.5, 1, 0.25]
