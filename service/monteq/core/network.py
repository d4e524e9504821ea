"""The policy of a `fitted_q` learner: a feature encoding and a Q-network, in numpy only.

Weights are float32 values and are evaluated in float64, so that the service, the client and an
exported policy select the same actions.
"""

import base64
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Bools, Floats, Ints
from monteq.errors import InvalidInput

# The kinds of feature, for a coordinate x:
# - number: squash((x - center) / scale), or 0 if x is missing
# - missing: 1 if x is missing, else 0
# - label: 1 if x mod scale equals center, else 0
FEATURE_KINDS = ("number", "missing", "label")
NUMBER_FEATURE, MISSING_FEATURE, LABEL_FEATURE = range(3)
LINEAR_RANGE = 3.0  # `squash` is the identity up to this magnitude, and logarithmic beyond
MAX_STANDARD_SCORE = 1e6  # `squash` clips its argument here
MIN_NETWORK_POLICY_ID = 16  # smaller ids are reserved for policies that are not networks


def squash(scores: Floats) -> Floats:
    """Return sign(u) · (min(|u|, 3) + log(1 + max(|u| - 3, 0))), which damps outliers."""
    magnitudes = np.minimum(np.abs(scores), MAX_STANDARD_SCORE)
    linear = np.minimum(magnitudes, LINEAR_RANGE)
    squashed: Floats = np.copysign(linear + np.log1p(magnitudes - linear), scores)
    return squashed


class FeatureEncoding(NamedTuple):
    """The network's inputs. Each array has one entry for each feature."""

    dimensions: Ints  # the index of the coordinate that the feature reads
    kinds: Ints  # indices into FEATURE_KINDS
    centers: Floats
    scales: Floats

    def encode(self, coordinates: Floats) -> Floats:
        """Map coordinates (states, dimensions) to features (states, features)."""
        values = coordinates[:, self.dimensions]
        is_missing = np.isnan(values)
        with np.errstate(over="ignore"):
            numbers = squash((values - self.centers) / self.scales)
        numbers[is_missing] = 0
        features = np.where(self.kinds == NUMBER_FEATURE, numbers, is_missing)
        if (is_label := self.kinds == LABEL_FEATURE).any():
            remainders = values[:, is_label] % self.scales[is_label]
            features[:, is_label] = remainders == self.centers[is_label]
        return features


