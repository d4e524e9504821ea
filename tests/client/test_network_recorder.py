import math
import random
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from monteq.client import ExportedPolicy, policy_inputs
from monteq.core.network import MIN_NETWORK_POLICY_ID
from monteq.core.network_behavior import BASELINE_POLICY_ID, EXPLORATION_POLICY_ID
from monteq.errors import Conflict, InvalidInput
from monteq.services import network_evaluation
from tests.client.conftest import read_log

STATES = {
    "dimensions": [{"name": "load", "continuous": True}, {"name": "crew", "labels": ["a", "b"]}]
}
ACTIONS = ["low", "high", "rest"]


def select_by_load(state):
    return "rest" if state[0] is None else "high" if state[0] > 0 else "low"


def play_decisions(recorder, count):
    """Play one-step episodes, in which `select_by_load` is optimal."""
    rng = random.Random(0)
    for _ in range(count):
        state = rng.uniform(-1, 1) if rng.random() < 0.8 else None, rng.choice("ab")
        episode = recorder.episode()
        episode.reward(episode.act(state) == select_by_load(state))
        episode.end()


def test_recorder_learns_and_logs_true_probabilities(create_learner):
    learner = create_learner(None, STATES, ACTIONS)
    with learner.recorder(seed=0) as recorder:
        play_decisions(recorder, 800)
    result = learner.act([[-0.7, "a"], [0.7, "b"], [math.nan, "a"]], include_q=True)
    assert result.actions == ACTIONS
    assert np.array(result.q) == pytest.approx(np.eye(3), abs=0.3)

    log = read_log(learner)
    assert max(row["monteq_policy_id"] for row in log) >= MIN_NETWORK_POLICY_ID
    # With true probabilities, the importance weights of the uniform policy have mean 1.
    weights = np.array([1 / 3 / row["behavior_probability"] for row in log])
    assert abs(weights.mean() - 1) < 3 * weights.std() / math.sqrt(len(log)) < 0.5


def test_endless_run_is_sent_in_segments_with_masks_and_durations(create_learner):
    mdp = {"objective": "average_reward"}
    learner, rng = create_learner(None, STATES, ACTIONS, None, mdp), random.Random(0)
    with learner.recorder(seed=0) as recorder:
        run = recorder.episode()
        for step in range(351):
            legal_actions = rng.sample(ACTIONS, 2)
            assert run.act([step, "a"], legal_actions) in legal_actions
            run.reward(rng.random(), duration=1 + step % 2)
        assert learner.wait().steps > 0
    log = read_log(learner)
    assert [row["load"] for row in log] == list(range(350))
    assert all(row["duration"] == 1 + row["load"] % 2 for row in log)
    assert all(row["action"] in row["legal_actions"] for row in log)
    segments = [list(rows) for _, rows in groupby(log, lambda row: row["episode"])]
    assert [rows[0]["continued"] for rows in segments] == [False] + [True] * (len(segments) - 1)
    assert all(rows[-1]["next_load"] == rows[-1]["load"] + 1 for rows in segments)
    assert log[-1]["monteq_policy_id"] == EXPLORATION_POLICY_ID


def test_only_complete_episodes_of_a_policy_carry_its_id(create_learner):
    learner = create_learner(None, STATES, ACTIONS, baseline=select_by_load)
    with learner.recorder("greedy") as recorder:
        for took_step, interrupted in (None, False), (None, True), (0, False), (1, False):
            episode = recorder.episode()
            for step in range(2):
                if step == took_step:
                    episode.took((1, "a"), "low")
                else:
                    assert episode.act((1, "a")) == "high"
                episode.reward(0)
            episode.truncate((1, "a"), interrupted=interrupted)
    assert [row["monteq_policy_id"] for row in read_log(learner)] == [BASELINE_POLICY_ID] * 2 + [
        0
    ] * 6


def test_external_baseline_is_played_and_fills_in_actions(client, create_learner):
    learner = create_learner(None, STATES, ACTIONS, baseline=select_by_load)
    with learner.recorder(seed=0) as recorder:
        play_decisions(recorder, 100)
    rows = [row for row in read_log(learner) if row["monteq_policy_id"] == BASELINE_POLICY_ID]
    assert {row["reward"] for row in rows} == {1}
    states = np.array([[-1, "a"], [math.nan, "b"]], object)
    assert learner.act(states).actions == ["low", "rest"]
    assert learner.act(states, legal_actions=[["high"], ACTIONS]).actions == ["high", "rest"]
    sampled = learner.act([[-1, "a"]] * 50, "epsilon_greedy", epsilon=0.3, seed=0)
    probabilities = dict(zip(sampled.actions, sampled.probabilities, strict=True))
    assert probabilities == pytest.approx({"low": 0.8, "high": 0.1, "rest": 0.1})

    reopened = client.learner(learner.name)
    assert reopened.act(states).actions == [None, None]
    with pytest.raises(InvalidInput, match="baseline=function"):
        reopened.recorder().episode().act((0, "a"))
    assert client.learner(learner.name, baseline=select_by_load).act(states).actions[0] == "low"


def test_table_baseline_is_played(create_learner):
    learner = create_learner("fitted_q", 3, 3, baseline={"greedy": [2, 0, 1]})
    with learner.recorder("epsilon_greedy", epsilon=0.3, seed=0) as recorder:
        for _ in range(30):
            episode = recorder.episode()
            episode.act(1)
            episode.reward(0)
            episode.end()
    outcomes = {(row["action"], round(row["behavior_probability"], 9)) for row in read_log(learner)}
    assert outcomes == {(0, 0.8), (1, 0.1), (2, 0.1)}


