"""The encodings of states and actions."""

from itertools import combinations

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.optimizer import Float32s
from monteq.core.arrays import Floats
from monteq.core.mdp import Mdp
from monteq.core.network import LABEL_FEATURE, MISSING_FEATURE, NUMBER_FEATURE, FeatureEncoding

_MAX_SAMPLED_ROWS = 20_000
_CHUNK_ROWS = 4096
_MAX_MAGNITUDE = 1e150  # keeps the variance finite


def build_encoding(mdp: Mdp) -> FeatureEncoding:
    """Return the features of the MDP's states, with the numbers not yet standardized."""
    features = []
    for index, (_, kind, size) in enumerate(mdp.state_dimensions):
        if kind != "label":
            features.append((index, NUMBER_FEATURE, 0, 1))
        if kind == "continuous":
            features.append((index, MISSING_FEATURE, 0, 1))
        # A state that is a single integer is often an arbitrary id.
        if size and (kind == "label" or (kind == "integer" and len(mdp.state_dimensions) == 1)):
            limit = hp.MAX_LABEL_FEATURES
            for modulus in (size,) if size <= limit else (limit, limit - 1):
                features += [(index, LABEL_FEATURE, label, modulus) for label in range(modulus)]
    dimensions, kinds, centers, scales = np.array(features, np.int64).T.copy()
    return FeatureEncoding(dimensions, kinds, centers.astype(float), scales.astype(float))


def standardize_encoding(encoding: FeatureEncoding, coordinates: Floats) -> FeatureEncoding:
    """Center each number at its median, and scale it by a range of quantiles."""
    sample = coordinates[:: 1 + len(coordinates) // _MAX_SAMPLED_ROWS]
    centers, scales = encoding.centers.copy(), encoding.scales.copy()
    for feature in np.flatnonzero(encoding.kinds == NUMBER_FEATURE):
        values = sample[:, encoding.dimensions[feature]]
        values = np.clip(values[~np.isnan(values)], -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        if len(values):
            levels = 0.01, hp.SCALE_QUANTILE, 0.5, 1 - hp.SCALE_QUANTILE, 0.99
            lowest, low, centers[feature], high, highest = np.quantile(values, levels)
            # The fallbacks apply to a number that is nearly always the same.
            scale = max((high - low) / 2, hp.MIN_RELATIVE_SCALE * (highest - lowest))
            scale = scale if high > low else (highest - lowest) / 4 or np.ptp(values) / 4
            scales[feature] = scale or abs(centers[feature]) or 1
    return encoding._replace(centers=centers, scales=scales)


def encode_rows(encoding: FeatureEncoding, coordinates: Floats) -> Float32s:
    features = np.empty((len(coordinates), len(encoding.kinds)), np.float32)
    for start in range(0, len(coordinates), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        features[chunk] = encoding.encode(coordinates[chunk])
    return features


def build_action_basis(mdp: Mdp) -> Float32s:
    """Return the `constants` of the ACTION_VALUE loss, whose first column is 1.

    Neighboring actions, and actions that agree in a dimension, share outputs and so their samples.
    """
    action_count, dimensions = mdp.actions.size, mdp.action_dimensions
    sizes = [size or 1 for _, _, size in dimensions]
    columns, slopes = [np.ones(action_count)], []
    for (_, kind, _), size, indices in zip(
        dimensions, sizes, np.unravel_index(np.arange(action_count), sizes), strict=True
    ):
        degree = min(hp.ACTION_DEGREE, size - 1)
        polynomials = np.polynomial.legendre.legvander(np.linspace(-1, 1, size)[indices], degree)
        scaled = (polynomials * hp.ACTION_DEGREE_DECAY ** np.arange(degree + 1)).T[1:]
        columns += list(scaled)
        slopes += list(scaled[:1])
        if kind == "label" and len(dimensions) > 1:
            columns += [hp.MIN_LABEL_OWN_SCALE * (indices == label) for label in range(size)]
    columns += [first * second for first, second in combinations(slopes, 2)]
    own_scale = hp.ACTION_OWN_SCALE / action_count
    if [kind for _, kind, _ in dimensions] == ["label"]:
        own_scale = max(own_scale, hp.MIN_LABEL_OWN_SCALE)
    return np.column_stack([*columns, np.full(action_count, own_scale)]).astype(np.float32)


def expand_action_outputs(outputs: Float32s, basis: Float32s) -> Float32s:
    """Map the last axis from the Q-network's outputs to the actions."""
    shared = basis.shape[1] - 1
    return outputs[..., :shared] @ basis[:, :shared].T + outputs[..., shared:-1] * basis[:, shared]
