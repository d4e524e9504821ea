"""POST /compare and `monteq compare`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.learning import tasks
from benchmarks.synthetic_logs import Chain, sample_task_batch
from monteq.cli import app
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.evaluation.cross_fitting import EpisodeLog
from tests.evaluation.logs import (
    build_decision_arrays,
    create_learner_with_log,
    generate_maintenance_log,
    generate_mask_confounded_log,
    generate_time_confounded_log,
    generate_wrong_propensity_log,
    is_within_doubled_interval,
)
from tests.support.api import expect_problem, expect_success, make_episode, make_unique_name

CURE_RATES = np.array([[0.2, 0.7, 0.4], [0.8, 0.3, 0.3], [0.1, 0.2, 0.6], [0.5, 0.9, 0.2]])
LEARNED = {"learned": True}


def generate_treatment_log(rng, count, with_probabilities=True, cure_rates=CURE_RATES):
    states, actions = (rng.integers(size, size=count) for size in cure_rates.shape)
    cured = rng.random(count) < cure_rates[states, actions]
    return build_decision_arrays(
        actions, cured, 1 / cure_rates.shape[1] if with_probabilities else None, states
    )


def make_constant_policies(*actions):
    return {f"always {action}": {"greedy": [action]} for action in actions}


def assert_intervals_cover(score, true_value, true_logged_value):
    assert is_within_doubled_interval(true_value, score.lower, score.upper), score
    assert is_within_doubled_interval(
        true_value - true_logged_value, score.difference_lower, score.difference_upper
    ), score


@pytest.mark.parametrize(
    ("with_probabilities", "estimator"), [(True, "doubly_robust"), (False, "model")]
)
def test_compare_ranks_candidates_against_logged_policy_and_pairwise(
    client, with_probabilities, estimator
):
    learner = create_learner_with_log(
        client, generate_treatment_log(np.random.default_rng(0), 6000, with_probabilities), (4, 3)
    )
    worst, uniform = (
        {"greedy": CURE_RATES.argmin(axis=1)},
        {"probabilities": np.full((4, 3), 1 / 3)},
    )
    comparison = learner.compare({"worst": worst, "best": LEARNED, "even": uniform})
    assert (comparison.version, comparison.episodes, comparison.warnings) == (1, 6000, [])
    assert is_within_doubled_interval(
        CURE_RATES.mean(), comparison.logged.lower, comparison.logged.upper
    )
    true_values = CURE_RATES.min(axis=1).mean(), CURE_RATES.max(axis=1).mean(), CURE_RATES.mean()
    for score, true_value in zip(comparison.candidates, true_values, strict=True):
        assert_intervals_cover(score, true_value, CURE_RATES.mean())
        assert score.difference == pytest.approx(score.value - comparison.logged.value)
        assert (score.estimator, score.upper - score.lower < 0.08) == (estimator, True)
    assert [score.verdict for score in comparison.candidates[:2]] == ["worse", "better"]
    assert [(pair.first, pair.second, pair.verdict) for pair in comparison.pairs] == [
        ("worst", "best", "worse"),
        ("worst", "even", "worse"),
        ("best", "even", "better"),
    ]


@pytest.mark.parametrize("with_probabilities", [True, False])
def test_learned_candidate_has_no_maximization_bias_on_noise(client, with_probabilities):
    constant_rates = np.full((40, 5), 0.3)
    log = generate_treatment_log(np.random.default_rng(0), 8000, with_probabilities, constant_rates)
    learner = create_learner_with_log(
        client, log, constant_rates.shape, algorithm="mc_exploring_starts"
    )
    assert learner.values().values.mean() > 0.36
    (score,) = learner.compare().candidates
    assert score.name == "learned"
    assert_intervals_cover(score, 0.3, 0.3)
    assert score.upper - score.lower < 0.09


def test_undecided_candidate_reports_episodes_needed(client):
    actions = np.arange(400) % 2
    rewards = np.resize([1, 1, 0, 0], 400) + 0.04 * actions
    (score,) = (
        create_learner_with_log(client, build_decision_arrays(actions, rewards), (1, 2))
        .compare(make_constant_policies(1))
        .candidates
    )
    assert (score.verdict, score.difference) == ("undecided", pytest.approx(0.02))
    # The per-episode standard deviation is 0.5, so 80% power needs (2.8 · 0.5 / 0.02)² episodes.
    assert 4900 <= score.episodes_needed <= 7500


def test_model_estimator_detects_gain_on_long_episodes(client):
    task = replace(tasks.load_task("FrozenLake8x8-v1"), time_limit=1000)
    uniform = task.build_uniform_policy()
    learner = create_learner_with_log(client, None, uniform.shape, task.gamma)
    learner.send_batch(sample_task_batch(task, uniform, 60_000, np.random.default_rng(0)))
    (score,) = learner.compare().candidates
    assert (score.verdict, score.estimator) == ("better", "model")
    assert score.lower < 0.415  # the best policy's value


def test_importance_ratios_detect_non_markov_state(client):
    chain, learner = Chain(4, "final"), create_learner_with_log(client, None, (4, 2), 0.95)
    learner.send_batch(chain.sample_batch(10_000, np.random.default_rng(0)))
    (score,) = learner.compare({"ones": {"greedy": [1] * 4}}).candidates
    assert_intervals_cover(
        score, chain.compute_state_values(1.0)[0], chain.compute_state_values(0.5)[0]
    )
    assert (score.estimator, "disagree" in score.reason) == ("doubly_robust", True)


def test_reweighted_model_corrects_behavior_drift_in_long_episodes(client):
    log = generate_time_confounded_log(np.random.default_rng(0), 40_000) | {
        "lengths": np.full(400, 100)
    }
    log["states"] = np.arange(40_000) % 100
    learner = create_learner_with_log(client, log, (100, 2), algorithm="mc_prediction")
    (score,) = learner.compare({"b": {"greedy": [1] * 100}}).candidates
    assert_intervals_cover(score, 45, 40)
    assert (score.estimator, score.verdict) == ("reweighted_model", "better")


def test_behavior_drift_selects_doubly_robust_and_reports_disagreement(client):
    learner = create_learner_with_log(
        client, generate_time_confounded_log(np.random.default_rng(0)), (1, 2)
    )
    comparison = learner.compare(make_constant_policies(0, 1))
    for score, true_value in zip(comparison.candidates, (0.35, 0.45), strict=True):
        assert_intervals_cover(score, true_value, 0.4)
        assert (score.estimator, "disagree" in score.reason) == ("doubly_robust", True)
    assert comparison.pairs[0].verdict == "worse"


@pytest.mark.parametrize("with_probabilities", [True, False])
def test_confounded_action_masks_cause_no_spurious_gain(client, with_probabilities):
    log = generate_mask_confounded_log(np.random.default_rng(0))
    if not with_probabilities:
        del log["behavior_probabilities"]
    for score in (
        create_learner_with_log(client, log, (1, 3))
        .compare(make_constant_policies(0, 2) | {"best": LEARNED})
        .candidates
    ):
        assert_intervals_cover(score, 0.5, 0.5)
        assert abs(score.difference) < 0.04


@pytest.mark.parametrize("with_probabilities", [True, False])
def test_learned_candidate_takes_best_legal_action_under_many_masks(client, with_probabilities):
    rng, count = np.random.default_rng(0), 6000
    masks = rng.permuted(np.tile(np.arange(8), (count, 1)), axis=1)[:, :3].tolist()
    actions = [mask[0] for mask in masks]
    log = build_decision_arrays(
        actions, actions, 1 / 3 if with_probabilities else None, legal_actions=masks
    )
    learner = create_learner_with_log(client, log, (1, 8), algorithm="mc_exploring_starts")
    (score,) = learner.compare().candidates
    assert_intervals_cover(score, 5.75, 3.5)  # the mean of the largest of three
    assert score.verdict == "better"


def test_invalid_propensities_are_reported_and_ignored(client):
    learner = create_learner_with_log(
        client, generate_wrong_propensity_log(np.random.default_rng(0)), (1, 2)
    )
    comparison = learner.compare({"even": {"probabilities": [[0.5, 0.5]]}})
    assert "impossible" in comparison.warnings[0]
    assert comparison.candidates[0].estimator == "model"
    assert_intervals_cover(comparison.candidates[0], 0.5, 0.74)


def test_compare_handles_adaptively_collected_log(client):
    rng, learner = np.random.default_rng(0), create_learner_with_log(client, None, (4, 3))
    for _ in range(12):
        states = rng.integers(4, size=300)
        sampled = learner.act(states, "behavior", seed=int(rng.integers(2**31)))
        cured = rng.random(300) < CURE_RATES[states, sampled.actions]
        learner.send_arrays(
            **build_decision_arrays(sampled.actions, cured, sampled.probabilities, states)
        )
    comparison = learner.compare({"first": {"greedy": [0] * 4}, "best": LEARNED})
    first, best = comparison.candidates
    assert is_within_doubled_interval(CURE_RATES[:, 0].mean(), first.lower, first.upper)
    assert is_within_doubled_interval(CURE_RATES.max(axis=1).mean(), best.lower, best.upper)
    assert (first.verdict, comparison.warnings) == ("worse", [])


def test_continuing_episode_is_scored_by_reward_rate(client):
    learner = create_learner_with_log(
        client, generate_maintenance_log(np.random.default_rng(0)), (2, 2), gamma=None
    )
    comparison = learner.compare({"overhaul": {"greedy": [0, 0]}, "swap": {"greedy": [0, 1]}})
    for score, true_value in zip(comparison.candidates, (180 / 32, 140 / 21), strict=True):
        assert_intervals_cover(score, true_value, 160 / 26.5)
    assert [score.verdict for score in comparison.candidates] == ["worse", "better"]


def test_logged_policy_is_bootstrapped_like_candidates(client):
    task = replace(tasks.load_task("machine"), time_limit=5)
    uniform = task.build_uniform_policy()
    learner = create_learner_with_log(client, None, uniform.shape, task.gamma)
    learner.send_batch(sample_task_batch(task, uniform, 20_000, np.random.default_rng(0)))
    comparison = learner.compare({"same": {"probabilities": uniform}})
    assert is_within_doubled_interval(
        task.evaluate_policy(uniform), comparison.logged.lower, comparison.logged.upper
    )
    assert_intervals_cover(
        comparison.candidates[0], task.evaluate_policy(uniform), task.evaluate_policy(uniform)
    )


def test_unscorable_candidate_has_reason_and_null_estimates(api):
    learner, policy_name = (
        api.create_learner(api.create_mdp({"open": True}, 3), "mc_exploring_starts"),
        make_unique_name("old"),
    )

    def post_compare(**candidates):
        return expect_success(
            api.http.post(f"{learner.path}/compare", json={"candidates": candidates})
        )

    assert "no episodes" in post_compare()["candidates"][0]["reason"]
    learner.post([make_episode(["a"], [step % 2], [step % 2 + step % 3]) for step in range(300)])
    expect_success(
        api.http.post("/v1/policies", json={"name": policy_name, "learner": learner.name})
    )
    comparison = post_compare(
        unseen={"states": ["a"], "greedy": [2]},
        saved={"policy": policy_name},
        table=learner.get("policy"),
        best=LEARNED,
    )
    *withheld, best = comparison["candidates"]
    for score, expected_reason in zip(
        withheld, ("leaves the data", "flatter", "flatter"), strict=True
    ):
        assert expected_reason in score["reason"]
        assert (score["value"], score["difference"], score["verdict"]) == (None, None, "undecided")
    assert (best["value"], best["verdict"]) == (pytest.approx(2, abs=0.02), "better")

    expect_success(api.http.post(f"{learner.path}/prune", json={}))
    assert "pruned" in post_compare()["warnings"][0]


@pytest.mark.parametrize(
    ("candidates", "pointer"),
    [
        ({"a/b": {"greedy": [7], "states": ["a"]}}, "/candidates/a~1b/greedy/0"),
        ({"short": {"greedy": [0], "states": ["b"]}}, "/candidates/short"),
        ({"both": {"learned": True, "policy": "old"}}, "/candidates/both"),
        ({"gone": {"policy": "gone"}}, "/candidates/gone/policy"),
        ({"neither": {"learned": False}}, "/candidates/neither"),
        (dict.fromkeys(map(str, range(21)), LEARNED), "/candidates"),
    ],
)
def test_invalid_candidate_is_rejected_with_pointer(sqlite_api, candidates, pointer):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp({"open": True}, 2))
    learner.post([make_episode(["a"], [0], [1])])
    response = sqlite_api.http.post(f"{learner.path}/compare", json={"candidates": candidates})
    assert expect_problem(response)["pointer"] == pointer


@pytest.mark.parametrize("rewards", [[1], [1, 1, 0, 0], [0] * 200])
def test_uninformative_log_gives_undecided_verdict(client, rewards):
    actions = np.arange(len(rewards)) * 2 // len(rewards)
    learner = create_learner_with_log(client, build_decision_arrays(actions, rewards, 0.5), (1, 2))
    for score in learner.compare(make_constant_policies(0) | {"best": LEARNED}).candidates:
        assert score.verdict == "undecided"
        assert score.lower is None or score.upper - score.lower > 0.9


def test_chunks_and_folds_are_independent_of_batch_grouping():
    steps, finals = np.arange(120, dtype=np.int32), np.array([FINAL_TERMINATED], np.int32)
    unit_duration_batch = Batch(np.array([0, 120]), steps, 0 * steps, 1.0 * steps, finals)
    log = EpisodeLog(
        lambda: [unit_duration_batch, replace(unit_duration_batch, durations=np.full(120, 2.0))],
        2,
        240,
        True,
    )
    ((batch, folds, _),), separate_batches = (
        log.iter_folded_batches(),
        list(log.iter_folded_batches(0)),
    )
    assert batch.offsets.tolist() == [0, 50, 100, 120, 170, 220, 240]
    assert batch.finals.tolist() == [50, 100, FINAL_TERMINATED] * 2
    assert batch.continued.tolist() == [False, True, True] * 2
    assert batch.durations.tolist() == [1] * 120 + [2] * 120
    assert folds.tolist() == [
        fold for folded_batch in separate_batches for fold in folded_batch.folds
    ]


def test_compare_command_accepts_saved_policies_and_files(client, sqlite_server, tmp_path):
    rng, policy_name, file = (
        np.random.default_rng(0),
        make_unique_name("rule"),
        tmp_path / "rule.json",
    )
    source_learner = create_learner_with_log(
        client, generate_treatment_log(rng, 3000, cure_rates=1 - CURE_RATES), (4, 3)
    )
    source_learner.save_policy(policy_name).export(file)
    learner = create_learner_with_log(client, generate_treatment_log(rng, 3000), (4, 3))
    learner.wait()

    def run_compare(*arguments):
        command = ["compare", learner.name, *arguments, "--url", sqlite_server.url]
        return CliRunner().invoke(app, command)

    lines = run_compare().output.splitlines()
    assert lines[0] == "Reward per episode, from a log of 3,000 episodes:"
    assert " ".join(lines[2].split()) == "policy value 95% interval gain 95% interval verdict"
    assert lines[-1] == "learned is better than the logged policy."
    by_name, by_file = json.loads(run_compare(policy_name, str(file), "--json").output)[
        "candidates"
    ]
    assert by_name | {"name": str(file)} == by_file
    assert by_name["verdict"] == "worse"
    assert "neither a file nor a saved policy" in str(run_compare("no/such.json").exception)
