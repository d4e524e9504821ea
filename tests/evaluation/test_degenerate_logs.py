"""For any log and learner, each estimate lies within its interval or is null with a reason."""

import random

import pytest

from monteq.schemas.algorithms import TABULAR_ALGORITHMS
from tests.support.api import expect_success, make_episode, make_unique_name
from tests.support.random_logs import generate_episodes, generate_policy

LABELS = list("abcd")


def generate_degenerate_batch(rng, scale, offset, needs_probabilities, is_open):
    batch = generate_episodes(
        rng,
        rng.choice([1, 3, 150]),
        max_length=rng.choice([1, 7]),
        truncated=rng.choice([0, 0.05, 1]),
        legal_actions_probability=rng.choice([0, 0, 0.5]),
    )
    has_durations, continued_probability = rng.random() < 0.3, rng.choice([0, 0, 0.3, 1])
    probability_choices = rng.choice([[1 / 3], [1 / 3], [1, 1e-300], None])
    for episode in batch:
        episode["rewards"] = [offset + scale * reward for reward in episode["rewards"]]
        episode["continued"] = rng.random() < continued_probability
        if has_durations:
            episode["durations"] = [rng.choice([0, 0.5, 40]) for _ in episode["rewards"]]
        if probability_choices:
            episode["behavior_probabilities"] = [
                rng.choice(probability_choices) for _ in episode["rewards"]
            ]
        elif not needs_probabilities:
            del episode["behavior_probabilities"]
        if is_open:
            episode["states"] = [LABELS[state] for state in episode["states"]]
    return batch


def assert_estimates_within_intervals(result):
    for name, prefix in (
        ("value", ""),
        ("difference", "difference_"),
        ("reward_rate", "reward_rate_"),
    ):
        lower, upper = result.get(f"{prefix}lower"), result.get(f"{prefix}upper")
        if lower is not None:
            tolerance = 1e-9 * abs(result[name])
            assert lower - tolerance <= result[name] <= upper + tolerance, result


@pytest.mark.parametrize("seed", range(25))
def test_any_log_can_be_evaluated_and_compared(sqlite_api, sqlite_server, seed):
    rng, output_offset = random.Random(seed), len(sqlite_server.output)
    algorithm = rng.choice([*TABULAR_ALGORITHMS, *["empirical_model", "off_policy_prediction"] * 3])
    traits, is_open = TABULAR_ALGORITHMS[algorithm], rng.random() < 0.3

    def make_policy():
        return generate_policy(rng) | ({"states": LABELS} if is_open else {})

    gamma = rng.choice([0, 0.9, 1, *[None] * traits.supports_average_reward])
    spec = {"objective": "average_reward"} if gamma is None else {"gamma": gamma}
    spec |= {"states": {"open": True} if is_open else {"size": 4}, "actions": {"size": 3}}
    mdp = expect_success(
        sqlite_api.http.post("/v1/mdps", json=spec | {"name": make_unique_name("odd")})
    )["name"]
    settings = {"truncation": rng.choice(["bootstrap", "bootstrap", "terminal"])}
    if algorithm == "off_policy_prediction":
        settings["target_policy"] = make_policy()
    elif algorithm == "empirical_model":
        settings[rng.choice(["target_policy", "target_policy", "baseline"])] = make_policy()
    learner = sqlite_api.create_learner(mdp, algorithm, **settings)
    scale, offset = rng.choice([(1, 0), (1, 0), (0, 1), (1, 1e9), (1e99, 0), (1e-99, 0)])
    for _ in range(rng.randint(1, 3)):
        learner.post(
            generate_degenerate_batch(rng, scale, offset, traits.needs_probabilities, is_open)
        )

    candidates = {"given": make_policy(), "best": {"learned": True}}
    comparison = expect_success(
        sqlite_api.http.post(f"{learner.path}/compare", json={"candidates": candidates})
    )
    for result in comparison["logged"], *comparison["candidates"], *comparison["pairs"]:
        assert_estimates_within_intervals(result)
    for score in comparison["candidates"]:
        assert score["lower"] is not None or score["reason"] or comparison["warnings"], comparison
    if learner.get()["evaluates"]:
        score = learner.get("evaluation")
        assert_estimates_within_intervals(score)
        assert score["lower"] is not None or score["reason"], score
        learner.get_tables()
    assert "Warning" not in sqlite_server.output[output_offset:], sqlite_server.output[
        output_offset:
    ]


@pytest.mark.parametrize("states", [2, 200])  # few are solved densely, and many sparsely
@pytest.mark.parametrize(
    "objective", [{"gamma": 1}, {"gamma": None, "objective": "average_reward"}]
)
def test_exit_probability_below_float_precision_gives_reason(sqlite_api, states, objective):
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(states, **objective), "empirical_model"
    )
    stay_then_leave = [
        make_episode([state, state, (state + 1) % states], [0, 1], [1, 0])
        for state in range(states)
    ]
    learner.post(
        3 * [episode | {"truncated": episode["states"][0] > 0} for episode in stay_then_leave]
    )
    candidates = {"softmax": {"probabilities": [[1, 1e-20]] * states}}
    comparison = expect_success(
        sqlite_api.http.post(f"{learner.path}/compare", json={"candidates": candidates})
    )
    assert comparison["candidates"][0]["value"] is None
    assert "loop for ever" in comparison["candidates"][0]["reason"]


def test_comparison_on_one_episode_has_reason_instead_of_interval(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(1, 1), "empirical_model")
    learner.post([make_episode([0] * 20, [0] * 20, [0, 1] * 10)])
    candidates = {"only": {"greedy": [0]}}
    comparison = expect_success(
        sqlite_api.http.post(f"{learner.path}/compare", json={"candidates": candidates})
    )
    (score,) = comparison["candidates"]
    assert (score["value"], score["lower"]) == (pytest.approx(10), None)
    assert score["reason"] == "an error bar needs two episodes"