class Mlp(NamedTuple):
    """relu(relu(x W1 + b1) W2 + b2) W3 + b3 + x S. Matrices have the shape (inputs, outputs)."""

    weights_1: NDArray[Any]
    biases_1: NDArray[Any]
    weights_2: NDArray[Any]
    biases_2: NDArray[Any]
    weights_3: NDArray[Any]
    biases_3: NDArray[Any]
    skip_weights: NDArray[Any]

    @staticmethod
    def get_shapes(inputs: int, hidden: int, outputs: int) -> list[tuple[int, ...]]:
        layers = (inputs, hidden), (hidden, hidden), (hidden, outputs)
        return [*(shape for layer in layers for shape in (layer, layer[1:])), (inputs, outputs)]

    @classmethod
    def count_parameters(cls, inputs: int, hidden: int, outputs: int) -> int:
        return sum(map(math.prod, cls.get_shapes(inputs, hidden, outputs)))

    @classmethod
    def from_vector(cls, vector: NDArray[Any], inputs: int, hidden: int, outputs: int) -> Self:
        """Return views of the start of `vector`."""
        arrays, start = [], 0
        for shape in cls.get_shapes(inputs, hidden, outputs):
            arrays.append(vector[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return cls(*arrays)

    def round_to_float32(self) -> Mlp:
        """Return a float64 copy whose values are exactly representable in float32."""
        return Mlp(*(array.astype(np.float32).astype(np.float64) for array in self))

    def predict(self, features: NDArray[Any]) -> NDArray[Any]:
        hidden = np.maximum(features @ self.weights_1 + self.biases_1, 0)
        hidden = np.maximum(hidden @ self.weights_2 + self.biases_2, 0)
        outputs: NDArray[Any] = hidden @ self.weights_3 + self.biases_3
        outputs += features @ self.skip_weights
        return outputs


@dataclass(frozen=True, eq=False)
class NetworkPolicy:
    """The greedy policy of Q = q_offset + q_scale · q_network(features).

    A policy that was fitted to a log also has a `support_network`, whose outputs are the logits of
    the logged actions. An action is supported if its logit is at most `support_margin` below the
    largest legal one (discrete BCQ; Fujimoto et al. 2019).

    `coordinates` has the shape (states, dimensions), and `illegal` (states, actions).
    """

    HEADER_SIZE: ClassVar = 7  # of `to_vector`

    encoding: FeatureEncoding
    q_network: Mlp
    q_scale: float
    q_offset: float
    support_network: Mlp | None = None
    support_margin: float = 0.0

    @cached_property
    def policy_id(self) -> int:
        """A 48-bit hash of the parameters, so it is exact in JSON and in a float64 column."""
        digest = hashlib.blake2b(self.to_vector().astype("<f8").tobytes(), digest_size=6).digest()
        return max(int.from_bytes(digest), MIN_NETWORK_POLICY_ID)

    @property
    def action_count(self) -> int:
        return len(self.q_network.biases_3)

    def compute_q(self, coordinates: Floats) -> Floats:
        outputs: Floats = self.q_network.predict(self.encoding.encode(coordinates))
        return self.q_offset + self.q_scale * outputs

    def compute_preferences(self, coordinates: Floats, illegal: Bools | None = None) -> Floats:
        """Return Q, with unsupported actions below all others, in the order of their logits."""
        features = self.encoding.encode(coordinates)
        return self.q_offset + self.q_scale * self._rank_actions(features, illegal)

    def select_actions(self, coordinates: Floats, illegal: Bools | None = None) -> Ints:
        """Return the legal, supported action with the largest Q. The lowest index wins a tie."""
        ranks = self._rank_actions(self.encoding.encode(coordinates), illegal)
        actions: Ints = (ranks if illegal is None else np.where(illegal, -np.inf, ranks)).argmax(1)
        return actions

    def _rank_actions(self, features: Floats, illegal: Bools | None) -> Floats:
        outputs: Floats = self.q_network.predict(features)
        if self.support_network is None:
            return outputs
        logits = self.support_network.predict(features)
        legal_logits = logits
        if illegal is not None:
            legal_logits = np.where(illegal, logits.min(axis=1, keepdims=True), logits)
        deficits = legal_logits.max(axis=1, keepdims=True) - self.support_margin - logits
        return np.where(deficits > 0, outputs.min(axis=1, keepdims=True) - 1 - deficits, outputs)

    def to_vector(self) -> Floats:
        """Return a header of sizes and scalars, followed by the encoding and the weights."""
        support = self.support_network
        sizes = *self.q_network.weights_1.shape, len(support.biases_1) if support else 0
        header = *sizes, self.action_count, self.q_scale, self.q_offset, self.support_margin
        arrays = *self.encoding, *self.q_network, *(support or ())
        return np.concatenate([header, *map(np.ravel, arrays)], dtype=np.float64)

    @classmethod
    def from_vector(cls, vector: Floats) -> Self:
        """Invert `to_vector`. Trailing values are ignored."""
        inputs, hidden, support_hidden, outputs = map(int, vector[:4])
        q_scale, q_offset, support_margin = vector[4 : cls.HEADER_SIZE].tolist()
        columns, weights = np.split(vector[cls.HEADER_SIZE :].copy(), [4 * inputs])
        dimensions, kinds, centers, scales = columns.reshape(4, inputs)
        support_weights = weights[Mlp.count_parameters(inputs, hidden, outputs) :]
        return cls(
            FeatureEncoding(dimensions.astype(np.int64), kinds.astype(np.int64), centers, scales),
            Mlp.from_vector(weights, inputs, hidden, outputs),
            q_scale,
            q_offset,
            Mlp.from_vector(support_weights, inputs, support_hidden, outputs)
            if support_hidden
            else None,
            support_margin,
        )

    def to_arrays(self) -> dict[str, Floats]:
        return {"network": self.to_vector()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        return cls.from_vector(arrays["network"])

    def to_document(self, *, compact: bool = False) -> dict[str, Any]:
        """Return plain JSON. With `compact`, weights are base64 of little-endian float32."""
        rows = zip(*(column.tolist() for column in self.encoding), strict=True)
        return {
            "policy_id": self.policy_id,
            "features": [
                {"dimension": index, "kind": FEATURE_KINDS[kind], "center": center, "scale": scale}
                for index, kind, center, scale in rows
            ],
            "q_network": _serialize_mlp(self.q_network, compact),
            "q_scale": self.q_scale,
            "q_offset": self.q_offset,
            "support_network": self.support_network
            and _serialize_mlp(self.support_network, compact),
            "support_margin": self.support_margin,
        }

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        try:
            features, support = document["features"], document["support_network"]
            encoding = FeatureEncoding(
                np.array([feature["dimension"] for feature in features], np.int64),
                np.array([FEATURE_KINDS.index(feature["kind"]) for feature in features], np.int64),
                np.array([feature["center"] for feature in features], np.float64),
                np.array([feature["scale"] for feature in features], np.float64),
            )
            q_network = _parse_mlp(document["q_network"], len(features))
            policy = cls(
                encoding,
                q_network,
                float(document["q_scale"]),
                float(document["q_offset"]),
                _parse_mlp(support, len(features), len(q_network.biases_3)) if support else None,
                float(document["support_margin"]),
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InvalidInput(f"invalid network document: {error!r}") from error
        if not np.isfinite(policy.to_vector()).all() or (encoding.scales <= 0).any():
            raise InvalidInput("invalid network document: expected finite numbers and scales > 0")
        return policy


def _serialize_mlp(network: Mlp, compact: bool) -> dict[str, Any]:
    return {
        name: {"shape": list(array.shape), "float32": _encode_base64(array)}
        if compact
        else array.tolist()
        for name, array in zip(Mlp._fields, network, strict=True)
    }


def _encode_base64(array: NDArray[Any]) -> str:
    return base64.b64encode(array.astype("<f4").tobytes()).decode()


def _parse_mlp(document: Mapping[str, Any], inputs: int, outputs: int | None = None) -> Mlp:
    arrays = [
        np.frombuffer(base64.b64decode(value["float32"]), "<f4").reshape(value["shape"])
        if isinstance(value, dict)
        else value
        for value in (document[name] for name in Mlp._fields)
    ]
    network = Mlp(*(np.array(array, np.float64) for array in arrays))
    expected = Mlp.get_shapes(inputs, len(network.biases_1), outputs or len(network.biases_3))
    if (shapes := [array.shape for array in network]) != expected:
        raise ValueError(f"expected weights of shapes {expected}, got {shapes}")
    return network
