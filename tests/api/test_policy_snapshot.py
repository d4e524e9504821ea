"""A policy snapshot returns the results of its own version, or none."""

import numpy as np
import pytest

from monteq.algorithms.base import SizeLimits
from monteq.algorithms.policy_snapshot import (
    MAX_COPIED_CELLS,
    Decision,
    SnapshotUnavailableError,
    TabularPolicySnapshot,
)
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec, SpaceSpec
from tests.support.api import expect_success, make_episode
from tests.support.processes import wait_until

SMALL_STATE_COUNT, LARGE_STATE_COUNT = 2, MAX_COPIED_CELLS
DECISION = Decision("unmasked", 0, None)


def create_trained_algorithm(state_count):
    """Return a greedy learner that prefers action 0 in state 0."""
    spaces = {"states": SpaceSpec(size=state_count), "actions": SpaceSpec(size=2)}
    spec = LearnerSpec(name="test", mdp="test", algorithm="mc_epsilon_greedy", epsilon=0)
    algorithm = create_algorithm(Mdp(MdpSpec(name="test", gamma=1, **spaces)), spec)
    apply_rewards(algorithm, [1.0, 0.0])
    return algorithm


def apply_rewards(algorithm, rewards):
    """Learn from a one-step episode for each action in state 0."""
    states, actions = np.zeros(2, np.int32), np.arange(2, dtype=np.int32)
    finals = np.full(2, FINAL_TERMINATED, np.int32)
    batch = Batch(np.arange(3), states, actions, np.array(rewards), finals, np.full(2, 0.5))
    version = algorithm.version + 1
    delta, _ = compute_delta(algorithm, {version: batch}, SizeLimits(10**6, 10**6))
    algorithm.apply_delta(delta, version)


def select_action(snapshot, **options):
    return snapshot.select_greedy_actions([0], None, **options)[0]


def test_small_snapshot_is_unaffected_by_updates_and_by_the_lock():
    algorithm = create_trained_algorithm(SMALL_STATE_COUNT)
    snapshot = TabularPolicySnapshot(algorithm)
    assert select_action(snapshot) == 0
    apply_rewards(algorithm, [0.0, 9.0])
    with algorithm.lock:
        assert select_action(snapshot, blocking=False) == 0
    assert select_action(TabularPolicySnapshot(algorithm)) == 1


@pytest.mark.parametrize("state_count", [SMALL_STATE_COUNT, LARGE_STATE_COUNT])
def test_unused_snapshot_is_unavailable_while_locked_and_once_superseded(state_count):
    algorithm = create_trained_algorithm(state_count)
    snapshot = TabularPolicySnapshot(algorithm)
    with algorithm.lock, pytest.raises(SnapshotUnavailableError):
        select_action(snapshot, blocking=False)
    apply_rewards(algorithm, [0.0, 9.0])
    with pytest.raises(SnapshotUnavailableError):
        select_action(snapshot)


def test_superseded_large_snapshot_serves_cached_distributions_and_passes_on_misses():
    algorithm = create_trained_algorithm(LARGE_STATE_COUNT)
    previous, masked = TabularPolicySnapshot(algorithm), Decision("masked", 0, [0])
    assert previous.get_behavior_distribution(DECISION) == ([(0, 1.0)], [])
    apply_rewards(algorithm, [0.0, 9.0])
    assert previous.get_behavior_distribution(DECISION) == ([(0, 1.0)], [])
    with pytest.raises(SnapshotUnavailableError):
        previous.get_behavior_distribution(masked)

    current = TabularPolicySnapshot(algorithm)
    current.prefetch_distributions(previous)
    with algorithm.lock:
        assert current.get_behavior_distribution(DECISION, blocking=False) == ([(1, 1.0)], [])
        assert current.get_behavior_distribution(masked, blocking=False) == ([(0, 1.0)], [])


def test_act_and_step_follow_a_large_learner(sqlite_api):
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(LARGE_STATE_COUNT), epsilon=0)

    def take_step(state):
        return expect_success(learner.http.post(f"{learner.path}/step", json={"state": state}))

    for _ in range(25):  # one more version is then within the lag that /step tolerates
        learner.post([make_episode([0], [action], [-action]) for action in (0, 1)])
    assert take_step(0)["action"] == 0
    learner.post([make_episode([state], [1], [100]) for state in (0, 1)])
    assert learner.act([0, 1, 2])["actions"] == [1, 1, None]
    uncached = take_step(1)  # action 0 is untried, and so explored
    assert (uncached["version"], uncached["action"], uncached["probability"]) == (26, 0, 1)
    wait_until(lambda: take_step(0)["action"] == 1)
