import numpy as np
import pytest

from monteq.algorithms.fitted_q import features, hyperparameters
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.dynamics import DynamicsModel
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.core.network_behavior import EXPLORATION_POLICY_ID
from tests.algorithms.fitted_q.logs import build_batch, create_learner, learn_batches, to_column


def test_model_recovers_additive_effects_and_distrusts_a_change_of_duration():
    rng, mdp = np.random.default_rng(0), create_learner(3).mdp
    states, actions = rng.uniform(-1, 1, 900), rng.integers(3, size=900)
    next_states = states + 0.5 * actions + rng.normal(0, 0.1, 900)
    durations = 1.0 + (actions == 2)
    batch = build_batch(states, actions, states - actions, 1, next_states, durations=durations)
    encoding = features.build_encoding(mdp)
    data = Dataset(Transitions.from_batch(mdp, batch), encoding, None, rng)
    model = DynamicsModel(encoding, features.build_action_basis(mdp))
    model.fit(data, 600)
    rows = data.steps[actions == 0]
    effects, weights = model.predict_effects(data, rows, np.full(len(rows), 1))
    assert effects.feature_changes[:, 0] == pytest.approx(0.5, abs=0.1)
    assert effects.rewards == pytest.approx(-1, abs=0.1)
    assert weights.min() > 0.8
    assert model.predict_effects(data, rows, np.full(len(rows), 2))[1].max() < 0.05


def test_novelty_is_the_reward_until_rewards_differ(monkeypatch):
    """Action 0 leads back to the usual state, and action 1 to a rare one."""
    monkeypatch.setattr(hyperparameters, "ROUNDS", 10)
    actions, policy_ids = np.arange(100) >= 95, np.full(100, float(EXPLORATION_POLICY_ID))
    learner = create_learner(gamma=0.1)
    for rewards, expected in (np.zeros(100), 1), (-1.0 * actions, 0):
        batch = build_batch(np.zeros(100), actions, rewards, 1, actions, policy_ids=policy_ids)
        latest = learn_batches(learner, batch).behavior.latest
        assert latest.select_actions(to_column(0)).tolist() == [expected]
