import numpy as np
import pytest

from monteq.errors import Conflict, InvalidInput, NotFound

GRID = {
    "dimensions": [{"name": "x", "size": 300, "start": -5}, {"name": "y", "labels": ["u", "v"]}]
}
SQUARE = {"dimensions": [{"name": "x", "size": 3, "start": 1}, {"name": "y", "size": 200}]}
PAIRS = {"dimensions": [{"name": "p", "size": 2}, {"name": "q", "size": 2}]}


def test_tables_are_arrays_and_include_sent_batches(create_learner):
    learner = create_learner(states=range(5, 8), actions=["l", "r"], gamma=0.5)
    learner.send([{"states": np.array([5, 6]), "actions": ["r", "l"], "rewards": [np.int8(1), 4]}])
    q, values, policy = learner.q(), learner.values(), learner.policy()
    np.testing.assert_array_equal(q.q, [[np.nan, 3], [4, np.nan], [np.nan, np.nan]])
    np.testing.assert_array_equal(values.values, [3, 4, np.nan])
    assert values.visits.tolist() == [1, 1, 0]
    assert (q.states, q.actions, q.version, q.row(6)) == ([5, 6, 7], ["l", "r"], 1, 1)
    assert [policy[state] for state in (5, 6, 7)] == ["r", "l", None]
    assert learner.act(np.array([5, 7])).actions == ["r", None]
    assert learner.evaluation().logged_value == 3
    assert learner.history().mean_returns == [3]
    starts = learner.starts(2, states=[7], seed=0)
    assert (starts.states, sorted(starts.actions)) == ([7, 7], ["l", "r"])


@pytest.mark.parametrize("with_legal_actions", [False, True])
@pytest.mark.parametrize(
    ("space", "states", "actions", "choices"),
    [
        (range(-3, 200), [-3, 0, 199], 2, [0, 1]),
        (["007", "NA", "=1"], ["007", "NA", "=1"], ["l", "r"], ["l", "r"]),
        (GRID, [(-5, "u"), (294, "v"), (0, "v")], 2, [0, 1]),
        (SQUARE, [(1, 0), (3, 199), (2, 128)], PAIRS, [(0, 1), (1, 0)]),
        ({"open": True}, ["c", "a", "é"], 2, [0, 1]),
    ],
)
def test_send_arrays_matches_send(
    create_learner, space, states, actions, choices, with_legal_actions
):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "states": [states[i] for i in rng.integers(3, size=steps + 1)],
            "actions": [choices[i] for i in rng.integers(2, size=steps)],
            "rewards": rng.normal(size=steps).tolist(),
            "behavior_probabilities": rng.uniform(0.1, 1, steps).tolist(),
            "legal_actions": [choices] * steps if with_legal_actions else None,
            "truncated": bool(rng.integers(2)),
        }
        for steps in rng.integers(1, 5, 200).tolist()
    ]

    def to_column(values):
        return np.array(values) if space is not GRID else values

    def concatenate_field(field):
        steps = (episode[field][: len(episode["rewards"])] for episode in episodes)
        return [value for values in steps for value in values]

    by_json, by_arrays = (
        create_learner("off_policy_control", states=space, actions=actions) for _ in range(2)
    )
    by_json.send(episodes)
    by_arrays.send_arrays(
        lengths=[len(episode["rewards"]) for episode in episodes],
        states=to_column(concatenate_field("states")),
        actions=to_column(concatenate_field("actions")),
        rewards=np.array(concatenate_field("rewards")),
        behavior_probabilities=concatenate_field("behavior_probabilities"),
        legal_actions=concatenate_field("legal_actions") if with_legal_actions else None,
        truncated=[episode["truncated"] for episode in episodes],
        final_states=to_column([episode["states"][-1] for episode in episodes]),
    )
    expected, actual = by_json.q(), by_arrays.q()
    for state in states:
        assert not np.isnan(actual.q[actual.row(state)]).all()
        np.testing.assert_array_equal(actual.q[actual.row(state)], expected.q[expected.row(state)])
        np.testing.assert_array_equal(actual.c[actual.row(state)], expected.c[expected.row(state)])


@pytest.mark.parametrize("rewards", [[-128, 127], [128, 0], [0.5, 1], [1e30, 256]])
def test_rewards_survive_downcasting(create_learner, rewards):
    learner = create_learner()
    learner.send_arrays(lengths=[2], states=[0, 1], actions=[0, 1], rewards=rewards)
    assert learner.episodes(1)["reward"].to_pylist() == rewards


def test_boolean_mask_becomes_legal_actions(create_learner):
    learner, mask = create_learner(actions=range(4, 7)), np.array([[True, False, True]])
    learner.send_arrays(lengths=[1], states=[0], actions=[6], rewards=[1], legal_actions=mask)
    assert learner.episodes(1)["legal_actions"].to_pylist() == [[4, 6]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": np.array([0, 9])}, "/states/1: 9 is not an integer from 0 to 2"),
        ({"actions": np.array([0.5, 1])}, "/actions/0: 0.5 is not"),
        ({"actions": None}, "/actions: is required, as the MDP has 2 actions"),
        ({"rewards": [1]}, "/rewards: expected 2 entries, one per step, got 1"),
        ({"rewards": ["1", "2"]}, "/rewards: expected one number"),
        ({"rewards": [0, np.nan]}, "row 2.*reward"),
        ({"lengths": [2, 0]}, "/lengths"),
        ({"truncated": [True], "final_states": [3]}, "/final_states/0: 3 is not"),
        ({"truncated": [True]}, "final state"),
        ({"legal_actions": [[0], [1, 5]]}, "/legal_actions/1: 5 is not"),
        ({"legal_actions": np.ones((2, 2), np.int8)}, "boolean mask"),
    ],
)
def test_invalid_arrays_are_rejected_with_pointer(create_learner, change, message):
    learner = create_learner()
    valid = {"lengths": [2], "states": [0, 1], "actions": [0, 1], "rewards": [0, 1]}
    with pytest.raises(InvalidInput, match=message):
        learner.send_arrays(**valid | change)
    assert learner.info().accepted == 0


