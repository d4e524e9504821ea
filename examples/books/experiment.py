"""An experiment's client and random generator. Its MDPs and learners are deleted on exit."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from examples.books.environment import Array, TabularEnvironment
from monteq import Client
from monteq.client import Learner


class Experiment(ExitStack):
    def __init__(self, url: str | None = None, seed: int = 0) -> None:
        super().__init__()
        self.client = self.enter_context(Client(url))
        self.rng = np.random.default_rng(seed)

    def create_mdp(self, **spec: Any) -> str:
        name = self.client.create_mdp(_make_unique_name(), **spec).name
        self.callback(self.client.delete_mdp, name)
        return name

    def create_learner(self, mdp: str, algorithm: Any, **settings: Any) -> Learner:
        learner = self.client.create_learner(
            _make_unique_name(), mdp=mdp, algorithm=algorithm, **settings
        )
        self.callback(learner.delete)
        return learner

    def send_exploring_starts(
        self,
        environment: TabularEnvironment,
        learner: Learner,
        episode_count: int,
        max_steps: int = 10_000,
    ) -> None:
        """Send episodes that begin with the service's (state, action) starts, then are greedy."""
        starts = learner.starts(episode_count, seed=int(self.rng.integers(2**31)))
        policy = learner.policy("behavior").probabilities
        arrays = environment.sample_episodes(
            policy, starts.states, self.rng, starts.actions, max_steps
        )
        learner.send_arrays(**arrays)

    def run_importance_sampling(
        self,
        environment: TabularEnvironment,
        target: Array,
        start_state: int,
        run_count: int,
        episode_counts: Sequence[int],
    ) -> dict[str, Array]:
        """Estimate the value of `start_state` under `target` from uniformly random episodes.

        Return an array of shape (len(episode_counts), run_count) for each estimator. The runs are
        copies of the environment with disjoint states, so one learner serves all of them.
        """
        state_count, action_count = target.shape
        mdp = self.create_mdp(
            states=run_count * state_count, actions=action_count, gamma=environment.gamma
        )
        settings = {"target_policy": {"probabilities": np.tile(target, (run_count, 1))}}
        learners = {
            estimator: self.create_learner(
                mdp, "off_policy_prediction", estimator=estimator, **settings
            )
            for estimator in ("ordinary", "weighted")
        }
        curves: dict[str, list[Array]] = {estimator: [] for estimator in learners}
        uniform = np.full(target.shape, 1 / action_count)
        for episode_count in np.diff([0, *episode_counts]):
            arrays = environment.sample_episodes(
                uniform, np.full(run_count * episode_count, start_state), self.rng
            )
            arrays["states"] += state_count * np.arange(run_count).repeat(episode_count).repeat(
                arrays["lengths"]
            )
            probabilities = np.full(len(arrays["states"]), 1 / action_count)
            for estimator, learner in learners.items():
                learner.send_arrays(**arrays, behavior_probabilities=probabilities)
                curves[estimator].append(learner.values().values[start_state::state_count])
        return {estimator: np.array(curve) for estimator, curve in curves.items()}


def get_log_spaced_counts(max_count: int, point_count: int) -> list[int]:
    return np.unique(np.geomspace(1, max_count, point_count).round().astype(int)).tolist()


def _make_unique_name() -> str:
    return f"books-{uuid.uuid4().hex[:12]}"
