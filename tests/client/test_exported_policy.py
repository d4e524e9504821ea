import json
import math
import random
import shutil
import subprocess

import numpy as np
import pytest

from monteq.client import ExportedPolicy
from monteq.errors import InvalidInput
from tests.support.doc_runner import ROOT
from tests.support.programs import require_program

MIXED_DIMENSIONS = [
    {"name": "wear", "low": 0, "high": 1, "bins": 10},
    {"name": "crew", "labels": ["day", "night"]},
    {"name": "noise", "low": 0, "high": 1, "bins": 1},
    {"name": "queue", "size": 2, "start": -1},
]
WEARS = [-5, 0, 0.1, 0.3, math.nextafter(0.3, 0), 0.30000000000000004, 0.7, 1, 1e9]
MIXED_STATES = [
    [wear, crew, 7, queue] for wear in WEARS for crew in ("day", "night") for queue in (-1, 0)
]
JAVASCRIPT_PROGRAM = """
import { readFileSync } from "node:fs";
import { act } from "./examples/javascript/policy.mjs";
const policy = JSON.parse(readFileSync(process.argv[1]));
const queries = JSON.parse(readFileSync(0));
console.log(JSON.stringify(queries.map(([state, legal]) => act(policy, state, legal))));
"""


def save_and_export(learner, directory):
    saved = learner.save_policy(learner.name)
    saved.export(directory / "policy.json")
    return saved, ExportedPolicy.load(directory / "policy.json")


@pytest.mark.parametrize(
    ("space", "states", "action_space", "actions"),
    [
        ({"dimensions": MIXED_DIMENSIONS}, MIXED_STATES, ["a", "b", "c"], ["a", "b", "c"]),
        ({"open": True}, ["constructor", "", "é", "1"], range(5, 8), [5, 6, 7]),
        (range(-2, 4), list(range(-2, 4)), {"edges": [0, 1]}, [-7, 0, 1.25]),
    ],
)
def test_exported_file_selects_same_actions_as_service(
    create_learner, tmp_path, space, states, action_space, actions
):
    rng = random.Random(0)
    rule = {"state": states[0], "actions": actions[1:]}
    learner = create_learner(states=space, actions=action_space, mdp={"legal_actions": [rule]})
    episodes = []
    for state in rng.choices(states[:-1], k=3 * len(states)):
        legal = rng.sample(actions[1:], rng.randint(1, 2))
        episode = {"states": [state], "actions": legal[:1], "rewards": [rng.randint(0, 1)]}
        episodes.append(episode | {"legal_actions": rng.choice([None, [legal]])})
    learner.send(episodes)
    saved = learner.save_policy(learner.name)
    saved.export(file := tmp_path / "policy.json")

    masks = [rng.sample(actions, 2) for _ in states]
    exported = ExportedPolicy.load(file)
    for legal_actions in None, masks:
        actual = exported.act(states, legal_actions=legal_actions)
        assert actual == saved.act(states, legal_actions=legal_actions)

    node = require_program(shutil.which("node"), "Node.js")
    queries = [[state, None] for state in states] + list(zip(states, masks, strict=True))
    command = [node, "--input-type=module", "--eval", JAVASCRIPT_PROGRAM, file]
    stdout = subprocess.check_output(command, input=json.dumps(queries).encode(), cwd=ROOT)
    expected = saved.act(states).actions + saved.act(states, legal_actions=masks).actions
    assert json.loads(stdout) == expected
    assert len(set(expected)) > 2