def test_problem_responses_raise_matching_exceptions(client, create_learner):
    learner = create_learner()
    with pytest.raises(InvalidInput) as caught:
        learner.send([{"states": [0, 1], "actions": [0, 1], "rewards": [0, float("nan")]}])
    assert caught.value.pointer == "/episodes/0/rewards/1"
    with pytest.raises(InvalidInput) as caught:
        learner.upload(b"episode,state,action,reward\n1,9,0,1\n", "csv", ended=True)
    assert (caught.value.column, caught.value.row is None) == ("state", False)
    with pytest.raises(NotFound, match="nobody"):
        client.learner("nobody")
    with pytest.raises(Conflict):
        client.delete_mdp(learner.mdp_name)


@pytest.mark.parametrize("name", ["..", "a/policy", "a?x=1", "", "a\n"])
def test_name_cannot_select_another_route(client, name):
    with pytest.raises(InvalidInput, match="is not a name"):
        client.delete_mdp(name)


def test_idempotency_key_deduplicates_and_receipts_survive_pruning(create_learner):
    learner, log = create_learner(), b"episode,state,action,reward\n1,0,0,1\n"
    for key in "a", "a", "b":
        learner.upload(log, "csv", ended=True, key=key, tag=key)
    assert learner.wait().episodes == 2
    assert learner.prune(1).pruned_through == 1
    assert [receipt.tag for receipt in learner.receipts(newest_first=True)] == ["b", "a"]
    assert learner.receipt(1).status == "applied"


def test_paginated_table_is_read_completely(create_learner):
    learner = create_learner(states=600, actions=200)
    learner.send([{"states": [0, 599], "actions": [1, 199], "rewards": [1, 2]}])
    policy = learner.policy()
    assert (policy.probabilities.shape, len(policy.actions)) == ((600, 200), 200)
    assert (policy[0], policy[599]) == (1, 199)


def test_saved_policy_survives_learner_deletion_and_can_be_evaluated(client, create_learner):
    learner = create_learner(states=1)
    learner.send([{"states": [0], "actions": [1], "rewards": [2]}])
    policy = learner.policy()
    learner.save_policy(learner.name)
    learner.delete()
    assert learner.name not in [item.name for item in client.learners()]
    assert learner.name in [item.name for item in client.saved_policies()]
    saved = client.saved_policy(learner.name)
    assert (saved.act([0]).actions, saved.table().values.tolist()) == ([1], [2])

    for index, target in enumerate([policy, saved]):
        evaluator = client.create_learner(
            f"{learner.name}-{index}",
            mdp=learner.mdp_name,
            algorithm="off_policy_prediction",
            target_policy=target,
        )
        step = {"states": [0], "behavior_probabilities": [0.5]}
        evaluator.send([step | {"actions": [action], "rewards": [5 * action]} for action in (0, 1)])
        assert evaluator.values().values.tolist() == [5]
        evaluator.delete()
    saved.delete()
    client.delete_mdp(learner.mdp_name)
    assert learner.mdp_name not in [mdp.name for mdp in client.mdps()]


def test_handle_follows_recreated_learner(client, create_learner):
    learner = create_learner()
    for _ in range(2):
        learner.send([{"states": [0], "actions": [1], "rewards": [1]}])
    client.learner(learner.name).delete()
    client.create_mdp(f"{learner.name}-2", states=["new"], actions=2, gamma=1)
    client.create_learner(learner.name, mdp=f"{learner.name}-2", algorithm="mc_basic")
    assert learner.policy()["new"] is None
    assert learner.algorithm == "mc_basic"


def test_skip_rejects_applied_batch(create_learner):
    learner = create_learner()
    learner.send([{"states": [0], "actions": [1], "rewards": [1]}], wait=60)
    assert learner.retry(1).status == "applied"
    with pytest.raises(Conflict):
        learner.skip(1)


def test_choices_report_settled_states(create_learner):
    learner = create_learner()
    rewards = {(0, 0): [0, 1], (0, 1): [8, 9], (1, 0): [0, 9], (1, 1): [1, 9]}
    learner.send(
        {"states": [state], "actions": [action], "rewards": [reward]}
        for (state, action), samples in rewards.items()
        for reward in samples * 20
    )
    choices = learner.choices()
    assert (choices.greedy, choices.baseline) == ([1, 1, None], None)
    assert choices.settled.tolist() == [True, False, False]
    assert choices.rivals[:2].tolist() == [[False, False], [True, False]]

    log = learner.log()
    assert (log.accepted, log.usual[0].max_reward, log.odd) == (1, 9, [])
