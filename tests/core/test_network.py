import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from monteq.core.network import FeatureEncoding, Mlp, NetworkPolicy
from monteq.core.network_behavior import (
    BASELINE_POLICY_ID,
    EXPLORATION_POLICY_ID,
    NetworkBehavior,
    SegmentState,
)
from monteq.errors import InvalidInput

ENCODING = FeatureEncoding(
    np.array([0, 0, 1]), np.array([0, 1, 2]), np.array([10.0, 0, 1]), np.array([2.0, 1, 3])
)
STATE = np.array([11.0, 1])


def make_constant_network(outputs):
    network = Mlp.from_vector(np.zeros(Mlp.count_parameters(3, 2, 3)), 3, 2, 3)
    network.biases_3[:] = outputs
    return network


def make_constant_policy(action):
    return NetworkPolicy(ENCODING, make_constant_network(np.eye(3)[action]), 1.0, 0.0)


def make_random_policy():
    q, support = (
        Mlp.from_vector(vector, 3, 4, 3).round_to_float32()
        for vector in np.random.default_rng(0).normal(size=(2, 100))
    )
    return NetworkPolicy(ENCODING, q, 2.5, -7.0, support, 1.5)


def make_behavior(**changes):
    behavior = NetworkBehavior(3, *map(make_constant_policy, (0, 1, 1)))
    settings = {"served_fraction": 0.2, "challenger_fraction": 0.3, "max_repeat_count": 3}
    return replace(behavior, **settings | {"repeat_start_probability": 0.6} | changes)


def test_encoding_handles_outliers_missing_values_and_labels():
    features = ENCODING.encode(np.array([[12, 1], [np.nan, 4], [0, 2], [1.7e308, 0]]))
    expected = [[1, 0, 1], [0, 1, 1], [-3 - np.log(3), 0, 0], [3 + np.log(1e6 - 2), 0, 0]]
    assert features == pytest.approx(np.array(expected))


def test_unsupported_actions_rank_last_relative_to_the_legal_actions():
    q, logits = make_constant_network([1, 2, 3]), make_constant_network([0, -3, -3.5])
    policy = NetworkPolicy(ENCODING, q, 2.0, 10.0, logits, 1.0)
    assert policy.compute_q(STATE[None]).tolist() == [[12, 14, 16]]
    assert policy.compute_preferences(STATE[None])[0].argsort().tolist() == [2, 1, 0]
    illegal = np.array([[False, False, False], [True, False, False]])
    assert policy.select_actions(np.array([STATE, STATE]), illegal).tolist() == [0, 2]
    assert policy.select_actions(np.zeros((0, 2)), illegal[:0]).tolist() == []


@pytest.mark.parametrize("compact", [False, True])
def test_policy_round_trips_exactly(compact):
    policy = make_random_policy()
    document = json.loads(json.dumps(policy.to_document(compact=compact)))
    for copy in NetworkPolicy.from_document(document), policy.from_arrays(policy.to_arrays()):
        assert copy.policy_id == policy.policy_id
        assert (copy.compute_q(STATE[None]) == policy.compute_q(STATE[None])).all()


@pytest.mark.parametrize("change", [{"features": []}, {"q_scale": None}, {"q_offset": np.inf}])
def test_invalid_document_is_rejected(change):
    with pytest.raises(InvalidInput, match="invalid network document"):
        NetworkPolicy.from_document(make_random_policy().to_document() | change)


def test_recorded_probabilities_are_the_frequencies_of_action_sequences():
    behavior = NetworkBehavior.from_document(json.loads(json.dumps(make_behavior().to_document())))
    random, counts, products = np.random.default_rng(0).random, defaultdict(int), {}
    for _ in range(3000):
        segment, actions, product = behavior.start_segment(random()), (), 1
        for _ in range(2):
            action, probability, segment = behavior.select_action(segment, STATE, None, random())
            segment = SegmentState(*json.loads(json.dumps(segment)))
            actions, product = (*actions, action), product * probability
        counts[actions] += 1
        assert products.setdefault(actions, product) == pytest.approx(product)
    assert len(products) == 9
    assert sum(products.values()) == pytest.approx(1)
    for actions, product in products.items():
        assert counts[actions] / 3000 == pytest.approx(product, abs=4 * (product / 3000) ** 0.5)


def test_action_biases_change_only_the_exploration_policy():
    behavior = make_behavior(action_biases=[0, 0, 1.5], repeat_start_probability=0)
    segments = map(behavior.start_segment, (0.1, 0.3, 0.9))
    assert [behavior.select_action(item, STATE, None, 0.5)[0] for item in segments] == [0, 1, 2]


def test_illegal_action_is_never_repeated():
    segment = SegmentState(EXPLORATION_POLICY_ID, previous_action=2, repeat_count=2)
    illegal = np.array([False, False, True])
    actions = {make_behavior().select_action(segment, STATE, illegal, u)[0] for u in (0, 0.5, 1)}
    assert actions == {0, 1}


def test_segment_is_cut_at_its_limit_or_when_its_policy_is_retired():
    behavior = make_behavior(exploration_steps=5, evaluation_steps=50)
    segment = behavior.start_segment(0.1)._replace(step_count=5)
    assert segment.policy_id == behavior.served.policy_id
    assert not behavior.should_cut(segment)
    assert replace(behavior, served=None).should_cut(segment)
    assert behavior.should_cut(SegmentState(EXPLORATION_POLICY_ID, 5))
    assert behavior.start_segment(0.1, is_continued=True).policy_id == EXPLORATION_POLICY_ID


def test_baseline_plays_the_served_fraction():
    behavior = make_behavior(served=None, follows_baseline=True)
    segment = behavior.start_segment(0.1)
    action, probability, _ = behavior.select_action(segment, STATE, None, 0.5, lambda: np.eye(3)[2])
    assert (segment.policy_id, action) == (BASELINE_POLICY_ID, 2)
    assert probability == pytest.approx(0.2 + 0.5 * 0.6 / 3)
