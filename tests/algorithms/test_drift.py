"""Row order is not taken for drift, and a true change is followed, by the control learners."""

from dataclasses import replace

import numpy as np
import pytest

from monteq.algorithms import totals
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

pytestmark = pytest.mark.parametrize("algorithm_name", ["empirical_model", "mc_control"])
for_each_space = pytest.mark.parametrize("is_binned", [False, True], ids=["listed", "binned"])

STATE_COUNT = 4
PRICES = np.array([10.0, 20, 30])
# By segment and offer. The best offers are 2, 1, 0 and 1, and earn 6.0 on average.
PURCHASE_RATES = np.array([[0.4, 0.25, 0.25], [0.4, 0.3, 0.1], [0.5, 0.1, 0.05], [0.3, 0.275, 0.1]])
BEST_OFFERS = [2, 1, 0, 1]


class Learner:
    def __init__(self, algorithm_name, is_binned=False):
        states = {"edges": [0.5, 1.5, 2.5]} if is_binned else {"size": STATE_COUNT}
        mdp = Mdp(MdpSpec(name="m", gamma=0.5, states=states, actions={"size": len(PRICES)}))
        spec = LearnerSpec(name="l", mdp="m", algorithm=algorithm_name)
        self.algorithm, self.batches = create_algorithm(mdp, spec), []

    def learn(self, log, batch_steps=10**9):
        for start in range(0, log.steps, batch_steps):
            batch = take_rows(log, np.arange(start, min(start + batch_steps, log.steps)))
            self.batches.append(batch)
            version = len(self.batches)
            delta, _ = compute_delta(self.algorithm, {version: batch}, SizeLimits(10**6, 10**6))
            self.algorithm.apply_delta(delta, version)

    def get_q(self):
        states = np.arange(STATE_COUNT, dtype=np.int32)
        return self.algorithm.create_reader().compute_action_values(states).values

    def get_changed_at_step(self):
        return self.algorithm.totals[totals.CHANGED_AT_STEP]

    def assert_uses_whole_log(self):
        states, actions, rewards = (
            np.concatenate([getattr(batch, name) for batch in self.batches])
            for name in ("states", "actions", "rewards")
        )
        pairs = states * len(PRICES) + actions
        mean_rewards = np.bincount(pairs, rewards) / np.bincount(pairs)
        assert self.get_q().ravel() == pytest.approx(mean_rewards, rel=0.01)
        assert self.get_changed_at_step() == 0


def sample_offers(rng, count, rates=PURCHASE_RATES):
    states, actions = (rng.integers(size, size=count, dtype=np.int32) for size in rates.shape)
    rewards = PRICES[actions] * (rng.random(count) < rates[states, actions])
    finals = np.full(count, FINAL_TERMINATED, np.int32)
    return Batch(np.arange(count + 1), states, actions, rewards, finals)


def take_rows(log, rows):
    columns = {
        name: getattr(log, name)[rows] for name in ("states", "actions", "rewards", "finals")
    }
    return replace(log, offsets=np.arange(len(rows) + 1), **columns)


@for_each_space
@pytest.mark.parametrize(
    ("day_steps", "batch_steps", "rate_factor"),
    [(2000, 2000, 1), (600, 600, 0.3), (20_000, 20_000, 0.05), (3000, 500, 1)],
)
def test_purchases_posted_before_zeros_are_not_drift(
    algorithm_name, is_binned, day_steps, batch_steps, rate_factor
):
    learner, rng = Learner(algorithm_name, is_binned), np.random.default_rng(0)
    for day in range(30):
        log = sample_offers(rng, day_steps, rate_factor * PURCHASE_RATES)
        for rows in log.rewards > 0, log.rewards == 0:
            learner.learn(log.select_episodes(rows), batch_steps)
        if day >= 5:
            learner.assert_uses_whole_log()
    assert learner.get_q().argmax(axis=1).tolist() == BEST_OFFERS


@for_each_space
@pytest.mark.parametrize("sign", [1, -1], ids=["ascending", "descending"])
def test_unordered_file_sorted_by_reward_gives_mean_rewards(algorithm_name, is_binned, sign):
    learner, log = (
        Learner(algorithm_name, is_binned),
        sample_offers(np.random.default_rng(0), 600_000),
    )
    log = take_rows(log, np.argsort(sign * log.rewards, kind="stable"))
    learner.learn(replace(log, is_unordered=True), 250_000)
    learner.assert_uses_whole_log()
    assert learner.get_q().argmax(axis=1).tolist() == BEST_OFFERS


@pytest.mark.parametrize("batch_steps", [120_000, 25_000])
def test_unordered_transitions_sorted_by_reward_give_true_values_or_a_reason(
    algorithm_name, batch_steps
):
    learner, rng = Learner(algorithm_name), np.random.default_rng(0)
    log = sample_offers(rng, 120_000)
    log = replace(log, finals=rng.integers(STATE_COUNT, size=log.steps, dtype=np.int32))
    log = take_rows(log, np.argsort(log.rewards, kind="stable"))
    learner.learn(replace(log, is_unordered=True), batch_steps)
    q = learner.algorithm.create_reader().compute_action_values(np.arange(4, dtype=np.int32))
    if algorithm_name == "mc_control" and len(learner.batches) > 1:
        # One pass without a model cannot revise the targets of earlier batches.
        assert "--time" in q.reason
        assert np.isnan(q.standard_errors).all()
    else:  # the next state is uniform, and worth 6 / (1 − 0.5) on average
        assert q.values == pytest.approx(PURCHASE_RATES * PRICES + 6, abs=0.6)


def test_short_outage_is_undone(algorithm_name):
    learner, rng = Learner(algorithm_name), np.random.default_rng(0)
    learner.learn(sample_offers(rng, 40_000), 4000)
    learner.learn(sample_offers(rng, 2000, 0 * PURCHASE_RATES))
    assert learner.get_changed_at_step() == 40_000
    learner.learn(sample_offers(rng, 2000))
    learner.assert_uses_whole_log()


def test_shift_shorter_than_two_test_intervals_is_never_accepted(algorithm_name):
    learner, rng = Learner(algorithm_name), np.random.default_rng(0)
    learner.learn(sample_offers(rng, 40_000), 4000)
    for rate_factor in [0] + [1] * 5:
        learner.learn(sample_offers(rng, 1000, rate_factor * PURCHASE_RATES))
        learner.assert_uses_whole_log()


@pytest.mark.parametrize("batch_steps", [250, 4000])
def test_lasting_change_and_its_reversal_are_followed(algorithm_name, batch_steps):
    learner, rng = Learner(algorithm_name), np.random.default_rng(0)
    learner.learn(sample_offers(rng, 40_000), 4000)
    assert learner.get_changed_at_step() == 0
    for change_step, rates in (40_000, PURCHASE_RATES[:, ::-1]), (60_000, PURCHASE_RATES):
        learner.learn(sample_offers(rng, 4000, rates), batch_steps)
        assert learner.get_changed_at_step() == pytest.approx(change_step, abs=1500)
        learner.learn(sample_offers(rng, 16_000, rates), 4000)
        assert learner.get_q() == pytest.approx(rates * PRICES, abs=1)
