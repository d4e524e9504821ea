"""One refit: rounds of computing targets from the replay buffer and regressing onto them."""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from monteq.algorithms.fitted_q import exploration, features, support
from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.dynamics import DynamicsModel
from monteq.algorithms.fitted_q.one_step import fit_one_step_q
from monteq.algorithms.fitted_q.q_function import QFunction
from monteq.algorithms.fitted_q.targets import TargetBuilder
from monteq.algorithms.fitted_q.trainable_network import (
    TrainableNetwork,
    limit_blas_threads,
)
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.core.arrays import Floats
from monteq.core.mdp import Mdp
from monteq.core.network import FeatureEncoding, Mlp, NetworkPolicy
from monteq.schemas.learners import LearnerSpec


class Objective(NamedTuple):
    gamma: float | None  # None for the average reward
    trace_decay: float = hp.TRACE_DECAY
    half_life_steps: float | None = None

    @classmethod
    def from_spec(cls, spec: LearnerSpec) -> Objective:
        """`spec` has its defaults applied."""
        trace_decay = hp.TRACE_DECAY if spec.trace_decay is None else float(spec.trace_decay)
        return cls(spec.gamma, trace_decay, spec.half_life_steps)


@dataclass
class _TrainerScalars:
    reward_rate: float = 0.0  # the estimated optimum, under the average-reward objective
    has_informative_rewards: float = False


