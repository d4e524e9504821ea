"""Doubly robust scoring from per-step arrays, for policies that have no table."""

import numpy as np
import pytest

from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.evaluation.doubly_robust import StepPredictions, compare_predictions

EPISODE_COUNT, GAMMA = 4000, 0.9


def generate_log(rng):
    """Two steps of uniform play. The reward is 10 x, plus 1 if the action is `x > 0`."""
    features, actions = rng.normal(size=2 * EPISODE_COUNT), rng.integers(2, size=2 * EPISODE_COUNT)
    is_best = actions == (features > 0)
    finals, offsets = np.full(EPISODE_COUNT, FINAL_TERMINATED), 2 * np.arange(EPISODE_COUNT + 1)
    rewards = 10 * features + is_best
    return Batch(offsets, 0 * actions, actions, rewards, finals, 0.5 + 0 * rewards), is_best


def test_any_control_variate_is_unbiased_and_an_accurate_one_is_precise():
    batch, is_best = generate_log(np.random.default_rng(0))
    accurate_q = batch.rewards + np.resize([GAMMA, 0], batch.steps)
    zeros, final_values = np.zeros(batch.steps), np.zeros(EPISODE_COUNT)
    candidates = {
        "accurate": StepPredictions(is_best, accurate_q, accurate_q + ~is_best, final_values),
        "zero": StepPredictions(is_best, zeros, zeros, final_values),
        "wrong": StepPredictions(is_best, zeros + 5, zeros + 5, final_values),
    }
    comparison = compare_predictions(batch, GAMMA, candidates)
    results = {name: comparison.to_evaluation(name) for name in candidates}
    for result in results.values():
        assert result.value == pytest.approx(1 + GAMMA, abs=3 * result.standard_error)
        assert result.logged_value == pytest.approx(
            np.mean(batch.rewards.reshape(-1, 2) @ [1, GAMMA])
        )
    errors = {name: result.difference_standard_error for name, result in results.items()}
    assert errors["accurate"] < 0.6 * errors["zero"]
    assert results["accurate"].verdict == "better"
    assert len(comparison.score_pairs()) == 3


def test_policy_without_matching_steps_has_no_value():
    batch, _ = generate_log(np.random.default_rng(0))
    zeros = np.zeros(batch.steps)
    predictions = StepPredictions(zeros, zeros, zeros, np.zeros(EPISODE_COUNT))
    result = compare_predictions(batch, GAMMA, {"other": predictions}).to_evaluation("other")
    assert np.isnan(result.value)
    assert "ratios" in result.reason
