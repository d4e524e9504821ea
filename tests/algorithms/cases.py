"""Test cases for every registered algorithm, and helpers that use only the `Algorithm` interface.

Run as a module, it prints `dump_outputs()`, so that tests can compare processes.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from monteq.algorithms.base import SizeLimits
from monteq.algorithms.network_snapshot import NetworkSnapshot
from monteq.algorithms.policy_snapshot import TabularPolicySnapshot
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch, compute_offsets
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.evaluation.importance_sampling import evaluate_start_value, has_running_estimate
from monteq.schemas.algorithms import ALGORITHMS, TABULAR_ALGORITHMS
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec
from monteq.storage import blobs

LIMITS = SizeLimits(cells=10**6, transitions=10**6)
STATE_COUNT, ACTION_COUNT = 6, 3  # no log visits the last state
BATCH_COUNT, EPISODES_PER_BATCH = 4, 12

POLICY = {"probabilities": [[0.25, 0, 0.75]] * STATE_COUNT}
SETTING_VALUES = {
    "visits": ["first", "every", "initial"],
    "truncation": ["bootstrap", "terminal"],
    "recency": [2.0],
    "step_size": [0.1],
    "epsilon_decay": [5.0],
    "estimator": [
        "ordinary",
        "per_decision",
        "discounting_aware_weighted",
        "discounting_aware_ordinary",
        "doubly_robust",
    ],
    "half_life_steps": [50.0],
    "initial_policy": [POLICY],
    "baseline": [POLICY],
    "target_policy": [POLICY],
}


@dataclass
class Case:
    """An algorithm with its settings, an MDP and a seeded log.

    `variant` is "plain", "open" (states are labels), "masked" (the log has legal actions and
    durations), "undiscounted", "average_reward", "extreme" (the weights overflow float64) or
    "sparse" (the MDP has many more states than the log visits).
    """

    algorithm_name: str
    variant: str
    settings: dict = field(default_factory=dict)

    def __str__(self):
        settings = (k if v is POLICY else f"{k}={v}" for k, v in self.settings.items())
        return "-".join([self.algorithm_name, self.variant, *settings])

    @cached_property
    def states(self):
        """The states as a client sends them."""
        return [f"s{i}" if self.variant == "open" else i for i in range(STATE_COUNT)]

    def create_algorithm(self):
        objective = {"gamma": 1.0 if self.variant == "undiscounted" else 0.9}
        if self.variant == "average_reward":
            objective = {"objective": "average_reward"}
        spaces = {"open": {"open": True}, "sparse": {"size": 50_000}}
        space = spaces.get(self.variant, {"size": STATE_COUNT})
        mdp = Mdp(MdpSpec(name="m", states=space, actions={"size": ACTION_COUNT}, **objective))

        traits, settings = ALGORITHMS[self.algorithm_name], dict(self.settings)
        if not traits.supports_control and "target_policy" in traits.settings:
            settings["target_policy"] = POLICY
        rows = {"states": self.states, "otherwise": "uniform"}
        settings |= {k: v | rows for k, v in settings.items() if v is POLICY}
        spec = LearnerSpec(name="l", mdp="m", algorithm=self.algorithm_name, **settings)
        table = next(iter(spec.input_policies.values()), None)
        policy = table and FixedPolicy.from_input(table, mdp, "", LIMITS.cells)
        return create_algorithm(mdp, spec, policy)

    @cached_property
    def batches(self):
        """By sequence number. Each batch visits one more state than the one before."""
        rng = np.random.default_rng(0)
        return {i: self._generate_batch(rng, state_count=i + 1) for i in range(1, BATCH_COUNT + 1)}

    def _generate_batch(self, rng, state_count):
        offsets = compute_offsets(rng.integers(1, 8, EPISODES_PER_BATCH))
        step_count = offsets[-1]
        states = rng.integers(state_count, size=step_count, dtype=np.int32)
        actions = rng.integers(ACTION_COUNT, size=step_count, dtype=np.int32)
        rewards = rng.normal(size=step_count) + (states == actions)
        probabilities = np.full(step_count, 1 / ACTION_COUNT)
        finals = rng.integers(state_count, size=EPISODES_PER_BATCH, dtype=np.int32)
        finals[rng.random(EPISODES_PER_BATCH) < 0.7] = FINAL_TERMINATED
        optional = {}
        if self.variant == "open":
            optional["labels"] = self.states[:state_count]
        elif self.variant == "extreme":
            rewards, probabilities = rewards * 1e99, probabilities * 1e-100
        elif self.variant == "masked":  # action 0, and one that depends on the state
            other_actions = 1 + states % 2
            actions, probabilities = np.where(actions, other_actions, 0), np.full(step_count, 0.5)
            optional = {
                "legal_offsets": 2 * np.arange(step_count + 1),
                "legal_actions": np.stack([0 * states, other_actions], axis=1).ravel(),
                "durations": rng.choice([0.5, 1.0, 3.0], step_count),
            }
        return Batch(offsets, states, actions, rewards, finals, probabilities, **optional)

    def train(self, algorithm=None, jobs=((1,), (2,), (3,), (4,))):
        """Apply each job, a group of sequence numbers, as one delta."""
        algorithm = algorithm or self.create_algorithm()
        for job in jobs:
            delta, failures = compute_delta(algorithm, {i: self.batches[i] for i in job}, LIMITS)
            assert not failures
            algorithm.apply_delta(delta, job[-1])
        return algorithm

    def read_results(self, algorithm):
        """Return everything that the reader reports, with a row for each of `states`."""
        if not algorithm.spec.traits.tabular:
            snapshot = create_policy_snapshot(algorithm)
            behavior = snapshot.compute_probabilities(self.states, None, "behavior")
            return {"q": snapshot.compute_q(self.states, None), "behavior": behavior}
        reader, indices = algorithm.create_reader(), algorithm.states.encode(self.states)
        results = {
            "preferences": reader.get_preferences(indices),
            "visits": reader.get_state_visits(indices),
            "q": reader.compute_action_values(indices)._asdict(),
            "values": reader.compute_state_values(indices)._asdict(),
            "weights": reader.get_cumulative_weights(indices),
            "evaluation": has_running_estimate(algorithm)
            and evaluate_start_value(algorithm)._asdict(),
        }
        if not algorithm.spec.evaluates:
            snapshot = create_policy_snapshot(algorithm)
            results["behavior"] = snapshot.compute_probabilities(self.states, None, "behavior")
        return results


def create_policy_snapshot(algorithm):
    """Return the snapshot that serves `algorithm`."""
    if algorithm.spec.traits.tabular:
        return TabularPolicySnapshot(algorithm)
    mdp, version = algorithm.mdp, algorithm.version
    return NetworkSnapshot(mdp, version, algorithm.behavior, algorithm.input_policy)


def serialize_state(algorithm):
    return [blobs.pack_delta(delta) for delta in algorithm.iter_snapshot_deltas()]


def _iter_cases():
    for name in TABULAR_ALGORITHMS:
        traits = ALGORITHMS[name]
        for variant in "plain", "open", "masked", "undiscounted", "extreme":
            yield Case(name, variant)
        if traits.supports_average_reward:
            yield Case(name, "average_reward")
        for setting, default in traits.settings.items():
            for value in SETTING_VALUES.get(setting, ()):
                if value != default:
                    yield Case(name, "open" if value is POLICY else "masked", {setting: value})
                    if setting == "estimator":
                        yield Case(name, "extreme", {setting: value})


CASES = list(_iter_cases())
NETWORK_CASES = [  # few, since each takes several fits
    Case("fitted_q", "masked", {"half_life_steps": 50.0}),
    Case("fitted_q", "average_reward", {"baseline": POLICY}),
]
_QUICK_MODEL_CASES = "empirical_model-masked", "empirical_model-open-target_policy"


def dump_outputs():
    """Return the states and results of the cases as JSON, which keeps every bit of a number."""
    outputs = {}
    for case in CASES:
        # Without the JIT, each case of this algorithm takes seconds.
        if case.algorithm_name == "empirical_model" and str(case) not in _QUICK_MODEL_CASES:
            continue
        algorithm = case.train()
        outputs[str(case)] = list(algorithm.iter_snapshot_deltas()), case.read_results(algorithm)
    return json.dumps(outputs, default=lambda array: array.tolist())


if __name__ == "__main__":
    print(dump_outputs())
