"""Logs on which an evaluator can be confidently wrong. Both routes give the right value or none."""

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.learning.agents import InProcessAgent
from benchmarks.learning.runs import TrainingRun
from benchmarks.learning.tasks import TRIALS
from monteq.cli import app
from monteq.evaluation.learners import LearnerEvaluator
from tests.evaluation.logs import (
    build_decision_arrays,
    create_learner_with_log,
    evaluate_arrays,
    generate_maintenance_log,
    generate_time_confounded_log,
    is_within_doubled_interval,
    score_on_both_routes,
)
from tests.support.api import make_unique_name


def import_csv(client, server, path, columns, *options):
    rows = zip(*columns.values(), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
    name = make_unique_name("file")
    command = ["import", name, str(path), "--create", "--url", server.url, *options]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.output
    return client.learner(name)


def test_logged_value_under_improving_policy_is_mean_return():
    """Taxi is Markov and deterministic, but the mean of its behavior policies earns less."""
    trial = TRIALS["Taxi-v4"]
    run = TrainingRun(trial, InProcessAgent(trial.task), 0)
    run.run_until(2000)
    algorithm, batches = run.agent.algorithm, run.agent.batches
    result = LearnerEvaluator.from_batches(algorithm, batches).evaluate_own_policy()
    returns = [
        rewards @ trial.task.gamma ** np.arange(len(rewards))
        for batch in batches
        for rewards in np.split(batch.rewards, batch.offsets[1:-1])
    ]
    true_value = trial.task.evaluate_policy(
        trial.task.build_greedy_policy(run.get_greedy_actions())
    )
    assert result.logged_value == pytest.approx(np.mean(returns), abs=0.3)  # and truncated tails
    assert (result.verdict, result.reason) == ("better", None)
    assert is_within_doubled_interval(true_value, result.lower, result.upper)
    assert result.upper - result.lower < 0.4


@pytest.mark.parametrize("episode_count", [21, 120])
@pytest.mark.parametrize("state_count", [1, 200])
def test_fixed_length_episodes_give_logged_return(client, state_count, episode_count):
    rng, step_count = np.random.default_rng(0), 200 * episode_count
    log = {
        "lengths": [200] * episode_count,
        "states": rng.integers(state_count, size=step_count),
        "actions": rng.integers(2, size=step_count),
        "rewards": np.ones(step_count),
    }
    learner = create_learner_with_log(client, log, (state_count, 2), 0.99)
    evaluation = score_on_both_routes(learner)
    assert evaluation.logged_value == pytest.approx((1 - 0.99**200) / 0.01)
    # The state omits the time, so the model ends episodes at random and gives 66.9.
    assert (evaluation.value, evaluation.verdict) == (None, None)
    assert "does not reproduce the logged returns" in evaluation.reason
    assert (learner.values().values >= 1).all()


def test_model_misfit_selects_doubly_robust_if_probabilities_are_logged(client):
    log = build_decision_arrays([0, 1] * 3000, [1] * 6000, 0.5) | {"lengths": [100] * 60}
    evaluation = score_on_both_routes(
        create_learner_with_log(client, log, (1, 2), 0.98, target=[0.5, 0.5]), [[0.5, 0.5]]
    )
    assert evaluation.value == pytest.approx((1 - 0.98**100) / 0.02, abs=0.5)


def test_segments_of_one_episode_are_joined_for_logged_value(client):
    is_continued = np.arange(400) % 10 > 0
    log = build_decision_arrays([0] * 8000, [1] * 8000) | {
        "lengths": [20] * 400,
        "continued": is_continued,
        "truncated": np.roll(is_continued, -1),
        "final_states": [0] * 400,
    }
    evaluation = score_on_both_routes(create_learner_with_log(client, log, (1, 1), 0.99))
    assert evaluation.logged_value == pytest.approx((1 - 0.99**200) / 0.01)


def test_goal_without_end_flag_is_named(client, sqlite_server, tmp_path):
    states = ["start", "middle"] * 500
    columns = {
        "state": states,
        "action": ["go"] * 1000,
        "reward": [0, 100] * 500,
        "next_state": ["middle", "goal"] * 500,
    }
    options = "--rows", "transitions", "--gamma", "0.95"
    learner = import_csv(client, sqlite_server, tmp_path / "log.csv", columns, *options)
    evaluation, values = score_on_both_routes(learner), learner.values()
    assert evaluation.value is evaluation.logged_value is None
    assert np.isnan(values.values).all()
    for reason in evaluation.reason, values.reason:
        assert "goal" in reason and "terminated" in reason


@pytest.mark.parametrize("is_ordered", [False, True])
def test_change_of_split_and_base_rate_is_not_read_as_gain(
    client, sqlite_server, tmp_path, is_ordered
):
    rng, count = np.random.default_rng(0), 40_000
    is_late = np.arange(count) >= count // 2
    is_new = rng.random(count) < np.where(is_late, 0.5, 0.1)
    rewards = rng.random(count) < np.where(is_late, 0.4, 0.2) - 0.03 * is_new
    columns = {
        "day": np.arange(count),
        "state": ["all"] * count,
        "action": np.where(is_new, "new", "old"),
        "reward": 1 * rewards,
    }
    options = "--rows", "decisions", *(["--time", "day"] if is_ordered else [])
    learner = import_csv(client, sqlite_server, tmp_path / "log.csv", columns, *options)
    comparison = learner.compare(
        {name: {"states": ["all"], "greedy": [name]} for name in ("new", "old")}
    )
    (pair,) = comparison.pairs
    if is_ordered:
        assert is_within_doubled_interval(-0.03, pair.difference_lower, pair.difference_upper)
        assert pair.verdict == "worse"
    else:
        assert (pair.verdict, pair.difference_lower) == ("undecided", None)
        for score in comparison.candidates:
            assert (score.verdict, "--time" in score.reason) == ("undecided", True)
        assert "--time" in score_on_both_routes(learner).reason


def test_stream_without_probabilities_is_stratified_by_period(client):
    log = generate_time_confounded_log(np.random.default_rng(0), 40_000)
    del log["behavior_probabilities"]
    learner = create_learner_with_log(client, log, (1, 2), target=[0, 1])
    evaluation = score_on_both_routes(learner, [[0, 1]])
    assert is_within_doubled_interval(0.45, evaluation.lower, evaluation.upper)
    assert evaluation.verdict == "better"


@pytest.mark.parametrize("day_count", [1, 3, 5, 30])
def test_rows_sorted_by_reward_within_days_keep_pooled_value(day_count):
    rng, count = np.random.default_rng(0), 30_000
    actions = rng.integers(2, size=count)
    rewards = rng.random(count) < np.where(actions, 0.5, 0.2)
    order = np.lexsort((~rewards, np.arange(count) * day_count // count))
    result = evaluate_arrays(build_decision_arrays(actions[order], rewards[order]), [[0, 1]], 1.0)
    assert result.value == pytest.approx(rewards[actions == 1].mean())


def test_adaptive_sampling_does_not_bias_value_of_rarely_visited_states():
    """Action 0 pays noise with mean 0. A state mostly switches to action 1 after a loss."""
    rng, state_count, visit_count = np.random.default_rng(0), 2000, 6
    sums, columns = np.zeros(state_count), []
    for visit in range(visit_count):
        probabilities = np.where(sums < 0, 0.2, 0.9) if visit else np.ones(state_count)
        actions = 1 * (rng.random(state_count) >= probabilities)
        rewards = rng.normal(size=state_count)
        sums += rewards * (actions == 0)
        columns.append((actions, rewards, np.where(actions, 1 - probabilities, probabilities)))
    states = np.tile(np.arange(state_count), visit_count)
    log = build_decision_arrays(*np.concatenate(columns, axis=1), states)
    log |= {"actions": log["actions"].astype(int), "lengths": [len(states)], "truncated": [True]}
    result = evaluate_arrays(log | {"final_states": [0]}, [[1, 0]] * state_count, None)
    assert result.lower < 0 < result.upper
    assert abs(result.value) < 0.19 / 2  # the pooled means average -0.19


def test_average_reward_interval_includes_choice_of_closed_class():
    """A coin sends each of 40 runs for good to state 1, which pays 0, or 2, which pays 10."""
    rng, results = np.random.default_rng(0), []
    for _ in range(40):
        classes = rng.integers(1, 3, size=40)
        states = np.column_stack([0 * classes, *[classes] * 49]).ravel()
        log = build_decision_arrays(
            rng.integers(2, size=2000), 10 * (states == 2) + rng.normal(size=2000), None, states
        ) | {"lengths": [50] * 40, "truncated": [True] * 40, "final_states": classes}
        results.append(evaluate_arrays(log, [[1, 0]] * 3, None))
    assert sum(result.lower <= 5 <= result.upper for result in results) >= 36
    assert sum(result.verdict != "undecided" for result in results) <= 4


@pytest.mark.parametrize("algorithm", ["empirical_model", "off_policy_prediction"])
@pytest.mark.parametrize("count", [300, 5000])
def test_target_with_unlogged_action_is_refused_on_both_routes(client, algorithm, count):
    rng, target = np.random.default_rng(0), [0.1, 0.82, 0.08]
    actions = rng.integers(2, size=count)
    log = build_decision_arrays(actions, rng.random(count) < 0.2 + 0.5 * actions, 0.5)
    learner = create_learner_with_log(client, log, (1, 3), target=target, algorithm=algorithm)
    evaluation = score_on_both_routes(learner, [target])
    assert (evaluation.value, "never shows" in evaluation.reason) == (None, True)


@pytest.mark.parametrize("gamma", [0.9, None])
def test_negligible_change_of_durations_changes_no_figure(gamma):
    log = generate_maintenance_log(np.random.default_rng(0)) | {
        "lengths": [60] * 100,
        "truncated": [True] * 100,
        "final_states": [0] * 100,
    }
    first, second = (
        evaluate_arrays(log | {"durations": np.full(6000, duration)}, [[0.5, 0.5], [0, 1]], gamma)
        for duration in (1, 1 + 1e-9)
    )
    assert first.difference_standard_error > 0
    for name in "value", "lower", "upper", "logged_value", "difference_standard_error":
        assert getattr(first, name) == pytest.approx(getattr(second, name), rel=1e-6), name


@pytest.mark.parametrize("method", ["empirical_model", "weighted"])
@pytest.mark.parametrize("action_count", [4, 20])
def test_difference_of_equal_near_certain_actions_is_within_two_errors(method, action_count):
    rng, target, z_scores = np.random.default_rng(0), np.eye(1, action_count), []
    for _ in range(100):
        actions, rewards = rng.integers(action_count, size=2000), rng.random(2000) < 0.99
        result = evaluate_arrays(
            build_decision_arrays(actions, rewards, 1 / action_count), target, 1.0, method
        )
        z_scores.append(result.difference / result.difference_standard_error)
    assert np.mean(np.abs(z_scores) < 2) >= 0.9
