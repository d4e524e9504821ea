"""The contents of a release's test database: every algorithm, row type and blob type."""

import random
from typing import get_args

from monteq.schemas.learners import Estimator
from tests.support.api import Learner, expect_success, make_episode

LABELS = "é", "=1+1", "007"
TRANSITIONS = {
    "states": [0, 0, 1, 1, 2, 2],
    "actions": [0, 1] * 3,
    "probabilities": [1] * 6,
    "next_states": [1, 2, 2, 0, 0, 1],
    "rewards": [0, 1, 2, 3, 4, 5],
    "terminated": [False] * 5 + [True],
}
BINNED_STATE_SPACE = {
    "dimensions": [
        {"name": "wear", "low": 0, "high": 1, "bins": 3},
        {"name": "shift", "labels": ["day", "night"]},
    ]
}
NONUNIFORM_POLICY = {"probabilities": [[0.3, 0.7], [0.5, 0.5], [0.9, 0.1]]}
# By name: the algorithm and its settings. All learn on the MDP "known".
LEARNERS = {
    "prediction": ("mc_prediction", {}),
    "stepped": ("mc_prediction", {"visits": "every", "step_size": 0.1}),
    "basic": ("mc_basic", {}),
    "starts": ("mc_exploring_starts", {"initial_policy": {"greedy": [1, 0, 1]}}),
    "soft": ("mc_epsilon_greedy", {"epsilon_decay": 50, "recency": 1, "truncation": "terminal"}),
    "off": ("off_policy_control", {}),
    "scorer": ("off_policy_prediction", {"target_policy": {"policy": "pinned"}}),
    "model": ("empirical_model", {"initial_policy": NONUNIFORM_POLICY}),
    "model-scorer": ("empirical_model", {"target_policy": NONUNIFORM_POLICY}),
} | {
    estimator: (
        "off_policy_prediction",
        {"estimator": estimator, "target_policy": NONUNIFORM_POLICY},
    )
    for estimator in get_args(Estimator)
}

_rng = random.Random(0)


def _generate_episode(steps, states=(0, 1, 2), **fields):
    visited, actions = _rng.choices(states, k=steps + 1), _rng.choices((0, 1), k=steps)
    rewards = _rng.choices((-1, 0.25, 3), k=steps)
    return make_episode(
        visited, actions, rewards, [0.5] * steps, truncated=steps % 2 == 1, **fields
    )


def _generate_episodes(count, states=(0, 1, 2)):
    return [_generate_episode(1 + index % 4, states) for index in range(count)]


def _generate_timed_episodes(count):
    """Generate episodes for BINNED_STATE_SPACE. Every fifth continues an earlier episode."""
    readings = [[round(_rng.random(), 3), shift] for shift in ("day", "night") * 10]
    return [
        _generate_episode(
            steps := 1 + index % 4,
            readings,
            durations=_rng.choices((0.5, 1, 4), k=steps),
            continued=index % 5 == 4,
        )
        for index in range(count)
    ]


def generate_extra_batch(mdp):
    if mdp in ("measured", "endless"):
        return _generate_timed_episodes(12)
    return _generate_episodes(12, (*LABELS, "new") if mdp == "open" else (0, 1, 2))


def populate_database(api):
    """Return the paths to record, other than the learners' statuses, receipts and tables."""

    def create_learner(name, mdp, algorithm, **settings):
        expect_success(api.try_create_learner(mdp, algorithm, name=name, **settings))
        return Learner(api.http, name)

    def save_policy(name, learner):
        expect_success(api.http.post("/v1/policies", json={"name": name, "learner": learner}))

    api.create_mdp(3, 2, 0.9, name="known", transitions=TRANSITIONS)
    api.create_mdp({"open": True}, 2, name="open")
    control = create_learner("control", "known", "mc_control")
    control.post([_generate_episode(2100), *_generate_episodes(8)], key="first", tag="long")
    control.post(_generate_episodes(200))
    save_policy("pinned", "control")
    for name, (algorithm, settings) in LEARNERS.items():
        learner = create_learner(name, "known", algorithm, **settings)
        learner.post(_generate_episodes(120))
        learner.post(_generate_episodes(40))
    save_policy("modelled", "model")
    replay = {"learner": "control", "share": [0, 0.8]}
    create_learner("replayed", "known", "empirical_model", replay=replay).post(
        [_generate_episode(9)]
    )
    # Data leakage: this learner evaluates a policy on its own training episodes.
    leaking_settings = {"target_policy": {"policy": "pinned"}, "replay": {"learner": "control"}}
    create_learner("flattered", "known", "off_policy_prediction", **leaking_settings).post(
        [_generate_episode(2)]
    )

    # Enough commits for the deltas to be compacted into a snapshot.
    for name, algorithm in ("folded", "mc_epsilon_greedy"), ("folded-model", "empirical_model"):
        compacted = create_learner(name, "open", algorithm)
        for _ in range(520):
            compacted.post([_generate_episode(2, LABELS, legal_actions=[[0, 1]] * 2)])
        expect_success(api.http.post(f"{compacted.path}/prune", json={"through": 519}))
    create_learner("open-control", "open", "mc_control").post(_generate_episodes(60, LABELS))
    save_policy("labelled", "folded")

    api.create_mdp(
        BINNED_STATE_SPACE,
        2,
        0.9,
        name="measured",
        display={"actions": {"labels": ["run", "swap"]}},
    )
    api.create_mdp(BINNED_STATE_SPACE, 2, None, name="endless", objective="average_reward")
    create_learner("timed", "measured", "mc_epsilon_greedy").post(_generate_timed_episodes(60))
    create_learner("rate", "endless", None, replay={"learner": "timed"}).post(
        _generate_timed_episodes(30)
    )
    save_policy("binned", "rate")
    create_learner("careful", "known", None, baseline=NONUNIFORM_POLICY, half_life_steps=500).post(
        _generate_episodes(120)
    )
    stepping = create_learner("stepping", "known", None)
    trail = expect_success(api.http.post(f"{stepping.path}/step", json={"state": 0}))["trail"]
    last_step = {"trail": trail, "reward": 1, "state": 1, "terminated": True}
    expect_success(api.http.post(f"{stepping.path}/step", json=last_step))
    api.create_mdp(200, 2, 0.9, name="wide")
    create_learner("pieces", "wide", "mc_epsilon_greedy").post(_generate_episodes(150, range(200)))
    # A policy whose source learner is deleted, and a learner that replayed the source's episodes.
    source = create_learner("teacher", "known", "mc_epsilon_greedy")
    source.post(_generate_episodes(10))
    save_policy("orphan", "teacher")
    orphan = {"target_policy": {"policy": "orphan"}, "replay": {"learner": "teacher"}}
    create_learner("orphan-scorer", "known", "off_policy_prediction", **orphan)
    assert api.http.delete(source.path).is_success
    return [
        "/v1/learners/control/batches/1/episodes",
        "/v1/learners/replayed/batches/2/episodes",
        "/v1/learners/folded/batches/520/episodes",
        "/v1/learners/timed/batches/1/episodes",
        *(f"/v1/mdps/{name}" for name in ("known", "open", "measured", "endless")),
        "/v1/mdps/known/solution",
        *(f"/v1/policies/{name}" for name in ("pinned", "modelled", "labelled", "binned")),
    ]


def create_backlog(http):
    """Post batches that stay unapplied. No worker may be running."""
    for name in "soft", "model", "control":
        assert (
            expect_success(Learner(http, name).try_post(_generate_episodes(10), key="waiting"))[
                "status"
            ]
            != "applied"
        )
