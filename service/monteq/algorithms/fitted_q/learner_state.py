"""The state of a `fitted_q` learner apart from its replay buffer, and its change with a batch."""

import math
from dataclasses import astuple, dataclass, fields
from typing import Self

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.episodes import BatchArrays
from monteq.algorithms.fitted_q import exploration, features
from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.model_selection import SELECTION_SIZE, Criterion, ModelSelector
from monteq.algorithms.fitted_q.replay_buffer import ReplayBuffer
from monteq.algorithms.fitted_q.segment_statistics import DISCOUNTED_RETURN, measure_segments
from monteq.algorithms.fitted_q.trainer import Objective, Trainer
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.core.arrays import Floats
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.core.network import Mlp, NetworkPolicy
from monteq.core.network_behavior import (
    BASELINE_POLICY_ID,
    EXPLORATION_POLICY_ID,
    NO_POLICY_ID,
    NetworkBehavior,
)
from monteq.schemas.learners import LearnerSpec

_UNLIMITED_STEPS = 2**31 - 1


@dataclass
class Counters:
    row_count: float = 0  # appended to the replay buffer
    fitted_step_count: float = 0  # at the last refit
    rejected_fit_count: float = 0
    interactive_until_step: float = 0  # the last simulator segment leaves the buffer at this step
    total_duration: float = 0
    has_terminated: float = False
    seeks_novelty: float = False
    action_gap: float = 0  # of the latest network


def allocate_state_arrays(mdp: Mdp) -> dict[str, Floats]:
    """Return the arrays of an empty `LearnerState` by blob key, except for the totals."""
    feature_count, action_count = len(features.build_encoding(mdp).kinds), mdp.actions.size
    network_size = NetworkPolicy.HEADER_SIZE + 4 * feature_count
    for hidden in hp.Q_HIDDEN_UNITS, hp.AUXILIARY_HIDDEN_UNITS:
        network_size += Mlp.count_parameters(feature_count, hidden, action_count)
    return {
        "counters": np.zeros((1, len(fields(Counters)))),
        "selection": np.zeros((1, SELECTION_SIZE)),
        "trainer": np.zeros((1, len(Trainer(mdp, Objective(None)).to_vector()))),
        "networks": np.zeros((3, network_size)),  # the served policy, the challenger, the latest
    }


