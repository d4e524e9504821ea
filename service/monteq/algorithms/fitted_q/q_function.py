"""The Q-network in units of reward, and its regression onto targets."""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.features import expand_action_outputs
from monteq.algorithms.fitted_q.optimizer import ACTION_VALUE, Float32s, TrainingSet
from monteq.algorithms.fitted_q.trainable_network import CHUNK_ROWS, TrainableNetwork
from monteq.core.arrays import Floats, Ints
from monteq.core.network import Mlp

_MIN_RELATIVE_SCALE = 1e-6  # of the largest target, for targets that are nearly constant
_MAX_OUTPUT_FACTOR = 1e3


class Targets(NamedTuple):
    """The columns of `values` and `weights` are the terms of the ACTION_VALUE loss."""

    features: Float32s
    actions: Ints  # (rows, 2): the logged action and an alternative
    values: Floats  # (rows, 3): the λ-return, the alternative's advantage and the state value
    weights: Floats


class QFunction:
    """Q = offset + scale · output. The last output estimates the value of the state alone."""

    def __init__(self, feature_count: int, basis: Float32s, hidden: int) -> None:
        self.basis = basis
        self.network = TrainableNetwork(feature_count, hidden, sum(basis.shape), hp.WEIGHT_DECAY)
        self.offset = self.scale = self.target_deviation = 0.0
        self.residual_variance = 0.0  # of the standardized λ-returns, in the last round

    @property
    def fit_error(self) -> float:
        """The root mean squared error of the last round, in units of reward."""
        return self.scale * math.sqrt(self.residual_variance)

    def initialize(self, data: Dataset) -> None:
        self.network.initialize(data.features, data.random)
        self.offset = self.scale = self.residual_variance = 0.0

    def predict_actions(self, features: Float32s, actions: Ints) -> Floats:
        q = np.empty(len(actions))
        for start in range(0, len(actions), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            q[chunk] = np.take_along_axis(
                self.predict(features[chunk])[0], actions[chunk, None], 1
            ).T
        return q

    def predict(self, features: Float32s) -> tuple[Floats, Floats]:
        """Return Q (rows, actions) and the state values (rows,)."""
        outputs = self.network.predict(features)
        q = expand_action_outputs(outputs, self.basis).astype(float)
        values = outputs[:, -1].astype(float) + outputs[:, 0]
        return self.offset + self.scale * q, self.offset + self.scale * values

    def regress(self, targets: Targets, order: Ints, l2_factor: float, progress: float) -> None:
        """Standardize the targets while preserving the outputs (PopArt; van Hasselt et al. 2016).

        The L2 penalty is `l2_factor` times the residual variance. The learning rate falls with
        `progress`, the completed fraction of the refit, and with the residual variance.
        """
        returns, weights = targets.values[:, 0], targets.weights[:, 0]
        offset = float(np.average(returns, weights=weights))
        magnitude = float(np.abs(returns).max()) or 1.0
        variance = np.average(((returns - offset) / magnitude) ** 2, weights=weights)
        self.target_deviation = magnitude * math.sqrt(variance)
        scale = max(self.target_deviation, self.fit_error, _MIN_RELATIVE_SCALE * magnitude)
        shift = np.clip((self.offset - offset) / scale, -hp.MAX_RESCALING, hp.MAX_RESCALING)
        self.network.transform_outputs(min(self.scale / scale, _MAX_OUTPUT_FACTOR), shift)
        self.offset, self.scale = offset, scale
        training_set = TrainingSet(
            ACTION_VALUE,
            targets.features,
            ((targets.values - [offset, 0, offset]) / scale).astype(np.float32),
            targets.weights.astype(np.float32),
            targets.actions,
            self.basis,
        )
        l2_penalty = l2_factor * min(self.residual_variance, 1)
        learning_rate = float(np.interp(progress, (0, 1), hp.LEARNING_RATES))
        learning_rate /= 1 + min(self.residual_variance, 1) / hp.LEARNING_RATE_NOISE
        self.residual_variance = self.network.train(training_set, order, l2_penalty, learning_rate)

    def export_network(self) -> Mlp:
        """Return the network with one output for each action."""
        layers = self.network.average
        last_layer = (expand_action_outputs(array, self.basis) for array in layers[4:])
        return Mlp(*layers[:4], *last_layer).round_to_float32()
