"""Learners created by replaying another learner's log."""

import pytest

from tests.support.api import expect_problem, expect_success, make_episode

EPISODE_COUNT = 300


@pytest.fixture
def indexed_log(api):
    """An MDP, and a log of three batches in which episode n is the only visit to state n."""
    mdp = api.create_mdp(EPISODE_COUNT, 1)
    source = api.create_learner(mdp, "mc_prediction")
    for batch in range(100), range(100, 101), range(101, EPISODE_COUNT):
        source.post([make_episode([index], [0], [1]) for index in batch])
    return mdp, source


def create_replay(api, mdp, source, **replay):
    return api.create_learner(mdp, "mc_prediction", replay={"learner": source.name} | replay)


def get_episode_indices(learner):
    visits = learner.get("values")["visits"]
    assert max(visits) <= 1
    return {index for index, count in enumerate(visits) if count}


def test_shares_partition_log_in_proportion(api, indexed_log):
    shares = [0, 0.2], [0.2, 0.7], [0.7, 1]
    partitions = [
        get_episode_indices(create_replay(api, *indexed_log, share=share)) for share in shares
    ]
    assert sorted(index for partition in partitions for index in partition) == list(
        range(EPISODE_COUNT)
    )
    assert [len(partition) / EPISODE_COUNT for partition in partitions] == pytest.approx(
        [0.2, 0.5, 0.3], abs=0.08
    )


def test_share_is_independent_of_exclusions_and_batching(api, indexed_log):
    mdp, source = indexed_log
    half = get_episode_indices(create_replay(api, mdp, source, share=[0, 0.5]))
    without_first_batch = get_episode_indices(
        create_replay(api, mdp, source, share=[0, 0.5], exclude=[[1, 1]])
    )
    assert without_first_batch == {index for index in half if index >= 100}

    single_batch_source = api.create_learner(mdp, "mc_prediction")
    single_batch_source.post([make_episode([index], [0], [1]) for index in range(EPISODE_COUNT)])
    assert get_episode_indices(create_replay(api, mdp, single_batch_source, share=[0, 0.5])) == half


def test_nested_share_partitions_outer_share(api, indexed_log):
    mdp, source = indexed_log
    outer = create_replay(api, mdp, source, share=[0.1, 0.7])
    first, second = (
        get_episode_indices(create_replay(api, mdp, outer, share=share))
        for share in ([0, 0.5], [0.5, 1])
    )
    assert (first | second, first & second) == (get_episode_indices(outer), set())
    assert first == get_episode_indices(create_replay(api, mdp, source, share=[0.1, 0.4]))


def test_identical_episodes_are_split_between_shares(api):
    mdp = api.create_mdp(1, 1)
    source = api.create_learner(mdp, "mc_prediction")
    source.post([make_episode([0], [0], [1])] * 400)
    assert 170 < create_replay(api, mdp, source, share=[0, 0.5]).get()["episodes"] < 230


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ([[2, 2]], set(range(EPISODE_COUNT)) - {100}),
        ([[3, 99], [0, 1]], {100}),
        ([[1, 2], [1, 1], [7, 9]], set(range(101, EPISODE_COUNT))),
        ([[1, 3]], set()),
    ],
)
def test_excluded_ranges_may_overlap_or_exceed_log(sqlite_api, exclude, expected):
    mdp = sqlite_api.create_mdp(EPISODE_COUNT, 1)
    source = sqlite_api.create_learner(mdp, "mc_prediction")
    for batch in range(100), range(100, 101), range(101, EPISODE_COUNT):
        source.post([make_episode([index], [0], [1]) for index in batch])
    assert get_episode_indices(create_replay(sqlite_api, mdp, source, exclude=exclude)) == expected


def test_replay_accepts_other_gamma_and_algorithm(api):
    mdp = api.create_mdp(2, 2)
    source = api.create_learner(mdp)
    source.post(
        [make_episode([0, 1], [0, 1], [1, 8], [0.5, 0.5]), make_episode([0], [1], [2], [0.5])]
    )
    assert create_replay(api, mdp, source).get("values")["values"] == [5.5, 8]
    settings = {"gamma": 0.5, "target_policy": {"greedy": [0, 1]}}
    other = api.create_learner(
        mdp, "off_policy_prediction", replay={"learner": source.name}, **settings
    )
    assert other.get("values")["values"] == [5, 8]


