"""The light client, the JavaScript example and the ONNX model must all agree with `act`."""

import json
import math
import random
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest

from monteq.client import ExportedPolicy
from monteq.errors import InvalidInput
from tests.client.test_exported_policy import JAVASCRIPT_PROGRAM
from tests.support.api import make_unique_name
from tests.support.doc_runner import ROOT
from tests.support.programs import require_program

CREWS, ACTIONS = ["day", "night", "relief"], ["a", "b", "c", "d"]
DIMENSIONS = [
    {"name": "wear", "continuous": True},
    {"name": "crew", "labels": CREWS},
    {"name": "queue", "size": 5, "start": -2},
    {"name": "noise", "edges": [0]},
]


def sample_state(rng, wear_scale=1):
    wear = None if rng.random() < 0.2 else rng.gauss(0, wear_scale)
    return [wear, rng.choice(CREWS), rng.randint(-2, 2), rng.gauss(0, 1000)]


@pytest.fixture(scope="module")
def saved(client):
    """A policy fitted to a log in which the day crew never takes the best action, "d"."""
    name, rng, episodes = make_unique_name("network"), random.Random(0), []
    client.create_mdp(name, states={"dimensions": DIMENSIONS}, actions=ACTIONS, gamma=1)
    learner = client.create_learner(name, mdp=name)
    for _ in range(600):
        wear, crew, queue, _ = state = sample_state(rng)
        action = rng.randrange(3 if crew == "day" else 4)
        reward = [wear or 0, wear is None, queue / 2, 1.5][action]
        episodes.append({"states": [state], "actions": [ACTIONS[action]], "rewards": [+reward]})
    learner.send(episodes)
    learner.save_policy(name)
    return client.saved_policy(name)


@pytest.fixture(scope="module", params=["all actions", "legal actions"])
def queries(saved, request):
    """States, including outliers, their legal actions, and the service's answer."""
    rng = random.Random(1)
    states = [sample_state(rng, scale) for scale in (1, 10, 1e300) for _ in range(100)]
    masks = [rng.sample(ACTIONS, rng.randint(1, 3)) for _ in states]
    masks = masks if request.param == "legal actions" else None
    expected = saved.act(states, legal_actions=masks, include_q=True)
    assert set(expected.actions) == set(ACTIONS)
    return states, masks, expected


@pytest.fixture
def file(saved, tmp_path):
    saved.export(tmp_path / "policy.json")
    return tmp_path / "policy.json"


def act_in_javascript(file, states, masks):
    node = require_program(shutil.which("node"), "Node.js")
    command = [node, "--input-type=module", "--eval", JAVASCRIPT_PROGRAM, file]
    pairs = list(zip(states, masks or [None] * len(states), strict=True))
    return json.loads(subprocess.check_output(command, input=json.dumps(pairs).encode(), cwd=ROOT))


def test_light_client_agrees_with_service(file, queries):
    states, masks, expected = queries
    assert json.loads(file.read_text())["network"]["support_network"]
    actual = ExportedPolicy.load(file).act(states, legal_actions=masks, include_q=True)
    assert actual.actions == expected.actions
    np.testing.assert_allclose(np.array(actual.q, float), np.array(expected.q, float))


def test_javascript_agrees_with_service(file, queries):
    states, masks, expected = queries
    assert act_in_javascript(file, states, masks) == expected.actions


def test_onnx_agrees_with_service(saved, queries, tmp_path):
    states, masks, expected = queries
    saved.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    coordinates = [[wear, CREWS.index(crew), *rest] for wear, crew, *rest in states]
    legal = np.array([np.isin(ACTIONS, mask) for mask in masks or [ACTIONS] * len(states)])
    indices, q = session.run(None, {"states": np.array(coordinates, float), "legal": legal})
    actions = json.loads(session.get_modelmeta().custom_metadata_map["actions"])
    assert [actions[index] for index in indices] == expected.actions
    np.testing.assert_allclose(q[legal], np.array(expected.q, float)[legal], atol=1e-9)


def test_file_keeps_the_legal_actions_of_the_mdp(create_learner, tmp_path):
    rules = {"legal_actions": [{"state": "night", "actions": ["a", "b"]}]}
    learner = create_learner("fitted_q", CREWS, ACTIONS, mdp=rules)
    learner.send(
        {"states": [crew], "actions": [action], "rewards": [reward]}
        for crew in CREWS * 10
        for reward, action in enumerate(ACTIONS[:2] if crew == "night" else ACTIONS)
    )
    (saved := learner.save_policy(learner.name)).export(file := tmp_path / "policy.json")
    for masks, expected in (None, ["d", "b", "d"]), ([["a", "c"]] * 3, ["c", "a", "c"]):
        assert saved.act(CREWS, legal_actions=masks).actions == expected
        assert ExportedPolicy.load(file).act(CREWS, legal_actions=masks).actions == expected
        assert act_in_javascript(file, CREWS, masks) == expected


def test_exported_network_is_a_baseline_on_reordered_dimensions(create_learner, saved, file):
    states = [sample_state(random.Random(seed)) for seed in range(20)]
    for policy in saved, ExportedPolicy.load(file):
        learner = create_learner(None, {"dimensions": DIMENSIONS[::-1]}, ACTIONS, baseline=policy)
        assert learner.act([state[::-1] for state in states]).actions == saved.act(states).actions


def test_recorder_plays_saved_network_as_baseline(client, create_learner, saved):
    learner = create_learner(None, {"dimensions": DIMENSIONS}, ACTIONS, baseline=saved)
    states, actions = [sample_state(random.Random(seed)) for seed in range(20)], []
    with client.learner(learner.name).recorder("greedy") as recorder:
        episode = recorder.episode()
        for state in states:
            actions.append(episode.act(state))
            episode.reward(0)
    assert actions == saved.act(states).actions


def test_invalid_state_is_rejected(file):
    with pytest.raises(InvalidInput, match=r"/states/0: .* has inf as 'wear'"):
        ExportedPolicy.load(file).act([[math.inf, "day", 0, 0]])


def test_load_rejects_network_that_does_not_match_the_spaces(file):
    valid = json.loads(file.read_text())
    for change, reason in [
        ({"state_space": {"dimensions": DIMENSIONS[:2]}}, "dimension indices below 2"),
        ({"action_space": {"size": 2}, "actions": [0, 1]}, "network: expected 2 entries, got 4"),
        ({"network": valid["network"] | {"features": []}}, "invalid network document"),
    ]:
        file.write_text(json.dumps(valid | change))
        with pytest.raises(InvalidInput, match=f"not an exported policy .*{reason}"):
            ExportedPolicy.load(file)


def test_table_policy_has_no_onnx_model(create_learner, tmp_path):
    learner = create_learner()
    with pytest.raises(InvalidInput, match="has no network"):
        learner.save_policy(learner.name).export(tmp_path / "policy.onnx")
