"""An `Mlp` with its optimizer state."""

from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.optimizer import (
    AdamSettings,
    Float32s,
    TrainingSet,
    train_minibatches,
)
from monteq.core.arrays import Floats, Ints
from monteq.core.network import LINEAR_RANGE, FeatureEncoding, Mlp

CHUNK_ROWS = 512  # the activations of this many rows stay in the CPU cache


@cache
def limit_blas_threads() -> None:
    """Use one thread from now on: it is faster at these sizes, and gives reproducible sums."""
    import scipy.linalg  # noqa: F401  # loads the BLAS that Numba calls, so that it is limited too

    threadpool_limits(1, "blas")


class TrainableNetwork:
    """`average`, the moving average of the weights, predicts and is all that is stored."""

    def __init__(self, inputs: int, hidden: int, outputs: int, weight_decay: float) -> None:
        self._weight_decay = weight_decay
        self.shape = inputs, hidden, outputs
        self._state = np.zeros((4, Mlp.count_parameters(*self.shape)), np.float32)
        self._step_count = 0
        self.current, self.average = (Mlp.from_vector(row, *self.shape) for row in self._state[:2])

    @property
    def is_initialized(self) -> bool:
        return bool(self._state[1].any())

    def get_parameters(self) -> Float32s:
        parameters: Float32s = self._state[1]
        return parameters

    def set_parameters(self, parameters: Floats | Float32s) -> None:
        self._state[:2], self._state[2:], self._step_count = parameters, 0, 0

    def initialize(self, inputs: Float32s, random: np.random.Generator) -> None:
        """Draw the hidden layers. Inputs that are constant in the sample `inputs` get weight 0."""
        hidden, is_varying = self.shape[1], np.ptp(inputs, axis=0) > 0
        total_square = max(float(np.square(inputs[:, is_varying]).mean(axis=0).sum()), 1)
        self._state[1] = 0
        weights = random.normal(
            0, (2 / total_square) ** 0.5, (np.count_nonzero(is_varying), hidden)
        )
        self.average.weights_1[: len(is_varying)][is_varying] = weights
        self.average.biases_1[:] = random.normal(size=hidden)
        self.average.weights_2[:] = random.normal(0, hidden**-0.5, (hidden, hidden))
        self.set_parameters(self._state[1])

    def predict(self, inputs: Float32s) -> Float32s:
        starts = range(0, max(len(inputs), 1), CHUNK_ROWS)
        return np.concatenate([self.average.predict(inputs[i : i + CHUNK_ROWS]) for i in starts])

    def train(
        self, data: TrainingSet, rows: Ints, l2_penalty: float, learning_rate: float
    ) -> float:
        """Train on consecutive minibatches of `rows`, and return the mean of the first loss."""
        settings = AdamSettings(
            learning_rate,
            self._weight_decay,
            float(l2_penalty),
            hp.AVERAGING_RATE,
            hp.WARMUP_STEPS,
        )
        minibatches = rows.reshape(-1, hp.MINIBATCH_SIZE)
        loss = train_minibatches(
            self._state, *self.shape[1:], data, minibatches, self._step_count, settings
        )
        self._step_count += len(minibatches)
        return loss

    def change_encoding(self, old: FeatureEncoding, new: FeatureEncoding) -> None:
        """Preserve the outputs in the linear range, if the encoding changes only moderately."""
        with np.errstate(over="ignore"):
            shifts = np.clip((new.centers - old.centers) / old.scales, -LINEAR_RANGE, LINEAR_RANGE)
            ratios = np.minimum(new.scales / old.scales, hp.MAX_RESCALING)
        for layers in self.current, self.average:
            for weights, biases in layers[:2], (layers.skip_weights, layers.biases_3):
                biases += shifts @ weights[: len(shifts)]
                weights[: len(shifts)] *= ratios[:, None]

    def transform_outputs(self, factor: float, first_output_shift: float) -> None:
        for layers in self.current, self.average:
            for array in layers.weights_3, layers.biases_3, layers.skip_weights:
                array *= factor
            layers.biases_3[0] += first_output_shift
