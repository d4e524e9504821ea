"""Synthetic logs with known true values, and helpers to load and check them."""

import numpy as np
import pytest

from benchmarks.coverage import MODEL_ALGORITHM, InProcessEvaluator
from monteq import Client
from monteq.client.array_batches import build_batch_from_arrays
from tests.support.api import make_unique_name


def build_decision_arrays(actions, rewards, probabilities=None, states=None, **extra_arrays):
    """Build the `send_arrays` arguments for one-step episodes."""
    arrays = {
        "lengths": np.ones(len(actions), int),
        "states": np.zeros(len(actions), int) if states is None else states,
        "actions": actions,
        "rewards": 1.0 * np.asarray(rewards),
    }
    if probabilities is not None:
        arrays["behavior_probabilities"] = np.broadcast_to(probabilities, len(actions))
    return arrays | extra_arrays


def generate_mask_confounded_log(rng, count=6000):
    """Action 2 is legal only when every action has reward 1, so every policy has value 0.5."""
    is_rewarding = rng.random(count) < 0.5
    actions = rng.integers(2 + is_rewarding)
    masks = [[0, 1, 2] if rewarding else [0, 1] for rewarding in is_rewarding]
    return build_decision_arrays(actions, is_rewarding, 1 / (2 + is_rewarding), legal_actions=masks)


def generate_time_confounded_log(rng, count=10_000):
    """Log 90% A while rewards are high, then 90% B while they are low. Q(A)=0.35, Q(B)=0.45."""
    is_second_half = np.arange(count) >= count // 2
    probability_of_b = np.where(is_second_half, 0.9, 0.1)
    took_b = rng.random(count) < probability_of_b
    rewards = rng.random(count) < np.where(is_second_half, 0.1, 0.6) + 0.1 * took_b
    return build_decision_arrays(
        1 * took_b, rewards, np.where(took_b, probability_of_b, 1 - probability_of_b)
    )


def generate_wrong_propensity_log(rng, count=20_000):
    """Log action 0 in 90% of rows with a false propensity of 0.5. Uniform play has value 0.5."""
    actions = 1 * (np.arange(count) % 10 == 0)
    return build_decision_arrays(actions, rng.random(count) < np.where(actions, 0.2, 0.8), 0.5)


def generate_maintenance_log(rng, steps=6000):
    """One continuing episode. An overhaul costs 20 and takes 12 hours; a swap costs 60 in 1."""
    states, actions = np.arange(steps + 1) % 2, rng.integers(2, size=steps)
    is_worn = states[:-1] == 1
    return {
        "lengths": [steps],
        "states": states[:-1],
        "actions": actions,
        "rewards": np.where(is_worn, np.where(actions, -60, -20), rng.normal(200, 30, steps)),
        "durations": np.where(is_worn, np.where(actions, 1.0, 12.0), 20.0),
        "truncated": [True],
        "final_states": states[-1:],
    }


def create_learner_with_log(client: Client, arrays, shape, gamma=1.0, target=None, **settings):
    """Create a learner and send it `arrays`. `target` is broadcast to one row per state."""
    name = make_unique_name("log")
    objective = {"objective": "average_reward"} if gamma is None else {"gamma": gamma}
    client.create_mdp(name, states=shape[0], actions=shape[1], **objective)
    if target is not None:
        settings["target_policy"] = {"probabilities": np.broadcast_to(target, shape)}
    learner = client.create_learner(name, mdp=name, **settings)
    if arrays:
        learner.send_arrays(**arrays)
    return learner


def is_within_doubled_interval(true_value, lower, upper):
    """Check `true_value` against the interval at twice its width, so that misses are not noise."""
    return abs(true_value - (lower + upper) / 2) <= upper - lower


def evaluate_arrays(arrays, target, gamma, method=MODEL_ALGORITHM):
    """Evaluate `target` on `arrays` in process."""
    evaluator = InProcessEvaluator(np.array(target, float), gamma, method)
    return evaluator.apply_batch(build_batch_from_arrays(evaluator.mdp, **arrays)).evaluate_policy()


def score_on_both_routes(learner, target=None):
    """Return the learner's evaluation, after checking that a comparison gives the same figures."""
    candidate = {"learned": True} if target is None else {"probabilities": target}
    comparison, evaluation = learner.compare({"own": candidate}), learner.evaluation()
    (score,) = comparison.candidates
    for name in "value", "lower", "upper", "difference", "difference_lower", "difference_upper":
        assert getattr(score, name) == getattr(evaluation, name), (name, score, evaluation)
    assert score.verdict == (evaluation.verdict or "undecided")
    assert comparison.logged.value == pytest.approx(evaluation.logged_value)
    return evaluation
