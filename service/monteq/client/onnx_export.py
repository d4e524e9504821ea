"""Conversion of a network policy to an ONNX model. Requires the `onnx` extra.

The graph computes in float64, as `NetworkPolicy` does, so that it selects the same actions.
"""

import json
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, checker, helper, numpy_helper

from monteq.core import network as networks
from monteq.core.network import FeatureEncoding, Mlp, NetworkPolicy
from monteq.schemas.policies import PolicyFile

OPSET_VERSION = 17  # old enough for the runtimes of recent years
METADATA_FIELDS = "name", "mdp", "learner", "version", "state_space", "actions"


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._ids = count()

    def add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Return the output's name. An input is the name of a value, or else a constant."""
        names = [item if isinstance(item, str) else self._add_constant(item) for item in inputs]
        output = output or f"{operator.lower()}_{next(self._ids)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{next(self._ids)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def build_onnx_model(policy: NetworkPolicy, file: PolicyFile, dimension_count: int) -> ModelProto:
    """Build a model from `states` (coordinates) and `legal` (a mask) to `action` and `q`."""
    graph = _GraphBuilder()
    add = graph.add_node
    features = _add_features(graph, policy.encoding)
    outputs = _add_mlp(graph, policy.q_network, features)
    add("Add", policy.q_offset, add("Mul", policy.q_scale, outputs), output="q")
    ranks = add("Where", "legal", outputs, -np.inf)
    if policy.support_network:
        logits = _add_mlp(graph, policy.support_network, features)
        largest = add("ReduceMax", add("Where", "legal", logits, -np.inf), axes=[1])
        is_unsupported = add("Greater", add("Sub", largest, policy.support_margin), logits)
        ranks = add("Where", is_unsupported, -np.inf, ranks)
    add("ArgMax", ranks, output="action", axis=1, keepdims=0)

    describe = helper.make_tensor_value_info
    action_shape: list[str | int] = ["batch", policy.action_count]
    graph_inputs = [
        describe("states", TensorProto.DOUBLE, ["batch", dimension_count]),
        describe("legal", TensorProto.BOOL, action_shape),
    ]
    graph_outputs = [
        describe("action", TensorProto.INT64, ["batch"]),
        describe("q", TensorProto.DOUBLE, action_shape),
    ]
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, file.name, graph_inputs, graph_outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        producer_name="monteq",
    )
    metadata = file.model_dump(mode="json", include=set(METADATA_FIELDS))
    helper.set_model_props(model, {field: json.dumps(metadata[field]) for field in METADATA_FIELDS})
    checker.check_model(model, full_check=True)
    return model


def _add_features(graph: _GraphBuilder, encoding: FeatureEncoding) -> str:
    """Add the operations of `FeatureEncoding.encode`."""
    add = graph.add_node
    raw_values = add("Gather", "states", encoding.dimensions.astype(np.int64), axis=1)
    is_missing = add("IsNaN", raw_values)
    values = add("Where", is_missing, encoding.centers, raw_values)  # so the score is 0
    scores = add("Div", add("Sub", values, encoding.centers), encoding.scales)
    magnitudes = add("Min", add("Abs", scores), float(networks.MAX_STANDARD_SCORE))
    linear = add("Min", magnitudes, float(networks.LINEAR_RANGE))
    logarithmic = add("Log", add("Add", 1.0, add("Sub", magnitudes, linear)))
    numbers = add("Mul", add("Sign", scores), add("Add", linear, logarithmic))

    remainders = add("Mod", add("Sub", values, encoding.centers), encoding.scales, fmod=1)
    is_label = add("And", add("Equal", remainders, 0.0), add("Not", is_missing))
    indicators = add(
        "Where",
        encoding.kinds == networks.LABEL_FEATURE,
        add("Cast", is_label, to=TensorProto.DOUBLE),
        add("Cast", is_missing, to=TensorProto.DOUBLE),
    )
    return add("Where", encoding.kinds == networks.NUMBER_FEATURE, numbers, indicators)


def _add_mlp(graph: _GraphBuilder, network: Mlp, features: str) -> str:
    add = graph.add_node
    hidden = add("Relu", add("Gemm", features, network.weights_1, network.biases_1))
    hidden = add("Relu", add("Gemm", hidden, network.weights_2, network.biases_2))
    outputs = add("Gemm", hidden, network.weights_3, network.biases_3)
    return add("Add", outputs, add("MatMul", features, network.skip_weights))
