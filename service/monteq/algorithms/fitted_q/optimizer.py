"""Minibatch training of an `Mlp` in float32, by AdamW with a moving average of the weights.

Many minibatches run in one kernel, which does not hold the GIL.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Ints
from monteq.jit import compile_function, compile_kernel

type Float32s = NDArray[np.float32]

# The losses, for the outputs y of one row:
# - HUBER: Σ_j weights[j] · huber(y[j] - targets[j]), with the threshold `constants[0, j]`
# - CROSS_ENTROPY: -log softmax(y)[actions[0]]
# - ACTION_VALUE: the weighted squared errors of Q(actions[0]), Q(actions[1]) - Q(actions[0]) and
#   the state value y[0] + y[-1], of which only y[-1] is trained. With C = `constants`,
#   Q(a) = C[a, :-1] · y[:P] + C[a, -1] · y[P + a].
HUBER, CROSS_ENTROPY, ACTION_VALUE = range(3)


class TrainingSet(NamedTuple):
    loss: int
    inputs: Float32s  # (rows, inputs)
    targets: Float32s  # (rows, terms)
    weights: Float32s  # (rows, terms)
    actions: Ints  # (rows, 2)
    constants: Float32s


class AdamSettings(NamedTuple):
    learning_rate: float
    weight_decay: float  # decoupled (Loshchilov and Hutter 2019)
    l2_penalty: float  # added to the gradient, except for the output biases
    averaging_rate: float
    warmup_steps: int


@compile_function
def train_minibatches(
    state: Float32s,
    hidden: int,
    outputs: int,
    data: TrainingSet,
    minibatches: Ints,
    step_count: int,
    settings: AdamSettings,
) -> float:
    """Take a step for each row of `minibatches`, and return the mean of the first loss term.

    The rows of `state` are the parameters, their moving average and Adam's two moments.
    """
    size, inputs = minibatches.shape[1], data.inputs.shape[1]
    gradient = np.zeros(state.shape[1], np.float32)
    w1, b1, w2, b2, w3, b3, skip = _split_parameters(state[0], inputs, hidden, outputs)
    dw1, db1, dw2, db2, dw3, db3, dskip = _split_parameters(gradient, inputs, hidden, outputs)
    x = np.empty((size, inputs), np.float32)
    h1, h2 = np.empty((size, hidden), np.float32), np.empty((size, hidden), np.float32)
    d1, d2 = np.empty((size, hidden), np.float32), np.empty((size, hidden), np.float32)
    y, dy = np.empty((size, outputs), np.float32), np.empty((size, outputs), np.float32)
    total_loss = 0.0
    for step in range(len(minibatches)):
        rows = minibatches[step]
        for i in range(size):
            for j in range(inputs):
                x[i, j] = data.inputs[rows[i], j]
        _activate(np.dot(x, w1, h1), b1)
        _activate(np.dot(h1, w2, h2), b2)
        np.dot(h2, w3, y)
        np.dot(x, skip, dy)
        for i in range(size):
            for j in range(outputs):
                y[i, j] += dy[i, j] + b3[j]
                dy[i, j] = 0
        total_loss += _differentiate_loss(data, rows, y, dy)
        for j in range(outputs):
            db3[j] = -settings.l2_penalty * b3[j]
        for i in range(size):
            for j in range(outputs):
                dy[i, j] /= size
                db3[j] += dy[i, j]
        np.dot(x.T, dy, dskip)
        np.dot(h2.T, dy, dw3)
        _backpropagate_activation(np.dot(dy, w3.T, d2), h2, db2)
        np.dot(h1.T, d2, dw2)
        _backpropagate_activation(np.dot(d2, w2.T, d1), h1, db1)
        np.dot(x.T, d1, dw1)
        _apply_adam(state, gradient, step_count + step + 1, settings)
    return total_loss / minibatches.size


@compile_function
def _split_parameters(
    vector: Float32s, inputs: int, hidden: int, outputs: int
) -> tuple[Float32s, Float32s, Float32s, Float32s, Float32s, Float32s, Float32s]:
    """Return the same views as `Mlp.from_vector`."""
    second = (inputs + 1) * hidden
    third = second + (hidden + 1) * hidden
    skip = third + (hidden + 1) * outputs
    return (
        vector[: second - hidden].reshape(inputs, hidden),
        vector[second - hidden : second],
        vector[second : third - hidden].reshape(hidden, hidden),
        vector[third - hidden : third],
        vector[third : skip - outputs].reshape(hidden, outputs),
        vector[skip - outputs : skip],
        vector[skip:].reshape(inputs, outputs),
    )


@compile_kernel
def _activate(values: Float32s, biases: Float32s) -> None:
    for i in range(len(values)):
        for j in range(len(biases)):
            value = values[i, j] + biases[j]
            values[i, j] = value if value > 0 else np.float32(0)


@compile_kernel
def _backpropagate_activation(deltas: Float32s, values: Float32s, bias_gradient: Float32s) -> None:
    for j in range(len(bias_gradient)):
        bias_gradient[j] = 0
    for i in range(len(values)):
        for j in range(len(bias_gradient)):
            deltas[i, j] *= np.float32(values[i, j] > 0)
            bias_gradient[j] += deltas[i, j]


@compile_kernel
def _differentiate_loss(data: TrainingSet, rows: Ints, y: Float32s, dy: Float32s) -> float:
    """Write the gradient of each row's loss to the zeroed `dy`, and return the first term's sum."""
    total, targets, weights, constants = 0.0, data.targets, data.weights, data.constants
    for i in range(len(rows)):
        row = rows[i]
        if data.loss == HUBER:
            for j in range(y.shape[1]):
                error = min(max(y[i, j] - targets[row, j], -constants[0, j]), constants[0, j])
                dy[i, j] = weights[row, j] * error
        elif data.loss == CROSS_ENTROPY:
            largest, normalizer = y[i, 0], 0.0
            for j in range(y.shape[1]):
                largest = max(largest, y[i, j])
            for j in range(y.shape[1]):
                dy[i, j] = np.exp(max(y[i, j] - largest, -30.0))
                normalizer += dy[i, j]
            for j in range(y.shape[1]):
                dy[i, j] = dy[i, j] / normalizer - (j == data.actions[row, 0])
        else:
            taken, other, shared = (
                data.actions[row, 0],
                data.actions[row, 1],
                constants.shape[1] - 1,
            )
            q_taken = constants[taken, shared] * y[i, shared + taken]
            q_other = constants[other, shared] * y[i, shared + other]
            for j in range(shared):
                q_taken += constants[taken, j] * y[i, j]
                q_other += constants[other, j] * y[i, j]
            error = q_taken - targets[row, 0]
            total += weights[row, 0] * error * error
            d_other = weights[row, 1] * (q_other - q_taken - targets[row, 1])
            d_taken = weights[row, 0] * error - d_other
            for j in range(shared):
                dy[i, j] = constants[taken, j] * d_taken + constants[other, j] * d_other
            dy[i, shared + taken] += constants[taken, shared] * d_taken
            dy[i, shared + other] += constants[other, shared] * d_other
            dy[i, -1] = weights[row, 2] * (y[i, 0] + y[i, -1] - targets[row, 2])
    return total


@compile_kernel
def _apply_adam(state: Float32s, gradient: Float32s, step: int, settings: AdamSettings) -> None:
    """β = (0.9, 0.99). Tiny values are flushed to zero, since denormal arithmetic is slow."""
    f = np.float32
    learning_rate = settings.learning_rate * min(step / settings.warmup_steps, 1.0)
    step_size, correction = f(learning_rate / (1 - 0.9**step)), f(1 / (1 - 0.99**step))
    decay = f(1 - learning_rate * settings.weight_decay)
    l2_penalty, averaging_rate = f(settings.l2_penalty), f(settings.averaging_rate)
    parameters, averages, first_moments, second_moments = state[0], state[1], state[2], state[3]
    for i in range(len(gradient)):
        slope = gradient[i] + l2_penalty * parameters[i]
        slope = f(0) if abs(slope) < f(1e-15) else slope
        first = f(0.9) * first_moments[i] + f(0.1) * slope
        second = f(0.99) * second_moments[i] + f(0.01) * slope * slope
        value = parameters[i] * decay - step_size * first / (np.sqrt(second * correction) + f(1e-8))
        average = averages[i] + averaging_rate * (value - averages[i])
        first_moments[i] = f(0) if abs(first) < f(1e-20) else first
        second_moments[i] = f(0) if second < f(1e-30) else second
        parameters[i] = f(0) if abs(value) < f(1e-10) else value
        averages[i] = f(0) if abs(average) < f(1e-10) else average
