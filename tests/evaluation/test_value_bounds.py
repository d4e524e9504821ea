"""For every learner, no value or bound lies outside what the logged rewards allow."""

import numpy as np
import pytest

from monteq.schemas.algorithms import TABULAR_ALGORITHMS
from tests.evaluation.logs import create_learner_with_log

SETTINGS = [
    *({"algorithm": name} for name in TABULAR_ALGORITHMS),
    {"algorithm": "empirical_model", "half_life_steps": 20},
    {"algorithm": "empirical_model", "target": [0.1, 0.9]},
    {"algorithm": "off_policy_prediction", "estimator": "ordinary"},
    {"algorithm": "off_policy_prediction", "estimator": "doubly_robust"},
]
# The reward range, gamma, the maximum episode length and the number of episodes.
TASKS = [
    ((0, 1), 1.0, 1, 6),
    ((1, 2), 0.9, 30, 12),
    ((-1, 1), 0.5, 4, 60),
    ((-3, -2), 0.99, 9, 300),
]


def generate_log(rng, reward_range, max_length, episode_count):
    lengths = rng.integers(1, max_length + 1, episode_count)
    count = lengths.sum()
    return {
        "lengths": lengths,
        "states": np.minimum(rng.geometric(0.15, count), 25) - 1 if count > 6 else [0] * count,
        "actions": rng.permutation(count) % 2,
        "rewards": rng.permutation(np.resize(reward_range, count)),
        "behavior_probabilities": np.full(count, 0.5),
    }


@pytest.mark.parametrize(
    "settings", SETTINGS, ids=lambda settings: " ".join(map(str, settings.values()))
)
def test_values_and_bounds_are_attainable(client, settings):
    rng, is_off_policy = np.random.default_rng(0), settings["algorithm"] == "off_policy_prediction"
    settings = settings | ({"target": [0.1, 0.9]} if is_off_policy else {})
    for (low, high), gamma, max_length, episode_count in TASKS:
        log = generate_log(rng, (low, high), max_length, episode_count)
        learner = create_learner_with_log(client, log, (25, 2), gamma, **settings)
        horizon = 1 if max_length == 1 else 1 / (1 - gamma)
        lowest, highest = min(low, low * horizon), max(high, high * horizon)
        comparison = learner.compare({"ones": {"greedy": [1] * 25}, "learned": {"learned": True}})
        figures = []
        for result in learner.evaluation(), comparison.logged, *comparison.candidates:
            figures += result.value, result.lower, result.upper
            assert result.lower is None or result.lower > lowest or result.upper < highest, result
        if "estimator" not in settings:  # the textbook's unnormalized tables are kept as they are
            figures += *learner.values().values, *learner.q().q.ravel()
        figures = np.array(figures, float)
        assert lowest - 1e-9 <= np.nanmin(figures) and np.nanmax(figures) <= highest + 1e-9
