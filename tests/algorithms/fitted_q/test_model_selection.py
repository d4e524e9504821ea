import numpy as np
import pytest

from monteq.algorithms.fitted_q.model_selection import SELECTION_SIZE, ModelSelector
from monteq.algorithms.fitted_q.segment_statistics import STATISTICS_SIZE, SegmentStatistics
from monteq.core.network_behavior import BASELINE_POLICY_ID, EXPLORATION_POLICY_ID
from tests.algorithms.fitted_q.logs import build_batch, create_learner, learn_batches, to_column


class FakePolicy:
    def __init__(self, policy_id, mean):
        self.policy_id, self.mean = policy_id, mean


def simulate_selection(means, seed, noise, baseline_mean=None, segment_count=40):
    """Offer a network with each of `means` in turn. Return the served mean after each."""
    rng, served_means, step_count = np.random.default_rng(seed), [], 0
    selector = ModelSelector(np.zeros(SELECTION_SIZE), None, None, baseline_mean is not None)
    baseline = FakePolicy(BASELINE_POLICY_ID, baseline_mean)
    for index, mean in enumerate(means):
        latest = FakePolicy(100 + index, mean)
        for _ in range(segment_count):
            step_count += 1
            selector.update(latest, "score", step_count)
            bounds = np.cumsum(selector.get_segment_fractions())
            policies = selector.served or baseline, selector.challenger, None
            if policy := policies[np.searchsorted(bounds, rng.random())]:
                score = rng.normal(policy.mean, noise)
                measures = np.array([[score, score, 1, score, 1]])
                selector.add_segments(np.array([policy.policy_id]), measures, 1)
        served_means.append((selector.served or baseline).mean)
    return served_means


def test_statistics_merge_to_those_of_all_segments():
    measures = np.random.default_rng(0).uniform(1, 2, (9, 5))
    statistics = SegmentStatistics(np.zeros(STATISTICS_SIZE))
    for part in np.split(measures, [1, 1, 5]):
        statistics.add_segments(part)
    scores, rewards, durations = measures[:, [1, 3, 4]].T
    expected = scores.mean(), scores.var(ddof=1), 9, scores.min(), scores.max()
    assert statistics.score == pytest.approx(expected)
    rate = rewards.sum() / durations.sum()
    variance = (rewards - rate * durations).var(ddof=1) / durations.mean() ** 2
    assert statistics.reward_rate[:4] == pytest.approx(
        (rate, variance, 9, min(rewards / durations))
    )


def test_served_policy_stays_good_while_the_networks_oscillate():
    means = [0, 50, 100, 100, *[70, 100, 20, 80] * 3]
    runs = np.array([simulate_selection(means, seed, noise=10) for seed in range(10)])
    assert np.count_nonzero((runs[:, 3:] == 100).all(axis=1)) >= 9


def test_baseline_is_left_only_for_a_better_network():
    means = [-5, -2, -10, -3, 30, 30, 30]
    runs = np.array([simulate_selection(means, seed, 10, baseline_mean=0) for seed in range(10)])
    assert (runs[:, :4] == 0).all()
    assert (runs[:, -1] == 30).all()


def test_selection_progresses_when_segments_arrive_after_later_refits():
    selector, in_flight = ModelSelector(np.zeros(SELECTION_SIZE), None, None, False), []
    for step in range(1, 60):
        selector.update(FakePolicy(100 + step, step), "score", step)
        in_flight.append(selector.challenger or selector.served)
        for policy in in_flight[-4:-3]:
            selector.add_segments(
                np.array([policy.policy_id]), np.ones((1, 5)) * [1, policy.mean, 1, 1, 1], 1
            )
    assert selector.served.mean > 40


def test_value_counts_only_whole_episodes_of_the_served_policy():
    def build_segments(policy_id, rewards, **columns):
        zeros, policy_ids = np.zeros(len(rewards)), np.full(len(rewards), float(policy_id))
        return build_batch(zeros, zeros, rewards, 2, policy_ids=policy_ids, **columns)

    learner = learn_batches(create_learner(), build_segments(EXPLORATION_POLICY_ID, range(20)))
    served_id = learner.served_policy.policy_id
    learn_batches(
        learner,
        build_segments(served_id, [1, 10, 3, 10]),
        build_segments(served_id, [50, 50], continued=np.ones(1, bool)),
        build_segments(served_id + 1, [70, 70]),
    )
    assert learner.served_statistics.score == (12, 2, 2, 11, 13)
    assert learner.history[-1].value == learner.served_statistics.discounted_return.mean == 11


def test_baseline_is_not_replaced_from_a_log():
    actions = np.arange(40) % 2
    learner = create_learner(baseline={"external": True})
    learn_batches(learner, build_batch(np.zeros(40), actions, actions))
    assert learner.served_policy is None
    assert learner.behavior.follows_baseline
    assert learner.behavior.latest.select_actions(to_column(0)).tolist() == [1]


def test_endless_run_is_evaluated_in_segments():
    rng = np.random.default_rng(0)
    learner = create_learner(gamma=None)
    for index in range(12):
        behavior, actions = learner.behavior, []
        segment = behavior.start_segment(rng.random(), is_continued=index > 0)
        while not behavior.should_cut(segment):
            action, _, segment = behavior.select_action(segment, np.zeros(1), None, rng.random())
            actions.append(action)
        count = len(actions)
        columns = {"policy_ids": np.full(count, float(segment.policy_id))}
        columns["continued"] = np.array([index > 0])
        learn_batches(learner, build_batch([0] * count, actions, actions, count, 0, **columns))
        if learner.served_statistics.count:
            break
    assert learner.served_statistics.reward_rate.mean == 1