def test_policy_objects_convert_to_new_bins_and_actions(client, create_learner, tmp_path):
    def make_wear_space(bins):
        return {"dimensions": [{"name": "wear", "low": 0, "high": 1, "bins": bins}]}

    source = create_learner(states=make_wear_space(3), actions=["run", "swap"])
    source.send([{"states": [[0.1], [0.9]], "actions": ["run", "swap"], "rewards": [1, 1]}])
    saved = source.save_policy(source.name)
    saved.export(tmp_path / "policy.json")
    for policy in source.policy(), saved, ExportedPolicy.load(tmp_path / "policy.json"):
        target = create_learner(
            states=make_wear_space(6), actions=["swap", "mend", "run"], initial_policy=policy
        )
        rows = target.policy("behavior").probabilities.tolist()
        assert (rows[:2], rows[4:]) == ([[0, 0, 1]] * 2, [[1, 0, 0]] * 2)


def test_load_rejects_invalid_file(create_learner, tmp_path):
    learner, file = create_learner(), tmp_path / "policy.json"
    learner.save_policy(learner.name).export(file)
    valid = json.loads(file.read_text())
    for change, reason in [
        ({"format": "monteq-policy-2"}, "format"),
        ({"greedy": [0, 0]}, "cells|greedy"),
        ({"greedy": [0, 0, 2]}, "greedy"),
        ({"ranked": [[], []]}, "ranked: expected 3 entries, got 2"),
        ({"ranked": [[], [], [0, 2]]}, "ranked: expected action indices below 2, got 2"),
        ({"actions": [0, 1, 2]}, "actions: expected 2 entries, got 3"),
        ({"state_space": {"size": 10**14}}, "cells"),
    ]:
        file.write_text(json.dumps(valid | change))
        with pytest.raises(InvalidInput, match=f"not an exported policy .*({reason})"):
            ExportedPolicy.load(file)


def test_exported_policy_accepts_arrays_and_returns_product_actions(create_learner, tmp_path):
    action_space = {
        "dimensions": [{"name": "gear", "size": 2}, {"name": "gas", "low": 0, "high": 3, "bins": 2}]
    }
    learner = create_learner(states={"dimensions": MIXED_DIMENSIONS[::3]}, actions=action_space)
    learner.send(
        {"states": [[0.15, 0]], "actions": [action], "rewards": [reward]}
        for action, reward in [([1, 0.1], 2), ([0, 2.9], 1), ([0, 0.1], 1)]
    )
    saved, exported = save_and_export(learner, tmp_path)
    states = np.array([[0.11, 0], [0.9, -1]] * 10)
    assert exported.act(states).actions[:2] == [(1, 0.75), None]
    for legal_actions in None, np.array([[[0, 2.0], [0, 1.0]]] * 20), [[(1, 2.0)]] * 20:
        actual = exported.act(list(states), legal_actions=legal_actions)
        assert actual == saved.act(states, legal_actions=legal_actions)
    assert exported.act([]) == saved.act([])


@pytest.mark.parametrize(
    ("space", "states", "legal_actions", "pointer"),
    [
        (3, [0, 3], None, "/states/1"),
        ({"open": True}, ["a", 1], None, "/states/1"),
        ({"edges": [0]}, ["a"], None, "/states/0"),
        (3, [0, 1], [[0]], "/legal_actions"),
        (3, [0, 1], [[0], []], "/legal_actions/1"),
        (3, [0, 1], [[0], [1, 2]], "/legal_actions/1/1"),
    ],
)
def test_exported_policy_rejects_same_input_as_service(
    create_learner, tmp_path, space, states, legal_actions, pointer
):
    for policy in save_and_export(create_learner(states=space), tmp_path):
        with pytest.raises(InvalidInput) as caught:
            policy.act(states, legal_actions=legal_actions)
        assert caught.value.pointer == pointer


def test_saved_policy_uses_baseline_in_unvisited_open_states(create_learner, tmp_path):
    learner = create_learner(None, {"open": True}, baseline={"states": ["rare"], "greedy": [1]})
    for policy in save_and_export(learner, tmp_path):
        assert policy.act(["rare", "new"]).actions == [1, None]
        assert policy.act(["rare", "new"], legal_actions=[[0], [0]]).actions == [0, None]
