import numpy as np
import pytest

from monteq.algorithms import totals
from monteq.algorithms.fitted_q import hyperparameters, offline
from monteq.algorithms.fitted_q.optimizer import (
    ACTION_VALUE,
    CROSS_ENTROPY,
    HUBER,
    AdamSettings,
    TrainingSet,
    train_minibatches,
)
from monteq.algorithms.fitted_q.returns import compute_lambda_returns
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.core.batch import FINAL_MISSING, FINAL_TERMINATED
from monteq.core.network import Mlp
from monteq.core.network_behavior import EXPLORATION_POLICY_ID
from monteq.storage import blobs
from tests.algorithms.fitted_q.logs import build_batch, create_learner, learn_batches, to_column


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_two_step_log(rng, unit=1.0, episode_count=150):
    """From state 0, action 1 costs 1 and leads to state 2, where action 0 pays 4. Else state 1."""
    first, second = rng.integers(2, size=(2, episode_count))
    states = np.column_stack([np.zeros(episode_count), 1 + first])
    rewards = np.column_stack([-first, np.where(first, 4 - 8 * second, second)])
    actions = np.column_stack([first, second])
    return build_batch(unit * states, actions.ravel(), unit * rewards.ravel(), length=2)


def build_loop_log(actions, rewards, **columns):
    """One state, and episodes that are truncated after 10 steps."""
    return build_batch(np.zeros(len(actions)), actions, rewards, 10, final_states=0, **columns)


@pytest.mark.parametrize(("trace_decay", "expected"), [(0, 11), (0.5, 7.75), (1, 3)])
def test_lambda_return_mixes_bootstraps_and_rewards(trace_decay, expected):
    rewards, discounts, values = np.array([[1, 2, 4], [0.5, 0.5, 0], [10, 20, 16]], float)
    traces = np.full(3, float(trace_decay))
    returns = compute_lambda_returns(rewards, discounts, values, values, traces, -99.0, 99.0)
    assert returns[0] == expected


@pytest.mark.parametrize("loss", [HUBER, CROSS_ENTROPY, ACTION_VALUE])
def test_gradient_matches_finite_differences(loss, rng):
    shape, targets, constants = (2, 3, 4), np.array([[1, -2, 0, 3]]), np.array([[1, 0.5], [2, 0.3]])
    parameters, inputs = rng.normal(size=Mlp.count_parameters(*shape)), rng.normal(size=(1, 2))

    def compute_loss(parameters):
        y = Mlp.from_vector(parameters, *shape).predict(inputs)[0]
        q = constants[:, 0] * y[0] + constants[:, 1] * y[1:3]
        return {
            HUBER: ((y - targets[0]) ** 2).sum() / 2,
            CROSS_ENTROPY: np.log(np.exp(y).sum()) - y[1],
            ACTION_VALUE: ((q[1] - 1) ** 2 + (q[0] - q[1] + 2) ** 2) / 2,
        }[loss]

    weights = np.array([[1, 1, loss == HUBER, 1]])
    arrays = inputs, targets, weights, np.full((1, 4), 99) if loss == HUBER else constants
    *arrays, last = (array.astype(np.float32) for array in arrays)
    state = np.outer([1, 1, 0, 0], parameters).astype(np.float32)
    data, settings = (
        TrainingSet(loss, *arrays, np.array([[1, 0]]), last),
        AdamSettings(*[0.0] * 4, 1),
    )
    train_minibatches(state, *shape[1:], data, np.zeros((1, 2), np.int64), 0, settings)
    steps = 1e-6 * np.eye(len(parameters))
    expected = [
        (compute_loss(parameters + step) - compute_loss(parameters)) / 1e-6 for step in steps
    ]
    assert 10 * state[2] == pytest.approx(expected, abs=1e-3)