class Trainer:
    """The networks, which each refit starts from. `to_vector` returns the whole state."""

    def __init__(self, mdp: Mdp, objective: Objective, vector: Floats | None = None) -> None:
        self._objective, self._encoding = objective, features.build_encoding(mdp)
        basis, feature_count = features.build_action_basis(mdp), len(self._encoding.kinds)
        self._q = QFunction(feature_count, basis, hp.Q_HIDDEN_UNITS)
        self._model = DynamicsModel(self._encoding, basis)
        self._support = TrainableNetwork(
            feature_count, hp.AUXILIARY_HIDDEN_UNITS, len(basis), hp.AUXILIARY_WEIGHT_DECAY
        )
        self._networks = self._q.network, self._model.network, self._support
        self._scalars = _TrainerScalars()
        if vector is not None and vector.any():
            sizes = np.cumsum([len(array) for array in self._list_arrays()])
            scalars, centers, scales, *parameters = np.split(vector.copy(), sizes[:-1])
            self._q.offset, self._q.scale, self._q.residual_variance, *rest = scalars.tolist()
            self._scalars = _TrainerScalars(*rest)
            self._encoding = self._encoding._replace(centers=centers, scales=scales)
            for network, values in zip(self._networks, parameters, strict=True):
                network.set_parameters(values)

    def to_vector(self) -> Floats:
        return np.concatenate(self._list_arrays())

    def _list_arrays(self) -> list[Floats]:
        scalars = self._q.offset, self._q.scale, self._q.residual_variance, *astuple(self._scalars)
        parameters = (network.get_parameters().astype(float) for network in self._networks)
        return [np.array(scalars), self._encoding.centers, self._encoding.scales, *parameters]

    @property
    def seeks_novelty(self) -> bool:
        return not self._scalars.has_informative_rewards

    @np.errstate(all="ignore")  # an overflow is detected at the end
    def refit(
        self,
        transitions: Transitions,
        seed: int,
        new_step_count: float,
        is_interactive: bool,
    ) -> NetworkPolicy | None:
        """Return the greedy policy, or None if the fit diverged. `transitions` has a step.

        Unless `is_interactive`, the policy is restricted to supported actions.
        """
        data = self._prepare_dataset(transitions, np.random.default_rng(seed))
        trace_decay = self._objective.trace_decay
        was_seeking_novelty = self.seeks_novelty
        self._scalars.has_informative_rewards = not (
            was_seeking_novelty and is_interactive and trace_decay != 1
        ) or exploration.has_informative_rewards(data)
        is_restart = not self._q.network.is_initialized or was_seeking_novelty != self.seeks_novelty
        round_count, minibatch_count = _plan_refit(data, math.inf if is_restart else new_step_count)
        total_minibatches = round_count * minibatch_count
        logged_rewards = self._apply_objective(data, is_restart)
        if is_restart:
            self._q.initialize(data)

        margin = 0.0
        if not is_interactive:
            support_minibatches = math.ceil(hp.SUPPORT_UPDATE_RATIO * total_minibatches)
            support.fit_support_network(self._support, data, support_minibatches)
            margin = support.compute_support_margin(data.effective_step_count)
            data.masks = support.exclude_unsupported_actions(self._support, data, margin)
        is_one_step = not data.discounts.any() and self._objective.gamma is not None
        if is_one_step and trace_decay != 1 and len(data.steps) >= hp.MIN_STACKING_STEPS:
            fit_one_step_q(self._q, data, minibatch_count)
        else:
            builder = TargetBuilder(data, self._q, trace_decay)
            self._run_rounds(builder, logged_rewards, round_count, minibatch_count)

        if self._has_diverged(logged_rewards):
            return None
        support_network = self._support.average.round_to_float32() if margin else None
        q_network, scale, offset = self._q.export_network(), self._q.scale, self._q.offset
        return NetworkPolicy(self._encoding, q_network, scale, offset, support_network, margin)

    def fit_action_logits(self, transitions: Transitions) -> tuple[FeatureEncoding, Mlp]:
        """Fit only the support network."""
        data = self._prepare_dataset(transitions, np.random.default_rng(0))
        support.fit_support_network(self._support, data, hp.ROUNDS * _plan_refit(data, 0)[1])
        return self._encoding, self._support.average.round_to_float32()

    def _run_rounds(
        self, builder: TargetBuilder, logged_rewards: Floats, round_count: int, minibatch_count: int
    ) -> None:
        data, sample_size = builder.data, minibatch_count * hp.MINIBATCH_SIZE
        uses_model = (
            builder.trace_decay < 1
            and not self.seeks_novelty
            and data.discounts.any()
            and not data.has_logged_masks  # those of a counterfactual state are unknown
            and len(self._q.basis) > 1
        )
        if uses_model:
            self._model.fit(data, math.ceil(hp.MODEL_UPDATE_RATIO * round_count * minibatch_count))
        model_weight, l2_factor = 0.0, hp.L2_FACTOR / data.effective_step_count
        for index in range(round_count):
            if uses_model and (index % hp.MODEL_WEIGHT_ROUNDS == 0 or not model_weight):
                model_weight = builder.compute_model_weight(self._model)
            steps, targets = builder.build_targets(sample_size, self._model, model_weight)
            self._q.regress(
                targets, data.shuffle(steps, sample_size), l2_factor, index / round_count
            )
            if self._objective.gamma is None and not self.seeks_novelty:
                self._scalars.reward_rate += builder.center_values()
                data.set_rewards(logged_rewards - self._scalars.reward_rate * data.durations)

    def _prepare_dataset(self, transitions: Transitions, random: np.random.Generator) -> Dataset:
        limit_blas_threads()
        encoding = features.standardize_encoding(self._encoding, transitions.coordinates)
        for network in self._networks:
            network.change_encoding(self._encoding, encoding)
        self._encoding = encoding
        return Dataset(transitions, encoding, self._objective.half_life_steps, random)

    def _apply_objective(self, data: Dataset, is_restart: bool) -> Floats:
        """Set the discounts and the rewards to learn from, and return the logged rewards."""
        gamma, logged_rewards = self._objective.gamma, data.rewards
        is_monte_carlo = self._objective.trace_decay == 1
        if gamma is None:
            horizon = hp.HORIZON_PER_ROOT_STEP * math.sqrt(data.effective_step_count)
            data.discounts *= min(1 - 1 / max(horizon, hp.MIN_HORIZON), hp.MAX_DISCOUNT)
        elif data.has_next.any():
            data.discounts *= gamma**data.durations
            mean_discount = data.discounts[data.has_next].mean()
            if mean_discount > hp.MAX_DISCOUNT and not is_monte_carlo:
                data.discounts *= hp.MAX_DISCOUNT / mean_discount
        if self.seeks_novelty:
            data.set_rewards(exploration.compute_novelty_rewards(data))
        elif gamma is None:
            if is_restart and (total_duration := data.durations.sum()):
                self._scalars.reward_rate = logged_rewards.sum() / total_duration
            data.set_rewards(logged_rewards - self._scalars.reward_rate * data.durations)
        elif not is_monte_carlo:
            data.set_rewards(logged_rewards)
        return logged_rewards

    def _has_diverged(self, logged_rewards: Floats) -> bool:
        """Whether a weight is not finite, or the fit is much worse than a constant would be."""
        q = self._q
        magnitude = max(abs(q.offset), np.abs(logged_rewards).max(), self.seeks_novelty)
        limit = hp.MAX_RELATIVE_ERROR * max(q.target_deviation, hp.NEGLIGIBLE_ERROR * magnitude)
        return not (np.isfinite(self.to_vector()).all() and q.fit_error <= limit)


def _plan_refit(data: Dataset, new_step_count: float) -> tuple[int, int]:
    """Return the number of rounds, and of minibatches in each.

    A refit that stands for several skipped ones has more rounds, so that a log converges in
    however many batches it arrives.
    """
    step_count = len(data.steps)
    growth_steps = max(hp.REFIT_GROWTH * step_count, hp.MIN_REFIT_STEPS)
    growth_count = max(min(new_step_count, step_count) / growth_steps, 1)
    round_count = min(hp.ROUNDS * growth_count, hp.MAX_ROUNDS)
    minibatch_count = min(
        hp.BASE_MINIBATCHES + hp.REFIT_GROWTH * data.effective_step_count / hp.STEPS_PER_MINIBATCH,
        hp.MAX_EPOCHS * step_count / hp.MINIBATCH_SIZE,
        hp.MAX_MINIBATCHES,
    )
    return round(round_count), max(math.ceil(minibatch_count), hp.MIN_MINIBATCHES)
