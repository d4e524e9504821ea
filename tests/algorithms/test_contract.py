"""The contract of `Algorithm`, which every registered algorithm must satisfy."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from monteq.algorithms.episodes import BatchArrays
from monteq.algorithms.fitted_q.replay_buffer import ReplayBuffer
from monteq.algorithms.policies import NO_ACTION
from monteq.algorithms.registry import ALGORITHM_CLASSES
from monteq.algorithms.update import compute_delta
from monteq.schemas.algorithms import ALGORITHMS, TABULAR_ALGORITHMS
from monteq.schemas.learners import LearnerSpec
from monteq.storage import blobs
from tests.algorithms.cases import (
    ACTION_COUNT,
    BATCH_COUNT,
    CASES,
    EPISODES_PER_BATCH,
    LIMITS,
    NETWORK_CASES,
    STATE_COUNT,
    Case,
    create_policy_snapshot,
    dump_outputs,
    serialize_state,
)

for_each_case = pytest.mark.parametrize("case", CASES + NETWORK_CASES, ids=str)
for_each_tabular_case = pytest.mark.parametrize("case", CASES, ids=str)
for_each_tabular_algorithm = pytest.mark.parametrize("name", TABULAR_ALGORITHMS)
for_each_algorithm = pytest.mark.parametrize("name", ALGORITHM_CLASSES)


def capture_state(case, algorithm):
    return algorithm.version, serialize_state(algorithm), case.read_results(algorithm)


def test_every_algorithm_in_the_schema_is_registered():
    assert ALGORITHM_CLASSES.keys() == ALGORITHMS.keys()


@for_each_algorithm
def test_warmup_specs_are_valid_settings_of_the_same_class(name):
    algorithm_class = ALGORITHM_CLASSES[name]
    specs = [LearnerSpec(name="l", mdp="m", **s) for s in algorithm_class.get_warmup_specs()]
    assert {ALGORITHM_CLASSES[s.apply_defaults(1).algorithm] for s in specs} == {algorithm_class}


@for_each_case
def test_compute_delta_leaves_the_state_unchanged(case):
    algorithm = case.train(jobs=[(1, 2)])
    expected = capture_state(case, algorithm)
    batches = {3: case.batches[3], 4: case.batches[4]}
    first, second = (compute_delta(algorithm, batches, LIMITS)[0] for _ in range(2))
    assert_equal(capture_state(case, algorithm), expected)
    assert blobs.pack_delta(first) == blobs.pack_delta(second)


@for_each_case
def test_failed_update_is_rolled_back(case, monkeypatch):
    def raise_memory_error(steps):
        raise MemoryError

    algorithm = case.train(jobs=[(1, 2)])
    expected = capture_state(case, algorithm)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        # It is read for the history point, after the batch has been learned in place.
        patch.setattr(BatchArrays, "started_episode_count", property(raise_memory_error))
        patch.setattr(ReplayBuffer, "compute_patches", raise_memory_error)
        compute_delta(algorithm, {3: case.batches[4]}, LIMITS)
    assert_equal(capture_state(case, algorithm), expected)
    assert serialize_state(case.train(algorithm, [(3, 4)])) == serialize_state(case.train())


@for_each_case
def test_grouping_of_batches_into_jobs_changes_no_bit(case):
    expected = capture_state(case, case.train())
    for jobs in [(1, 2, 3, 4)], [(1,), (2, 3), (4,)]:
        assert_equal(capture_state(case, case.train(jobs=jobs)), expected)


@for_each_case
def test_stored_deltas_rebuild_the_state(case):
    writer, replica = case.create_algorithm(), case.create_algorithm()
    # A job has no batches if none of its blobs could be read.
    for job in [], [1, 2], [], [3, 4]:
        delta, _ = compute_delta(writer, {i: case.batches[i] for i in job}, LIMITS)
        version = max(job, default=writer.version)
        replica.apply_delta(blobs.unpack_delta(blobs.pack_delta(delta)), version)
        writer.apply_delta(delta, version)
    assert_equal(capture_state(case, replica), capture_state(case, case.train()))


@for_each_case
def test_stored_snapshot_rebuilds_a_state_that_continues_learning(case):
    original, restored = case.train(jobs=[(1, 2)]), case.create_algorithm()
    for blob in serialize_state(original):
        restored.apply_delta(blobs.unpack_delta(blob), original.version)
    assert_equal(capture_state(case, restored), capture_state(case, original))
    case.train(restored, [(3, 4)])
    assert_equal(capture_state(case, restored), capture_state(case, case.train()))


@for_each_tabular_case
def test_copy_is_independent(case):
    algorithm = case.train(jobs=[(1, 2)])
    with algorithm.lock:
        duplicate = algorithm.copy()
        assert not duplicate.lock.locked()
    expected = capture_state(case, algorithm)
    case.train(algorithm, [(3, 4)])
    assert_equal(capture_state(case, duplicate), expected)
    assert_equal(capture_state(case, algorithm), capture_state(case, case.train()))


@for_each_tabular_algorithm
def test_copy_of_a_large_sparse_state_is_complete(name):
    case = Case(name, "sparse")
    algorithm = case.train()
    assert_equal(capture_state(case, algorithm.copy()), capture_state(case, algorithm))


@for_each_case
def test_policies_respect_legal_actions(case):
    action_sets = 1 + np.arange(STATE_COUNT)[:, None]  # as bit masks
    illegal = action_sets & (1 << np.arange(ACTION_COUNT)) == 0
    legal_actions = [np.flatnonzero(~row).tolist() for row in illegal]
    for algorithm in case.create_algorithm(), case.train():
        snapshot = create_policy_snapshot(algorithm)
        greedy = snapshot.select_greedy_actions(case.states, legal_actions)
        assert not illegal[np.arange(STATE_COUNT), greedy][greedy != NO_ACTION].any()
        for kind in ["greedy", "epsilon_greedy"] + ["behavior"] * (not algorithm.spec.evaluates):
            probabilities = snapshot.compute_probabilities(case.states, legal_actions, kind)
            assert (probabilities >= 0).all()
            assert not probabilities[illegal].any()
            assert probabilities.sum(axis=1) == pytest.approx(1)


@for_each_tabular_case
def test_unvisited_states_have_no_data(case):
    for algorithm, rows in (case.create_algorithm(), slice(None)), (case.train(), -1):
        results = case.read_results(algorithm)
        assert not results["visits"][rows].any()
        for estimates in results["q"], results["values"]:
            assert np.isnan(estimates["values"][rows]).all()
            assert np.isnan(estimates["standard_errors"][rows]).all()
            assert not estimates["visits"][rows].any()
    assert results["visits"][0] > 0


@for_each_case
def test_history_has_a_point_for_each_batch(case):
    points = [(point.version, point.episodes) for point in case.train(jobs=[(1, 2, 3, 4)]).history]
    assert points == [(i + 1, EPISODES_PER_BATCH) for i in range(BATCH_COUNT)]


@for_each_tabular_algorithm
def test_open_states_do_not_depend_on_the_label_order_of_a_batch(name):
    case, reordered = Case(name, "open"), Case(name, "open")
    for sequence, batch in case.batches.items():
        labels = ["unused", *reversed(batch.labels)]
        indices = np.array([labels.index(label) for label in batch.labels], np.int32)
        reordered.batches[sequence] = batch.remap_states(indices, labels)
    algorithm = reordered.train()
    assert sorted(algorithm.states.labels) == case.states[:-1]
    assert_equal(capture_state(case, algorithm), capture_state(case, case.train()))


@for_each_tabular_algorithm
def test_batch_beyond_the_cell_limit_is_skipped_whole(name):
    case = Case(name, "open")
    batches = {1: case.batches[1], 2: case.batches[4], 3: case.batches[2]}
    algorithm, limits = case.create_algorithm(), LIMITS._replace(cells=3 * ACTION_COUNT)
    delta, failures = compute_delta(algorithm, batches, limits)
    assert list(failures) == [2]
    assert "MONTEQ_MAX_CELLS" in failures[2]
    algorithm.apply_delta(delta, 3)
    assert_equal(case.read_results(algorithm), case.read_results(case.train(jobs=[(1, 2)])))


@for_each_tabular_algorithm
def test_transition_limit_skips_a_batch_whole_or_has_no_effect(name):
    case = Case(name, "open")
    algorithm = case.train(jobs=[(1,)])
    delta, failures = compute_delta(algorithm, {2: case.batches[2]}, LIMITS._replace(transitions=1))
    algorithm.apply_delta(delta, 2)
    expected = case.train(jobs=[(1,)] if failures else [(1, 2)])
    assert serialize_state(algorithm) == serialize_state(expected)


@for_each_algorithm
def test_learning_does_not_modify_the_batches(name):
    case = Case(name, "masked")
    case.train()
    for batch, expected in zip(case.batches.values(), replace(case).batches.values(), strict=True):
        assert blobs.pack_batch(batch) == blobs.pack_batch(expected)


def iter_leaves(value):
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_leaves(child)
    else:
        yield value


def test_results_are_the_same_with_the_jit_disabled():
    result = subprocess.run(
        [sys.executable, "-W", "error", "-m", "tests.algorithms.cases"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    interpreted = json.loads(result.stdout)
    for name, compiled in json.loads(dump_outputs()).items():
        # The model's kernels call array functions, which NumPy and Numba round differently.
        tolerance = 1e-10 if name.startswith("empirical_model") else 0
        leaves = zip(iter_leaves(interpreted[name]), iter_leaves(compiled), strict=True)
        for actual, expected in leaves:
            if isinstance(expected, float):
                expected = pytest.approx(expected, rel=tolerance, abs=0, nan_ok=True)
            assert actual == expected, name
