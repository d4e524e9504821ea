"""The actions that a log supports, from a network that predicts the logged action."""

import math

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.optimizer import CROSS_ENTROPY, TrainingSet
from monteq.algorithms.fitted_q.trainable_network import CHUNK_ROWS, TrainableNetwork
from monteq.algorithms.fitted_q.transitions import unpack_masks


def fit_support_network(network: TrainableNetwork, data: Dataset, minibatch_count: int) -> None:
    if not network.is_initialized:
        network.initialize(data.features, data.random)
    unused = np.zeros((0, 0), np.float32)
    actions = data.actions[:, None].copy()
    training_set = TrainingSet(CROSS_ENTROPY, data.features, unused, unused, actions, unused)
    rows = data.sample_rows(data.steps, minibatch_count * hp.MINIBATCH_SIZE)
    network.train(
        training_set,
        rows,
        hp.SUPPORT_L2_FACTOR / data.effective_step_count,
        hp.AUXILIARY_LEARNING_RATE,
    )


def compute_support_margin(step_count: float) -> float:
    """Return the `support_margin` of a policy. A longer log supports rarer actions."""
    low, high = hp.SUPPORT_RATIOS
    return -math.log(min(max(hp.SUPPORT_FACTOR / math.sqrt(step_count), low), high))


def exclude_unsupported_actions(
    network: TrainableNetwork, data: Dataset, margin: float
) -> NDArray[np.uint8]:
    """Return `data.masks` with the unsupported actions added, by the rule of `NetworkPolicy`."""
    masks = np.empty_like(data.masks)
    for start in range(0, data.row_count, CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        logits = network.predict(data.features[chunk])
        logits[unpack_masks(data.masks[chunk], logits.shape[1])] = -np.inf
        masks[chunk] = np.packbits(logits < logits.max(axis=1, keepdims=True) - margin, axis=1)
    return masks
