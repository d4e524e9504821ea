"""A one-step model that predicts how another action would have changed a logged step.

Only the difference between two predictions is used. It is added to the logged outcome, so both
actions share the step's noise (common random numbers; compare Buesing et al. 2019).
"""

from typing import NamedTuple

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.optimizer import HUBER, Float32s, TrainingSet
from monteq.algorithms.fitted_q.trainable_network import TrainableNetwork
from monteq.core.arrays import Floats, Ints
from monteq.core.network import NUMBER_FEATURE, FeatureEncoding

_REWARD, _DURATION, _IS_TERMINAL = -3, -2, -1  # the outputs after the changes of the features
_MAX_TRAINING_ROWS = 2**16
_RESIDUAL_ROWS = 1024


class Outcomes(NamedTuple):
    """Predicted outcomes of steps that do not terminate, or differences between them."""

    feature_changes: Floats
    rewards: Floats


class DynamicsModel:
    def __init__(self, encoding: FeatureEncoding, action_basis: Float32s) -> None:
        action_count, feature_count = len(action_basis), len(encoding.kinds)
        one_hot_size = action_count if action_count <= hp.MAX_LABEL_FEATURES else 0
        one_hot = np.eye(action_count, one_hot_size, dtype=np.float32) * action_basis[:, -1:]
        self._action_features = np.hstack([3 * action_basis[:, 1:-1], one_hot])
        self._is_indicator = np.append(encoding.kinds != NUMBER_FEATURE, [False, True, True])
        self._tolerances = np.where(self._is_indicator, hp.MAX_LABEL_CHANGE, np.inf)
        self._tolerances[_DURATION:] = hp.MAX_TIMING_CHANGE
        inputs = feature_count + self._action_features.shape[1]
        self.network = TrainableNetwork(
            inputs, hp.AUXILIARY_HIDDEN_UNITS, feature_count + 3, hp.AUXILIARY_WEIGHT_DECAY
        )
        self._means, self._scales = np.zeros((2, feature_count + 3))  # of the outputs; set by `fit`

    def fit(self, data: Dataset, minibatch_count: int) -> None:
        """Weight each output by its inverse residual variance, as a Gaussian likelihood does."""
        rows = data.steps
        if len(rows) > _MAX_TRAINING_ROWS:
            rows = np.sort(data.random.choice(rows, _MAX_TRAINING_ROWS, replace=False))
        has_next = data.has_next[rows]
        if not has_next.any():  # the sample has missed the few such steps
            return
        inputs = self._build_inputs(data, rows, data.actions[rows])
        if not self.network.is_initialized:
            self.network.initialize(inputs, data.random)
        changes = data.features[rows + has_next] - data.features[rows]
        durations = data.durations[rows] / (data.durations[rows].mean() or 1)
        outputs = np.column_stack([changes, data.rewards[rows], durations, ~has_next])
        self._means = outputs[has_next].mean(axis=0)
        is_varying = np.append(np.ptp(outputs[has_next, :-1], axis=0) > 0, not has_next.all())
        self._scales = np.where(self._is_indicator, 1, outputs[has_next].std(axis=0)) * is_varying
        targets = ((outputs - self._means) / np.where(self._scales, self._scales, np.inf)).astype(
            "f4"
        )
        is_known = np.outer(has_next, is_varying)
        is_known[:, _IS_TERMINAL] = True
        targets[~is_known] = 0
        row_count = -(-minibatch_count // hp.MODEL_PHASES) * hp.MINIBATCH_SIZE
        for _ in range(hp.MODEL_PHASES):
            sample = data.shuffle(rows, _RESIDUAL_ROWS)
            errors = (self.network.predict(inputs[sample]) - targets[sample]) * is_known[sample]
            variances = np.square(errors).mean(axis=0)
            precisions = 1 / (variances + hp.MODEL_VARIANCE_FLOOR)
            thresholds = np.where(
                self._is_indicator, 1, hp.MODEL_HUBER_THRESHOLD * precisions**-0.5
            )
            training_set = TrainingSet(
                HUBER,
                inputs,
                targets,
                (is_known * precisions).astype(np.float32),
                np.zeros((0, 2), np.int64),
                thresholds[None].astype(np.float32),
            )
            l2_penalty = hp.MODEL_L2_FACTOR / data.effective_step_count
            self.network.train(
                training_set, data.shuffle(rows, row_count), l2_penalty, hp.AUXILIARY_LEARNING_RATE
            )

    def predict_outcomes(self, data: Dataset, rows: Ints) -> Outcomes:
        return _split_outputs(self._means + self._predict(data, rows, data.actions[rows]))

    def predict_effects(self, data: Dataset, rows: Ints, actions: Ints) -> tuple[Outcomes, Floats]:
        """Return the effects of taking `actions` instead of the logged ones, and their weights.

        An effect on a label, a missing value, the duration or termination is not additive, and
        lowers the weight.
        """
        effects = self._predict(data, rows, actions) - self._predict(data, rows, data.actions[rows])
        return _split_outputs(effects), 1 / (1 + np.square(effects / self._tolerances).max(axis=1))

    def _predict(self, data: Dataset, rows: Ints, actions: Ints) -> Floats:
        outputs: Floats = self._scales * self.network.predict(
            self._build_inputs(data, rows, actions)
        )
        return outputs

    def _build_inputs(self, data: Dataset, rows: Ints, actions: Ints) -> Float32s:
        return np.hstack([data.features[rows], self._action_features[actions]])


def _split_outputs(outputs: Floats) -> Outcomes:
    return Outcomes(outputs[:, :_REWARD], outputs[:, _REWARD])
