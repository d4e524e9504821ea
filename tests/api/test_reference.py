"""Compare the HTTP API with the reference implementation, on random logs and settings."""

import random
from typing import get_args

import pytest

from monteq.schemas.learners import Estimator
from tests.support.random_logs import generate_episodes, generate_policy
from tests.support.reference import STATE_VALUE_KEY, ReferenceLearner

STATE_COUNT, ACTION_COUNT = 4, 3
ON_POLICY = ["mc_prediction", "mc_basic", "mc_exploring_starts", "mc_epsilon_greedy"]
METHODS = [(algorithm, None) for algorithm in [*ON_POLICY, "off_policy_control"]] + [
    ("off_policy_prediction", estimator) for estimator in get_args(Estimator)
]


def generate_settings(rng, algorithm, estimator, visits):
    settings = {
        "gamma": rng.choice([0, 0.5, 0.9, 0.9, 1, 1]),
        "visits": visits,
        "truncation": rng.choice(["bootstrap", "bootstrap", "terminal"]),
    }
    decay_options = [{}, {}, {"recency": rng.uniform(0.5, 5)}]
    if algorithm in ON_POLICY:
        decay_options.append({"step_size": rng.uniform(0.05, 0.9)})
    if algorithm in ("mc_epsilon_greedy", "off_policy_control"):
        settings |= {"epsilon": rng.random()} | rng.choice([{}, {"epsilon_decay": 5}])
    if estimator:
        settings |= {"estimator": estimator, "target_policy": generate_policy(rng)}
    return settings | rng.choice(decay_options)


def approximate_all(numbers):
    return [None if x is None else pytest.approx(x, rel=1e-9, abs=1e-9) for x in numbers]


def flatten_rows(rows):
    return [cell for row in rows for cell in row]


@pytest.mark.parametrize(("algorithm", "estimator"), METHODS)
@pytest.mark.parametrize("visits", ["first", "every", "initial"])
def test_estimates_match_reference_implementation(sqlite_api, algorithm, estimator, visits):
    rng = random.Random(f"{algorithm} {estimator} {visits}")
    mdp = sqlite_api.create_mdp(STATE_COUNT, ACTION_COUNT)
    cells = [(state, action) for state in range(STATE_COUNT) for action in range(ACTION_COUNT)]
    for _ in range(6):
        learner = sqlite_api.create_learner(
            mdp, algorithm, **generate_settings(rng, algorithm, estimator, visits)
        )
        settings = learner.get()
        reference = ReferenceLearner(STATE_COUNT, ACTION_COUNT, settings)
        mask_probability = rng.choice([0, 0.1])
        for _ in range(2):
            batch = generate_episodes(
                rng, rng.randint(1, 14), legal_actions_probability=mask_probability
            )
            for episode in batch if rng.random() < 0.4 else ():
                episode["durations"] = [rng.choice([0.25, 1, 3]) for _ in episode["rewards"]]
            learner.post(batch)
            reference.learn(batch)

        q, values = learner.get("q"), learner.get("values")
        assert flatten_rows(q["q"]) == approximate_all(map(reference.compute_mean, cells)), settings
        assert flatten_rows(q["visits"]) == [len(reference.samples[cell]) for cell in cells]
        assert values["values"] == approximate_all(
            map(reference.compute_state_value, range(STATE_COUNT))
        ), settings
        assert learner.get("policy")["greedy"] == list(
            map(reference.get_greedy_action, range(STATE_COUNT))
        )
        assert learner.get()["skipped_episodes"] == reference.skipped
        if "step_size" not in settings:
            assert flatten_rows(q["c"]) == approximate_all(
                sum(reference.compute_weights(cell)) or None for cell in cells
            )


@pytest.mark.parametrize("visits", ["first", "every"])
@pytest.mark.parametrize("recency", [0, 2])
def test_standard_errors_are_clustered_by_episode(sqlite_api, visits, recency):
    rng = random.Random(f"{visits} {recency}")
    mdp = sqlite_api.create_mdp(STATE_COUNT, ACTION_COUNT, gamma=0.9)
    learner = sqlite_api.create_learner(mdp, "mc_prediction", visits=visits, recency=recency)
    reference = ReferenceLearner(STATE_COUNT, ACTION_COUNT, learner.get())
    batch = generate_episodes(rng, 120, truncated=0)
    learner.post(batch)
    reference.learn(batch)

    pairs = [(state, action) for state in range(STATE_COUNT) for action in range(ACTION_COUNT)]
    assert flatten_rows(learner.get("q")["standard_errors"]) == approximate_all(
        map(reference.compute_standard_error, pairs)
    )
    errors = [
        reference.compute_standard_error((state, STATE_VALUE_KEY)) for state in range(STATE_COUNT)
    ]
    assert learner.get("values")["standard_errors"] == approximate_all(errors)
    evaluation = learner.get("evaluation")
    pooled = reference.compute_mean("pooled"), reference.compute_standard_error("pooled")
    assert [evaluation["value"], evaluation["standard_error"]] == approximate_all(pooled)
