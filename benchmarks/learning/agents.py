"""Adapters from Monteq's learners to the `Agent` protocol: in process, or over HTTP."""

import math
import uuid
from typing import Any

import numpy as np

from benchmarks.learning.binned_tasks import BinnedTask
from benchmarks.learning.calibration import AgentEstimates
from benchmarks.learning.dynamics import NO_ACTION, Floats, Ints, Task
from benchmarks.learning.simulator import Episodes
from benchmarks.learning.tasks import AnyTask
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.model_based.readers import ModelBasedReader
from monteq.algorithms.policy_snapshot import TabularPolicy
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.update import compute_delta
from monteq.client import Client
from monteq.client.array_batches import build_batch_from_arrays
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels
from monteq.evaluation.learners import LearnerEvaluator
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

LIMITS = SizeLimits(cells=10**7, transitions=10**7)
TIMEOUT_SECONDS = 60
SUBSTITUTE_GAMMA = 0.99  # for a learner that does not support the average reward


class InProcessAgent:
    """A learner without a server. `settings` are fields of `LearnerSpec`."""

    def __init__(self, task: AnyTask, **settings: Any) -> None:
        mdp = Mdp(MdpSpec(name="task", **_build_mdp_fields(task, settings)))
        spec = LearnerSpec(name="learner", mdp="task", **settings)
        policy_input = spec.baseline or spec.initial_policy
        policy = policy_input and FixedPolicy.from_input(policy_input, mdp, "", LIMITS.cells)
        self.task, self.algorithm = task, create_algorithm(mdp, spec, policy)
        self.batches: list[Batch] = []
        self._refresh_snapshot()

    def _refresh_snapshot(self) -> None:
        algorithm, labels = self.algorithm, self.task.labels
        self.snapshot = TabularPolicy(algorithm)
        self._state_indices = (
            algorithm.states.encode(labels) if labels else np.arange(self.task.state_count)
        )

    def learn(self, episodes: Episodes) -> None:
        version = self.algorithm.version + 1
        batch = build_batch_from_arrays(
            self.algorithm.mdp, **_build_episode_columns(self.task, episodes)
        )
        delta, failures = compute_delta(self.algorithm, {version: batch}, LIMITS)
        assert not failures
        self.batches.append(batch)
        self.algorithm.apply_delta(delta, version)
        self._refresh_snapshot()

    def get_behavior_policy(self) -> Floats:
        return self.snapshot.compute_probabilities(
            self._state_indices, self.task.illegal_mask, "behavior", None
        )

    def get_greedy_actions(self) -> Ints:
        return self.snapshot.get_greedy_actions(self._state_indices, self.task.illegal_mask)

    def estimate_headroom(self) -> float:
        reader = self.snapshot.reader
        return reader.estimate_headroom() if isinstance(reader, ModelBasedReader) else math.nan

    def get_estimates(self) -> AgentEstimates:
        reader = self.snapshot.reader
        values = reader.compute_state_values(self._state_indices)
        q = reader.compute_action_values(self._state_indices)
        arrays = values.values, values.standard_errors, q.values, q.standard_errors, q.visits
        result = LearnerEvaluator.from_batches(self.algorithm, self.batches).evaluate_own_policy()
        result = result._replace(headroom=self.estimate_headroom())
        return AgentEstimates(*arrays, *_extract_evaluation_fields(result))


class HttpAgent:
    def __init__(self, client: Client, task: AnyTask, **settings: Any) -> None:
        name, self.task = uuid.uuid4().hex, task
        client.create_mdp(name, **_build_mdp_fields(task, settings))
        self.learner = client.create_learner(name, mdp=name, **settings)

    def learn(self, episodes: Episodes) -> None:
        self.learner.send_arrays(
            **_build_episode_columns(self.task, episodes), wait=TIMEOUT_SECONDS
        )

    def get_behavior_policy(self) -> Floats:
        policy = self.learner.policy("behavior")
        return self._reorder_rows(policy.states, policy.probabilities, 1)

    def get_greedy_actions(self) -> Ints:
        policy = self.learner.policy()
        actions = [NO_ACTION if action is None else action for action in policy.greedy]
        return self._reorder_rows(policy.states, np.array(actions), NO_ACTION)

    def estimate_headroom(self) -> float:
        headroom = self.learner.evaluation().headroom
        return math.nan if headroom is None else headroom

    def get_estimates(self) -> AgentEstimates:
        values, q = self.learner.values(), self.learner.q()
        arrays = values.values, values.standard_errors, q.q, q.standard_errors
        return AgentEstimates(
            *(self._reorder_rows(q.states, rows, np.nan) for rows in arrays),
            self._reorder_rows(q.states, q.visits, 0),
            *_extract_evaluation_fields(self.learner.evaluation()),
        )

    def _reorder_rows(self, states: list[Any], rows: Any, fill_value: float) -> Any:
        """Reorder `rows` by task state. Open spaces list only seen states, in first-seen order."""
        if not self.task.labels:
            return rows
        fill_row = np.full((1, *rows.shape[1:]), fill_value)
        return np.concatenate([rows, fill_row])[Labels(states).encode(self.task.labels)]


def _extract_evaluation_fields(evaluation: Any) -> Floats:
    names = "lower", "upper", "headroom", "value"
    return np.array([getattr(evaluation, name, None) for name in names], np.float64)


def _build_mdp_fields(task: AnyTask, settings: dict[str, Any]) -> dict[str, Any]:
    states: dict[str, Any] = {"open": True} if task.labels else {"size": task.state_count}
    if isinstance(task, BinnedTask):
        dimensions = [
            {"name": name, "low": low, "high": high, "bins": bins}
            for name, (low, high, bins) in task.dimensions.items()
        ]
        states = {"dimensions": dimensions}
    spaces = {"states": states, "actions": {"size": task.action_count}}
    if not (isinstance(task, Task) and task.is_average_reward):
        return spaces | {"gamma": task.gamma}
    if settings.get("algorithm", "empirical_model") == "empirical_model":
        return spaces | {"objective": "average_reward"}
    return spaces | {"gamma": SUBSTITUTE_GAMMA}


def _build_episode_columns(task: AnyTask, episodes: Episodes) -> dict[str, Any]:
    states, final_states, legal_mask = episodes.states, episodes.final_states, None
    if isinstance(task, BinnedTask):
        states, final_states = episodes.measurements, episodes.final_measurements
    elif task.labels:
        legal_mask = ~task.illegal_mask[states]
        states, final_states = (
            [task.labels[state] for state in indices.tolist()] for indices in (states, final_states)
        )
    return {
        "lengths": np.diff(episodes.offsets),
        "states": states,
        "actions": episodes.actions,
        "rewards": episodes.rewards,
        "behavior_probabilities": episodes.probabilities,
        "legal_actions": legal_mask,
        "truncated": episodes.truncated,
        "final_states": final_states,
    }
