"""Compiles the Numba kernels, or loads them from the cache, before a request needs them."""

from collections.abc import Iterable, Iterator

import numpy as np

from monteq.algorithms import policies
from monteq.algorithms.base import Algorithm, SizeLimits
from monteq.algorithms.registry import ALGORITHM_CLASSES, create_algorithm
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.formats.json_numbers import read_numbers
from monteq.schemas.algorithms import TABULAR_ALGORITHMS, AlgorithmName
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec, SpaceSpec


def _iter_warmup_states(
    algorithm_names: Iterable[AlgorithmName] = ALGORITHM_CLASSES,
) -> Iterator[Algorithm]:
    space = SpaceSpec(size=2)
    mdp = Mdp(MdpSpec(name="warm", gamma=1, states=space, actions=space))
    for algorithm_class in dict.fromkeys(ALGORITHM_CLASSES[name] for name in algorithm_names):
        for settings in algorithm_class.get_warmup_specs():
            yield create_algorithm(mdp, LearnerSpec(name="warm", mdp="warm", **settings))


def warm_up_learning(algorithm_names: Iterable[AlgorithmName] = ALGORITHM_CLASSES) -> None:
    """Learn from two batches that are varied enough to call every learning kernel."""
    rng, step_count = np.random.default_rng(0), 300
    states, actions = rng.integers(2, size=(2, step_count), dtype=np.int32)
    finals = np.full(step_count // 3, FINAL_TERMINATED, np.int32)
    for algorithm in _iter_warmup_states(algorithm_names):
        for version, reward in enumerate((1.0, -9.0), 1):
            rewards, probabilities = reward * (states == actions), np.full(step_count, 0.5)
            batch = Batch(
                np.arange(0, step_count + 1, 3), states, actions, rewards, finals, probabilities
            )
            delta, _ = compute_delta(
                algorithm, {version: batch}, SizeLimits(cells=4, transitions=12)
            )
            algorithm.apply_delta(delta, version)


def warm_up_request_path() -> None:
    """Call every kernel that runs on the event loop, which must never wait for compilation."""
    read_numbers(b"[0]", 1, rank=0, allow_booleans=False)
    for algorithm in _iter_warmup_states(TABULAR_ALGORITHMS):
        assert isinstance(algorithm, TabularAlgorithm)
        states, reader = np.zeros(1, np.int32), algorithm.create_reader()
        illegal = algorithm.illegal[states, :-1]
        epsilons = policies.decay_epsilons(0.1, 1.0, reader.get_state_visits(states))
        policies.select_greedy_actions(reader.get_preferences(states), illegal)
        policies.compute_epsilon_greedy_policy(
            reader.get_preferences(states), illegal, epsilons, True
        )
        policies.sample_actions(reader.compute_behavior_policy(states, illegal), np.zeros(1))