def test_binned_policy_acts_on_continuous_states(create_learner, tmp_path):
    source = create_learner(None, {"dimensions": [{"name": "load", "edges": [0]}]}, ACTIONS[:2])
    source.send([{"states": [[-1], [1]], "actions": ACTIONS[:2], "rewards": [1, 1]}])
    (saved := source.save_policy(source.name)).export(tmp_path / "policy.json")
    for policy in source.policy(), saved, ExportedPolicy.load(tmp_path / "policy.json"):
        learner = create_learner(None, STATES, ACTIONS, baseline=policy)
        assert learner.act([[-0.1, "a"], [0.1, "b"]]).actions == ["low", "high"]


def test_function_candidate_is_evaluated_on_logged_states(create_learner, monkeypatch):
    learner = create_learner(None, STATES, ACTIONS)
    with learner.recorder(lambda state: None, seed=0, batch_steps=300) as recorder:
        play_decisions(recorder, 600)
    candidates = {"best": select_by_load, "half": lambda state: {"low": 0.5, "high": 0.5}}
    best, half = learner.compare(candidates).candidates
    assert (best.value, half.value) == pytest.approx((1, 0.4), abs=0.08)
    assert best.verdict == "better"
    monkeypatch.setattr("monteq.client.learner.find_spec", lambda name: None)
    assert learner.compare(candidates).candidates == [best, half]


@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_function_candidates_share_a_version_while_batches_arrive(
    create_learner, monkeypatch, has_pyarrow
):
    learner, calls = create_learner(None, STATES, ACTIONS), []
    episode = {"states": [[None, "b"]], "actions": ["low"], "rewards": [1]}
    learner.send([episode | {"legal_actions": [["low", "rest"]]}, episode])
    if not has_pyarrow:
        monkeypatch.setattr("monteq.client.learner.find_spec", lambda name: None)

    def send_batch_and_select(state, legal_actions):
        calls.append((state, legal_actions))
        learner.send([episode])
        return "low"

    comparison = learner.compare({"first": send_batch_and_select, "second": select_by_load})
    assert (comparison.version, comparison.episodes) == (1, 2)
    assert calls == [((None, "b"), ["low", "rest"]), ((None, "b"), ACTIONS)]


def test_only_batches_that_may_be_scored_are_downloaded():
    assert policy_inputs.MAX_COMPARED_STEPS == network_evaluation.MAX_LOG_STEPS
    assert policy_inputs.MAX_COMPARED_BATCHES == network_evaluation.MAX_LOG_BATCHES
    receipts = [
        SimpleNamespace(sequence=index, steps=400_000, status="failed" if index == 6 else "applied")
        for index in range(8, 0, -1)
    ]
    assert policy_inputs.select_compared_batches(receipts, 0, 7) == [4, 5, 7]
    assert policy_inputs.select_compared_batches(receipts, 4, 7) == [5, 7]


def test_saved_network_on_continuous_states_is_found_and_has_no_table(client, create_learner):
    learner = create_learner(None, STATES, ACTIONS)
    with learner.recorder(lambda state: None, seed=0) as recorder:
        play_decisions(recorder, 100)
    saved = learner.save_policy(learner.name)
    assert client.saved_policy(saved.name).info == saved.info
    with pytest.raises(InvalidInput, match="'load' is continuous: query states with `act`"):
        saved.table()


@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_send_arrays_stores_missing_values(create_learner, monkeypatch, has_pyarrow):
    dimensions = [STATES["dimensions"][0], {"name": "queue", "size": 3, "start": 1}]
    learner = create_learner(None, {"dimensions": dimensions}, 2)
    arguments = {"lengths": [2], "actions": [0, 1], "rewards": [0, 1], "truncated": [True]}
    with monkeypatch.context() as patch:
        if not has_pyarrow:
            patch.setattr("monteq.client.learner.find_spec", lambda name: None)
        states, finals = np.array([[0.25, 1], [np.nan, 3]]), np.array([[np.nan, 2]])
        learner.send_arrays(states=states, final_states=finals, policy_ids=[2, 2], **arguments)
    fields = "load", "queue", "next_load", "next_queue", "monteq_policy_id"
    rows = [[row[field] for field in fields] for row in read_log(learner)]
    assert rows == [[0.25, 1, None, None, 2], [None, 3, None, 2, 2]]
    with pytest.raises(InvalidInput, match=r"/states/1: .* has inf as 'load'"):
        learner.send_arrays(states=np.array([[0, 1], [np.inf, 1]]), **arguments)


def test_recorder_keeps_waiting_for_a_slow_fit(create_learner, monkeypatch):
    learner = create_learner(None, STATES, ACTIONS)
    get, errors = learner._session.get, [Conflict("short of min_version")] * 2

    def get_after_timeouts(route):
        if errors:
            raise errors.pop()
        return get(route)

    monkeypatch.setattr(learner._session, "get", get_after_timeouts)
    assert learner.recorder().episode().act((0, "a")) in ACTIONS
    assert not errors


def test_tables_of_continuous_states_are_refused(create_learner):
    learner = create_learner(None, STATES, ACTIONS)
    for read in learner.policy, learner.values, learner.q, lambda: learner.recorder().policy:
        with pytest.raises(InvalidInput, match="'load' is continuous: query states with `act`"):
            read()
    with pytest.raises(InvalidInput, match=r"/target_policy.*compare"):
        create_learner(None, STATES, ACTIONS, target_policy=select_by_load)