@dataclass
class LearnerState:
    """`spec` has its defaults applied."""

    mdp: Mdp
    spec: LearnerSpec
    totals: Floats
    counters: Counters
    selector: ModelSelector
    trainer_vector: Floats
    latest: NetworkPolicy | None

    @classmethod
    def from_arrays(cls, mdp: Mdp, spec: LearnerSpec, arrays: dict[str, Floats]) -> Self:
        """Return a state that shares no memory with `arrays`."""
        served, challenger, latest = (
            NetworkPolicy.from_vector(row) if row[0] else None for row in arrays["networks"]
        )
        selector = ModelSelector(
            arrays["selection"][0].copy(), served, challenger, spec.baseline is not None
        )
        counters, trainer_vector = Counters(*arrays["counters"][0].tolist()), arrays["trainer"][0]
        return cls(
            mdp, spec, arrays["totals"][0].copy(), counters, selector, trainer_vector.copy(), latest
        )

    def to_arrays(self, network_size: int) -> dict[str, Floats]:
        networks = np.zeros((3, network_size))
        policies = self.selector.served, self.selector.challenger, self.latest
        for row, policy in zip(networks, policies, strict=True):
            if policy:
                vector = policy.to_vector()
                row[: len(vector)] = vector
        return {
            "totals": self.totals[None],
            "counters": np.array([astuple(self.counters)], float),
            "selection": self.selector.vector[None],
            "trainer": self.trainer_vector[None],
            "networks": networks,
        }

    @property
    def step_count(self) -> float:
        return float(self.totals[totals.STEPS])

    @property
    def is_interactive(self) -> bool:
        """Whether a simulator tests the networks. Otherwise the steps are treated as a log."""
        return self.step_count < self.counters.interactive_until_step

    @property
    def is_continuing(self) -> bool:
        """Whether segments are parts of an endless run, rather than episodes."""
        is_long = self._mean_episode_length > hp.MAX_SEGMENT_STEPS and self.spec.bootstraps
        return not self.counters.has_terminated and (self.spec.average_reward or is_long)

    @property
    def criterion(self) -> Criterion:
        """The measure by which policies are compared.

        A discount near 1 stands in for the total reward, and hides most of a long episode.
        """
        if self.spec.average_reward:
            return "reward_rate"
        mean_duration = self.counters.total_duration / max(self.step_count, 1)
        if self.spec.discount**mean_duration < hp.MIN_SCORE_DISCOUNT:
            return "discounted_return"
        return "reward_rate" if self.is_continuing else "score"

    @property
    def value(self) -> float:
        """The served policy's measured value under the objective, or NaN."""
        statistics = self.selector.served_statistics
        if self.spec.average_reward:
            return statistics.reward_rate.mean
        return math.nan if self.is_continuing else statistics.discounted_return.mean

    @property
    def _mean_episode_length(self) -> float:
        return self.step_count / max(float(self.totals[totals.EPISODES]), 1)

    def add_batch(self, batch: Batch, buffer: ReplayBuffer) -> float:
        """Learn from `batch`, and return the sum of the returns of the episodes that it starts."""
        counters, selector, half_life = self.counters, self.selector, self.spec.half_life_steps
        was_continuing, previous_criterion = self.is_continuing, self.criterion
        steps = BatchArrays.from_batch(batch)
        measures = measure_segments(steps, self.spec.discount, hp.BURN_IN_FRACTION, self.totals)
        buffer.append(Transitions.from_batch(self.mdp, batch, self.spec.bootstraps))
        counters.row_count = buffer.row_count
        counters.total_duration += batch.durations.sum() if len(batch.durations) else batch.steps
        counters.has_terminated = counters.has_terminated or FINAL_TERMINATED in batch.finals
        policy_ids = _get_segment_policy_ids(batch)
        if EXPLORATION_POLICY_ID in policy_ids or BASELINE_POLICY_ID in policy_ids:
            counters.interactive_until_step = self.step_count + buffer.capacity

        is_start = ~batch.continued if len(batch.continued) else np.ones(batch.episodes, bool)
        policy_ids[~(is_start | was_continuing)] = NO_POLICY_ID
        decay_factor = 0.5 ** (batch.steps / half_life) if half_life else 1.0
        selector.add_segments(policy_ids, measures, decay_factor)
        if self.is_continuing != was_continuing:
            selector.reset_statistics()
        elif self.criterion != previous_criterion:
            selector.reset_reference()

        if self._is_refit_due(min(buffer.capacity, half_life or math.inf)):
            self._refit(buffer.read_rows())
        is_tested = self.is_interactive and not counters.seeks_novelty
        if self.latest and (is_tested or selector.follows_baseline):
            remembered_steps = min(self.step_count, buffer.capacity, 2 * (half_life or math.inf))
            selector.update(self.latest, self.criterion, remembered_steps)
        elif self.latest and self.spec.baseline is None:
            selector.serve_untested(self.latest)
        return float(measures[is_start, DISCOUNTED_RETURN].sum())

    def _is_refit_due(self, memory_steps: float) -> bool:
        fitted = self.counters.fitted_step_count
        interval = min(hp.REFIT_GROWTH * fitted, hp.MAX_REFIT_MEMORY_FRACTION * memory_steps)
        return self.step_count - fitted >= max(interval, min(hp.MIN_REFIT_STEPS, fitted))

    def _refit(self, transitions: Transitions) -> None:
        if not transitions.has_steps:
            return
        counters = self.counters
        trainer = Trainer(self.mdp, Objective.from_spec(self.spec), self.trainer_vector)
        new_step_count = self.step_count - counters.fitted_step_count
        policy = trainer.refit(
            transitions, int(self.step_count), new_step_count, self.is_interactive
        )
        counters.fitted_step_count = self.step_count
        self.totals[totals.OVERFLOWED] = policy is None
        if policy is None:  # keep the last network, and start the next refit from new weights
            counters.rejected_fit_count += 1
            self.trainer_vector = np.zeros_like(self.trainer_vector)
        else:
            self.latest, self.trainer_vector = policy, trainer.to_vector()
            counters.seeks_novelty = trainer.seeks_novelty
            counters.action_gap = exploration.measure_action_gap(policy, transitions)

    def build_behavior(self) -> NetworkBehavior:
        selector = self.selector
        epsilon = exploration.compute_epsilon(self.step_count, selector.follows_baseline)
        epsilon = epsilon if self.spec.epsilon is None else float(self.spec.epsilon)
        segment_steps = min(hp.SEGMENT_FRACTION * self.step_count, hp.MAX_SEGMENT_STEPS)
        exploration_steps = evaluation_steps = max(int(segment_steps), hp.MIN_SEGMENT_STEPS)
        if not self.is_continuing:  # a limit is still needed, since a greedy policy may cycle
            evaluation_steps = int(max(hp.MAX_SEGMENT_STEPS, 2 * self._mean_episode_length))
        if not self.spec.bootstraps:
            exploration_steps = evaluation_steps = _UNLIMITED_STEPS
        served_fraction, challenger_fraction = selector.get_segment_fractions()
        if self.counters.seeks_novelty and not selector.follows_baseline:
            served_fraction = challenger_fraction = 0.0  # all policies would score the same
        return NetworkBehavior(
            action_count=self.mdp.actions.size,
            served=selector.served,
            challenger=selector.challenger,
            latest=self.latest,
            follows_baseline=selector.follows_baseline,
            served_fraction=served_fraction,
            challenger_fraction=challenger_fraction,
            epsilon=epsilon,
            action_biases=exploration.draw_action_biases(
                self.counters.action_gap * (self.spec.epsilon is None),
                self.mdp.actions.size,
                int(self.step_count),
            ),
            repeat_start_probability=hp.REPEAT_START_FACTOR * epsilon,
            repeat_offset=hp.REPEAT_OFFSET,
            max_repeat_count=hp.MAX_CONTINUING_REPEAT_COUNT
            if self.is_continuing and not self.counters.seeks_novelty
            else hp.MAX_REPEAT_COUNT,
            is_continuing=self.is_continuing,
            exploration_steps=exploration_steps,
            evaluation_steps=evaluation_steps,
        )


def _get_segment_policy_ids(batch: Batch) -> Floats:
    """Return each episode's policy id, or NO_POLICY_ID if its steps have several."""
    if not len(batch.policy_ids):
        return np.full(batch.episodes, float(NO_POLICY_ID))
    lowest = np.minimum.reduceat(batch.policy_ids, batch.offsets[:-1])
    highest = np.maximum.reduceat(batch.policy_ids, batch.offsets[:-1])
    return np.where(lowest == highest, lowest, NO_POLICY_ID)