def test_transitions_keep_final_states_and_drop_steps_with_unknown_outcomes():
    legal = np.array([[1, 1], [0, 1], [0, 0], [1, 0], [1, 1], [1, 1]], bool)
    batch = build_batch(range(6), [0, 1, 1, 0, 1, 1], range(10, 16), 2, [7, 8, 9], legal)
    batch.finals[1:] = FINAL_TERMINATED, FINAL_MISSING
    rows, masks = Transitions.from_batch(create_learner().mdp, batch)
    assert rows[:, [0, 1, 3, 5]].T.tolist() == [
        [0, 1, -1, 1, 0, 1, -1],
        [10, 11, 0, 12, 13, 14, 0],
        [0, 0, 0, 0, 1, 0, 0],
        [0, 1, 7, 2, 3, 4, 5],
    ]
    assert masks[:, 0].tolist() == [0, 128, 0, 0, 64, 0, 0]


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_random_log_gives_the_optimal_q_in_any_unit(unit, rng):
    policy = learn_batches(create_learner(), build_two_step_log(rng, unit)).served_policy
    expected = np.array([[0.9, 2.6], [0, 1], [4, -4]])
    assert policy.compute_q(unit * to_column(0, 1, 2)) / unit == pytest.approx(expected, abs=0.15)


def test_trace_decay_of_one_is_gradient_monte_carlo(rng):
    batch = build_two_step_log(rng)
    policy = learn_batches(create_learner(trace_decay=1), batch).served_policy
    returns, actions = batch.rewards[::2] + 0.9 * batch.rewards[1::2], batch.actions[::2]
    expected = [returns[actions == action].mean() for action in (0, 1)]
    assert policy.compute_q(to_column(0))[0] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(("truncation", "expected"), [("bootstrap", 2), ("terminal", 1)])
def test_truncated_episode_bootstraps_and_durations_discount(truncation, expected):
    batch = build_batch([0] * 50, [0] * 50, [1] * 50, final_states=0, durations=np.full(50, 2.0))
    learner = learn_batches(create_learner(gamma=0.5**0.5, truncation=truncation), batch)
    assert learner.served_policy.compute_q(to_column(0))[0, 0] == pytest.approx(expected, abs=0.05)


def test_average_reward_maximizes_reward_per_unit_of_time(rng):
    """The rates are 3, 4 and 0.1. At the log's mean rate of about 1, action 0 would look best."""
    actions = rng.integers(3, size=300)
    rewards, durations = np.array([[9, 4, 1], [3, 1, 10]], float)[:, actions]
    learner = create_learner(3, gamma=None)
    learn_batches(learner, build_loop_log(actions, rewards, durations=durations))
    q = learner.served_policy.compute_q(to_column(0))[0]
    assert q[:2] - q[1] == pytest.approx([9 - 4 * 3, 0], abs=0.5)


def test_bootstrap_ignores_illegal_actions(rng):
    """Action 2 pays 10, but is illegal in state 1, which follows state 0."""
    states = np.tile([0, 1], 150)
    actions = rng.integers(3 - states)
    legal = np.column_stack([np.ones((300, 2), bool), states == 0])
    policy_ids = np.full(300, float(EXPLORATION_POLICY_ID))  # no restriction to supported actions
    batch = build_batch(states, actions, 10 * (actions == 2), 2, None, legal, policy_ids=policy_ids)
    q = learn_batches(create_learner(3), batch).served_policy.compute_q(to_column(0))[0]
    assert q == pytest.approx([0, 0, 10], abs=0.3)


def test_missing_value_is_distinct_from_every_number(rng):
    states, actions = rng.choice([-1, 0, 1, np.nan], 180), rng.integers(2, size=180)
    learner = learn_batches(
        create_learner(), build_batch(states, actions, actions == np.isnan(states))
    )
    assert learner.served_policy.select_actions(to_column(0, np.nan)).tolist() == [0, 1]


def test_policy_from_a_log_keeps_to_supported_actions(rng):
    """The reward grows with the action, but negative states have only actions 0 and 1."""
    states = rng.uniform(-1, 1, 600)
    actions = rng.integers(np.where(states < 0, 2, 5))
    learner, batch = create_learner(5), build_batch(states, actions, actions + 0.0)
    policy = learn_batches(learner, batch).served_policy
    assert policy.select_actions(to_column(-0.9, -0.4, 0.5)).tolist() == [1, 1, 4]
    probabilities = offline.fit_action_probabilities(learner.mdp, batch)(to_column(-0.6, 0.6), None)
    assert probabilities == pytest.approx(np.array([[0.5, 0.5, 0, 0, 0], [0.2] * 5]), abs=0.1)