def test_replay_copies_log_and_survives_source_deletion(api, indexed_log):
    mdp, source = indexed_log
    spec = {"name": f"{source.name}-copy", "mdp": mdp, "algorithm": "mc_prediction"}
    spec["replay"] = {"learner": source.name}
    assert api.http.post("/v1/learners", json=spec).status_code == 201
    replayed = type(source)(api.http, spec["name"])
    source.post([make_episode([0], [0], [99])])
    api.http.delete(source.path)
    assert api.http.post("/v1/learners", json=spec).status_code == 200
    assert create_replay(api, mdp, replayed).get("values")["values"] == [1] * EPISODE_COUNT


def test_replay_lists_only_open_states_of_replayed_episodes(api):
    mdp = api.create_mdp({"open": True}, 1, gamma=0.5)
    source = api.create_learner(mdp, "mc_prediction")
    source.post([make_episode(["gone"], [0], [0])])
    source.post(
        [
            make_episode([f"s{index}", f"t{index}"], [0], [index], truncated=True)
            for index in range(40)
        ]
    )
    half = create_replay(api, mdp, source, exclude=[[1, 1]], share=[0, 0.5]).get("values")
    indices = [int(value) for value in half["values"] if value is not None]
    assert 10 < len(indices) < 30
    assert half["states"] == [f"{prefix}{index}" for index in indices for prefix in "st"]


def test_replay_preserves_reported_legal_actions(api):
    mdp = api.create_mdp(1, 3)
    source = api.create_learner(mdp)
    source.post([make_episode([0], [1], [1], legal_actions=[[1, 2]])] * 20)
    partition = api.create_learner(
        mdp, epsilon=1, replay={"learner": source.name, "share": [0, 0.5]}
    )
    assert partition.get("policy", kind="behavior")["probabilities"] == [[0, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("incomplete_episode", "algorithm", "expected_detail"),
    [
        (make_episode([0], [0], [1]), "off_policy_control", "probabilit"),
        (make_episode([0], [0], [1], [1], truncated=True), "mc_prediction", "final state"),
    ],
)
def test_replay_error_names_batch_without_required_fields(
    api, incomplete_episode, algorithm, expected_detail
):
    mdp = api.create_mdp(1, 1)
    source = api.create_learner(mdp, "mc_prediction", truncation="terminal")
    source.post([make_episode([0], [0], [1], [1])])
    source.post([incomplete_episode])
    spec = {"name": f"{source.name}-new", "mdp": mdp, "algorithm": algorithm}
    error = expect_problem(
        api.http.post("/v1/learners", json=spec | {"replay": {"learner": source.name}})
    )
    assert error["pointer"] == "/replay"
    assert "batch 2" in error["detail"]
    assert expected_detail in error["detail"]

    replay = {"learner": source.name, "exclude": [[2, 2]]}
    assert api.http.post("/v1/learners", json=spec | {"replay": replay}).status_code == 201


def test_pruned_batches_must_be_excluded(api, indexed_log):
    mdp, source = indexed_log
    expect_success(api.http.post(f"{source.path}/prune", json={"through": 2}))
    replay = {"learner": source.name, "exclude": [[1, 1]]}
    assert "exclude [1, 2]" in expect_problem(api.try_create_learner(mdp, replay=replay))["detail"]
    assert get_episode_indices(create_replay(api, mdp, source, exclude=[[1, 2]])) == set(
        range(101, EPISODE_COUNT)
    )


@pytest.mark.parametrize(
    ("replay", "pointer"),
    [
        ({"learner": "nobody"}, "/replay/learner"),
        ({"share": [0.5, 0.5]}, "/replay/share"),
        ({"share": [0, 1.5]}, "/replay/share/1"),
        ({"exclude": [[1, 1], [3, 2]]}, "/replay/exclude/1"),
    ],
)
def test_invalid_replay_is_rejected_with_pointer(sqlite_api, replay, pointer):
    mdp = sqlite_api.create_mdp()
    replay = {"learner": sqlite_api.create_learner(mdp).name} | replay
    assert expect_problem(sqlite_api.try_create_learner(mdp, replay=replay))["pointer"] == pointer
