"""End-to-end workflows with replay and saved policies."""

import numpy as np
import pytest

from tests.support.api import expect_problem, expect_success, make_episode, make_unique_name

CURE_RATES = np.array([[0.2, 0.7, 0.4], [0.8, 0.3, 0.3], [0.1, 0.2, 0.6], [0.5, 0.9, 0.2]])


def generate_treatment_episodes(rng, count):
    """Assign one of three treatments uniformly at random to each of four patient types."""
    states, actions = rng.integers(4, size=count), rng.integers(3, size=count)
    cured = rng.random(count) < CURE_RATES[states, actions]
    return [
        make_episode([state], [action], [int(reward)], [1 / 3])
        for state, action, reward in zip(states.tolist(), actions.tolist(), cured, strict=True)
    ]


def generate_random_walks(rng, scale=1.0):
    return [
        make_episode(
            rng.integers(4, size=length).tolist(),
            rng.integers(3, size=length).tolist(),
            (scale * rng.random(length)).tolist(),
        )
        for length in rng.integers(1, 8, size=20)
    ]


def test_replay_excluding_faulty_batches_matches_clean_learner(api):
    rng, mdp = np.random.default_rng(0), api.create_mdp(4, 3, gamma=0.9)
    corrupted, clean = (api.create_learner(mdp, "mc_control") for _ in range(2))
    for hour in range(9):
        is_faulty = hour in (3, 4, 7)
        episodes = generate_random_walks(rng, 1e6 if is_faulty else 1)
        corrupted.post(episodes, tag=f"hour-{hour}")
        if not is_faulty:
            clean.post(episodes)
    assert corrupted.get_tables() != clean.get_tables()

    faulty_sequences = [
        receipt["sequence"]
        for receipt in corrupted.get("batches")["batches"]
        if receipt["max_reward"] > 1
    ]
    assert faulty_sequences == [4, 5, 8]
    replay = {
        "learner": corrupted.name,
        "exclude": [[sequence, sequence] for sequence in faulty_sequences],
    }
    repaired = api.create_learner(mdp, "mc_control", replay=replay)
    assert repaired.get_tables() == clean.get_tables()
    assert repaired.get("history") == clean.get("history")
    tags = [receipt["tag"] for receipt in repaired.get("batches")["batches"]]
    assert tags == [f"hour-{hour}" for hour in (0, 1, 2, 5, 6, 8)]

    assert api.http.delete(corrupted.path).status_code == 204
    new_episodes = generate_random_walks(rng)
    assert repaired.post(new_episodes)["sequence"] == clean.post(new_episodes)["sequence"] == 7
    assert repaired.get_tables() == clean.get_tables()


def test_train_on_share_evaluate_on_holdout_and_save_policy(api):
    rng, mdp = np.random.default_rng(0), api.create_mdp(4, 3)
    source = api.create_learner(mdp, "mc_prediction")
    for _ in range(3):
        source.post(generate_treatment_episodes(rng, 1500))

    learner = api.create_learner(
        mdp, "mc_control", replay={"learner": source.name, "share": [0, 0.8]}
    )
    assert learner.get("evaluation")["value"] == pytest.approx(0.75, abs=0.05)
    name = make_unique_name("policy")
    expect_success(api.http.post("/v1/policies", json={"name": name, "learner": learner.name}))

    def evaluate_on_replay(**share):
        return api.create_learner(
            mdp,
            "off_policy_prediction",
            target_policy={"policy": name},
            replay={"learner": source.name} | share,
        ).get("evaluation")

    held_out = evaluate_on_replay(share=[0.8, 1])
    assert held_out["episodes"] + learner.get()["episodes"] == 4500
    assert held_out["reason"] is None
    best, logged = CURE_RATES.max(axis=1).mean(), CURE_RATES.mean()
    assert held_out["value"] == pytest.approx(best, abs=3 * held_out["standard_error"])
    error = held_out["difference_standard_error"]
    assert held_out["difference"] == pytest.approx(best - logged, abs=3 * error)
    assert held_out["difference"] > 5 * error

    for leaked in (
        evaluate_on_replay(share=[0, 0.8]),
        evaluate_on_replay(share=[0.79, 1]),
        evaluate_on_replay(),
    ):
        assert leaked["value"] is leaked["difference"] is None
        assert "learned from" in leaked["reason"]

    # The saved policy is unaffected by later batches and by the learner's deletion.
    learner.post([make_episode([state], [2], [1000]) for state in range(4)])
    assert learner.get("policy")["greedy"] == [2, 2, 2, 2]
    api.http.delete(learner.path)
    expect_problem(api.http.get(learner.path), 404)
    response = expect_success(
        api.http.post(f"/v1/policies/{name}/act", json={"states": [0, 1, 2, 3]})
    )
    assert response["actions"] == CURE_RATES.argmax(axis=1).tolist()
