"""The mean reward of one-step episodes, by stacking a linear model and networks (Wolpert 1992).

On noisy rewards a network is far less accurate than a linear model that fits. So networks fit only
the linear model's residuals, and count as much as they predict on held-out steps. The Q-network is
then fitted to this ensemble, whose predictions have no noise.
"""

from collections.abc import Callable

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.optimizer import Float32s
from monteq.algorithms.fitted_q.q_function import QFunction, Targets
from monteq.core.arrays import Floats, Ints

type RewardModel = Callable[[Ints, Ints], Floats]  # of rows and actions

_MAX_ROWS = 2**17
_MAX_ITERATIONS = 60


def fit_one_step_q(q_function: QFunction, data: Dataset, minibatch_count: int) -> None:
    sample_size = minibatch_count * hp.MINIBATCH_SIZE
    predict_rewards = _fit_ensemble(data, q_function.basis, sample_size)
    for index in range(hp.ROUNDS):
        rows = data.sample_rows(data.steps, sample_size)
        actions = data.random.integers(len(q_function.basis), size=(sample_size, 2))
        first, second = (predict_rewards(rows, column) for column in actions.T)
        values = np.column_stack([first, second - first, first])
        targets = Targets(
            data.features[rows], actions, values, np.tile([1.0, 1, 0], (len(rows), 1))
        )
        q_function.regress(targets, np.arange(sample_size), 0, index / hp.ROUNDS)


def _fit_ensemble(data: Dataset, basis: Float32s, sample_size: int) -> RewardModel:
    rows = data.random.permutation(data.steps)[:_MAX_ROWS]
    weights = np.ones(data.row_count) if data.recency_weights is None else data.recency_weights
    folds = np.array_split(rows, hp.FOLD_COUNT)
    splits = [(np.setdiff1d(rows, fold), fold) for fold in folds]
    unit = float(np.abs(data.rewards).max()) or 1.0  # keeps the squares finite

    def compute_residuals(model: RewardModel, rows: Ints) -> Floats:
        return (data.rewards[rows] - model(rows, data.actions[rows])) / unit

    def cross_validate(penalty: float) -> float:
        return sum(
            weights[test]
            @ compute_residuals(_fit_linear_model(data, basis, train, weights, penalty), test) ** 2
            for train, test in splits
        )

    penalty = min(hp.LINEAR_PENALTIES, key=cross_validate)
    linear_model = _fit_linear_model(data, basis, rows, weights, penalty)
    networks, covariance, variance = [], 0.0, 0.0
    for train, test in splits:
        fold_model = _fit_linear_model(data, basis, train, weights, penalty)
        residuals = compute_residuals(fold_model, train)
        networks.append(_fit_network(data, basis, train, residuals, sample_size))
        predicted = networks[-1].predict_actions(data.features[test], data.actions[test])
        covariance += (weights[test] * predicted) @ compute_residuals(fold_model, test)
        variance += weights[test] @ predicted**2
    network_weight = min(max(covariance / variance, 0), hp.MAX_STACKING_WEIGHT) if variance else 0

    def predict_rewards(rows: Ints, actions: Ints) -> Floats:
        rewards = linear_model(rows, actions)
        for network in networks if network_weight else ():
            residuals = network.predict_actions(data.features[rows], actions)
            rewards += unit * network_weight / len(networks) * residuals
        return rewards

    return predict_rewards


def _fit_network(
    data: Dataset, basis: Float32s, rows: Ints, returns: Floats, sample_size: int
) -> QFunction:
    network = QFunction(data.features.shape[1], basis, hp.AUXILIARY_HIDDEN_UNITS)
    network.initialize(data)
    targets = Targets(
        data.features[rows],
        np.column_stack([data.actions[rows]] * 2),
        np.outer(returns, [1, 0, 0]),
        np.tile([1.0, 0, 0], (len(rows), 1)),
    )
    l2_factor = hp.RESIDUAL_L2_FACTOR / data.effective_step_count
    for index in range(hp.ROUNDS):
        network.regress(targets, data.shuffle(rows, sample_size), l2_factor, index / hp.ROUNDS)
    return network


def _fit_linear_model(
    data: Dataset, basis: Float32s, rows: Ints, row_weights: Floats, penalty: float
) -> RewardModel:
    """Fractional logistic regression (Papke and Wooldridge 1996) within each action's range.

    For two-valued rewards that is logistic regression. An action's coefficients are shared ones,
    by `basis`, plus its own. `penalty` shrinks the differences between actions.
    """
    from scipy import optimize, sparse, special  # slow to import, and rarely needed

    action_count, actions, rewards = len(basis), data.actions[rows], data.rewards[rows]
    is_rare = np.bincount(actions, minlength=action_count) < hp.MIN_RANGE_STEPS
    lows, highs = np.full((2, action_count), [[rewards.max()], [rewards.min()]])
    np.minimum.at(lows, actions, rewards)
    np.maximum.at(highs, actions, rewards)
    lows[is_rare], highs[is_rare] = rewards.min(), rewards.max()
    ranges = highs - lows
    fractions = (rewards - lows[actions]) / np.where(ranges, ranges, 1)[actions]
    weights = row_weights[rows] * (ranges[actions] > 0)
    inputs = np.column_stack([np.ones(len(rows)), data.features[rows]])
    sum_by_action = sparse.csr_array(
        (weights, (actions, range(len(rows)))), (action_count, len(rows))
    )
    shared = basis.shape[1] - 1
    # The penalty is relative to the noise, which is below Bernoulli's for other rewards.
    noise = np.average((fractions - fractions.mean()) ** 2) / 0.25
    penalties = np.full((shared + action_count, inputs.shape[1]), penalty * noise)
    penalties[0] = penalties[:, 0] = hp.SHARED_LINEAR_PENALTY * noise

    def expand_coefficients(vector: Floats) -> Floats:
        matrix = vector.reshape(penalties.shape)
        coefficients: Floats = basis[:, :shared] @ matrix[:shared] + matrix[shared:]
        return coefficients

    def compute_loss(vector: Floats) -> tuple[float, Floats]:
        logits = np.einsum("ij,ij->i", inputs, expand_coefficients(vector)[actions])
        slopes = sum_by_action @ (inputs * (special.expit(logits) - fractions)[:, None])
        gradient = np.vstack([basis[:, :shared].T @ slopes, slopes]).ravel()
        loss = weights @ (np.logaddexp(0, logits) - fractions * logits)
        shrinkage = penalties.ravel() * vector
        return loss + shrinkage @ vector / 2, gradient + shrinkage

    solution = optimize.minimize(
        compute_loss,
        np.zeros(penalties.size),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-7},
    )
    coefficients = expand_coefficients(solution.x)

    def predict_rewards(rows: Ints, actions: Ints) -> Floats:
        logits = np.einsum("ij,ij->i", data.features[rows], coefficients[actions, 1:])
        fractions = special.expit(logits + coefficients[actions, 0])
        rewards: Floats = lows[actions] + ranges[actions] * fractions
        return rewards

    return predict_rewards
