import numpy as np
import pytest

from monteq.errors import InvalidInput
from tests.client.conftest import read_log

GRID = {"dimensions": [{"name": "stock", "size": 3}, {"name": "shift", "labels": ["day", "night"]}]}
ACTIONS = ["wait", "order"]


def select_order(state):
    stock, shift = state
    return "order" if stock == 0 and shift == "day" else "wait"


@pytest.mark.parametrize(
    ("algorithm", "field", "kind"),
    [
        ("empirical_model", "baseline", "greedy"),
        ("mc_epsilon_greedy", "initial_policy", "behavior"),
        ("fitted_q", "baseline", "greedy"),
    ],
)
def test_function_is_tabulated(create_learner, algorithm, field, kind):
    learner = create_learner(algorithm, GRID, ACTIONS, **{field: select_order})
    assert learner.policy(kind).probabilities.tolist() == [[0, 1]] + [[1, 0]] * 5


def test_target_function_is_evaluated(create_learner):
    learner = create_learner("off_policy_prediction", GRID, ACTIONS, target_policy=select_order)
    step = {"states": [(0, "day")], "behavior_probabilities": [0.5]}
    learner.send(step | {"actions": [ACTIONS[index]], "rewards": [3 + index]} for index in (0, 1))
    assert learner.values().values[0] == 4


def test_tabulation_skips_terminal_states_and_passes_legal_actions(create_learner):
    def select_last_two(state, legal_actions):
        assert state != 2
        return dict(zip(legal_actions[-2:], [0.25, 0.75], strict=True))

    mdp = {"terminal_states": [2], "legal_actions": [{"state": 1, "actions": [0, 1]}]}
    learner = create_learner(actions=3, mdp=mdp, initial_policy=select_last_two)
    rows = learner.policy("behavior").probabilities.tolist()
    assert rows[:2] == [[0, 0.25, 0.75], [0.25, 0.75, 0]]


def test_open_states_are_tabulated_from_replayed_log(client, create_learner, name):
    source = create_learner(states={"open": True})
    source.send([{"states": ["a", "bb"], "actions": [0, 0], "rewards": [0, 0]}])
    settings = {"mdp": source.mdp_name, "baseline": lambda state: len(state) - 1}
    with pytest.raises(InvalidInput, match="before any is known"):
        client.create_learner(name, **settings)
    learner = client.create_learner(name, replay={"learner": source.name}, **settings)
    assert learner.act(["a", "bb"]).actions == [0, 1]


@pytest.mark.parametrize("result", ["sell", {"wait": 0.5}, {"wait": 2, "order": -1}, {"wait": "1"}])
def test_invalid_result_names_the_state(create_learner, result):
    with pytest.raises(InvalidInput, match=r"returned .* in state .0, 'day'."):
        create_learner("empirical_model", GRID, ACTIONS, baseline=lambda state: result)


def test_recorder_records_function_probabilities_over_legal_actions(create_learner):
    learner = create_learner(actions=3)
    with learner.recorder(lambda state: {0: 0.5, 1: 0.3, 2: 0.2}, seed=0) as recorder:
        episode = recorder.episode()
        for _ in range(20):
            episode.act(0, [1, 2])
            episode.reward(0)
        episode.end()
    outcomes = {(row["action"], round(row["behavior_probability"], 9)) for row in read_log(learner)}
    assert outcomes == {(1, 0.6), (2, 0.4)}


def test_function_candidate_is_scored_like_its_table(create_learner):
    learner, rng = create_learner("empirical_model", 2, 2), np.random.default_rng(0)
    states, actions = rng.integers(2, size=(2, 400))
    learner.send_arrays(
        lengths=[1] * 400,
        states=states,
        actions=actions,
        rewards=(states == actions) + rng.normal(0, 0.1, 400),
        behavior_probabilities=[0.5] * 400,
    )
    candidates = {"function": lambda state: state, "table": {"greedy": [0, 1]}}
    function, table = learner.compare(candidates).candidates
    assert function.value == table.value == pytest.approx(1, abs=0.05)