def test_one_step_fit_finds_a_nonlinear_effect_under_noise(rng):
    states, actions = rng.uniform(-1, 1, (1500, 3)), rng.integers(2, size=1500)
    means = np.where(actions, 0.2 + 0.6 * (np.abs(states[:, 0]) > 0.5), 0.5)
    learner = create_learner(dimension_count=3)
    policy = offline.fit_policy(
        learner.mdp, learner.spec, build_batch(states, actions, rng.random(1500) < means)
    )
    assert policy.select_actions(to_column(-0.9, 0, 0.9) * [1, 0, 0]).tolist() == [1, 0, 1]


def test_half_life_forgets_old_rewards(rng):
    actions = rng.integers(2, size=180)
    batch = build_batch(np.zeros(180), actions, actions == (np.arange(180) >= 130))
    for half_life, expected in (None, 0), (15, 1):
        policy = learn_batches(create_learner(half_life_steps=half_life), batch).served_policy
        assert policy.select_actions(to_column(0)).tolist() == [expected]


def test_buffer_keeps_only_the_most_recent_rows(monkeypatch):
    for name, value in {"MIN_BUFFER_ROWS": 50, "MAX_BUFFER_ROWS": 50, "ROUNDS": 1}.items():
        monkeypatch.setattr(hyperparameters, name, value)
    learner, sizes = create_learner(), []
    for rewards in np.split(np.arange(270), [30, 70, 240, 250]):
        learn_batches(learner, build_batch(rewards, 0 * rewards, rewards))
        sizes.append(learner.nbytes - 200 * len(learner.history))
    assert sorted(learner.get_buffer_rows().rows[:, 1]) == list(range(220, 270))
    assert len(set(sizes[1:])) == 1
    assert learner.totals[totals.STEPS] == 270


def test_diverged_fit_is_not_served_and_the_next_fit_recovers(monkeypatch, rng):
    learner = learn_batches(create_learner(), build_two_step_log(rng, episode_count=10))
    policy_id = learner.served_policy.policy_id
    with monkeypatch.context() as patch:
        patch.setattr(hyperparameters, "LEARNING_RATES", (1e6, 1e6))
        learn_batches(learner, build_two_step_log(rng, episode_count=10))
    assert (learner.served_policy.policy_id, learner.rejected_fit_count) == (policy_id, 1)
    assert learner.totals[totals.OVERFLOWED]
    learn_batches(learner, build_two_step_log(rng, episode_count=20))
    assert learner.served_policy.select_actions(to_column(0, 1, 2)).tolist() == [1, 1, 0]
    assert not learner.totals[totals.OVERFLOWED]


def test_grouping_and_restoring_from_a_snapshot_change_no_bit(monkeypatch, rng):
    monkeypatch.setattr(hyperparameters, "ROUNDS", 3)
    batches = [build_two_step_log(rng, episode_count=count) for count in (10, 2, 20, 40)]
    together, separate = learn_batches(create_learner(), *batches), create_learner()
    for batch in batches:
        restored = create_learner()
        for delta in separate.iter_snapshot_deltas():
            restored.apply_delta(blobs.unpack_delta(blobs.pack_delta(delta)), separate.version)
        separate = learn_batches(restored, batch)
    for name, array in together.get_stored_arrays().items():
        assert np.array_equal(array, separate.get_stored_arrays()[name]), name


@pytest.mark.parametrize("gamma", [None, 0, 1])
@pytest.mark.parametrize(
    ("states", "rewards", "duration"),
    [([np.nan] * 4, [0] * 4, 1), ([1.7e308, -1.7e308, 0, 5e-324], [1e100, -1e100, 0, 1], 0)],
)
def test_degenerate_logs_give_finite_values(gamma, states, rewards, duration, monkeypatch):
    monkeypatch.setattr(hyperparameters, "ROUNDS", 3)
    learner = create_learner(gamma=gamma)
    for length, final_states in (1, None), (4, 0), (2, np.nan):
        columns = {"durations": np.full(4, float(duration))}
        batch = build_batch(states, [0, 1, 0, 1], rewards, length, final_states, **columns)
        learn_batches(learner, batch, batch)
    assert not learner.rejected_fit_count
    assert np.isfinite(learner.served_policy.compute_q(to_column(*states))).all()
