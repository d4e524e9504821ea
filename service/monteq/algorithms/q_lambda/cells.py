"""The fields of `mc_control`'s cell for a state-action pair, and the quantities derived from it."""

import numpy as np

from monteq.algorithms.q_lambda.constants import PRIOR_SAMPLES
from monteq.algorithms.q_lambda.task_statistics import TaskStatistics
from monteq.core.arrays import Floats
from monteq.jit import compile_inline

Q = 0
C = 1  # the decayed sample count of Q
VISITS = 2
VARIANCE = 3  # of the targets
OUTCOME = 4  # TERMINAL, STOCHASTIC, or `encode_outcome` of a deterministic transition
MEAN_REWARD = 5  # or MISSING_REWARD
REGIME_VISITS = 6  # visits since the last accepted change of the environment
REMAINING_STEPS = 7  # the discounted number of steps that the greedy policy takes from here
LAST_STATE_VALUE = 8  # the state's best Q at the pair's last visit
NOVELTY = 9  # the E-value: 1 for an untried pair, discounted along the path to one
EXPLORATION_COST = 10  # the value of that path minus the greedy policy's: at most 0
LAST_REGIME_INDEX = 11  # REGIME_INDEX at the pair's last visit
REWARD_VARIANCE = 12  # around MEAN_REWARD
CELL_SIZE = 13

TERMINAL, STOCHASTIC = -1.0, -2.0
MISSING_REWARD = np.inf  # excludes a stochastic pair from drift detection until the next regime


@compile_inline
def is_tried_in_regime(cell: Floats, task: TaskStatistics) -> bool:
    """Return whether the pair was tried since the last accepted change of the environment."""
    return bool(cell[VISITS] > 0 and cell[LAST_REGIME_INDEX] == task.regime_index)


@compile_inline
def encode_outcome(next_state: int, discount: float) -> float:
    """Return a nonnegative number that identifies the next state and the step's duration."""
    return next_state + discount / 2


@compile_inline
def compute_q_variance(cell: Floats, pooled_variance: float) -> float:
    """Return the variance of Q due to the pair's own samples. It is used, but never reported."""
    degrees_of_freedom = cell[C] - 1
    squares = degrees_of_freedom * cell[VARIANCE] + PRIOR_SAMPLES * pooled_variance
    return np.float64(squares / ((degrees_of_freedom + PRIOR_SAMPLES) * cell[C]))


@compile_inline
def compute_exploration_bonus(cell: Floats, bonus_scale: float) -> float:
    """Return the optimistic gain of exploring from the pair, relative to the greedy policy."""
    return max(np.float64(cell[EXPLORATION_COST] + bonus_scale * cell[NOVELTY]), 0.0)


@compile_inline
def compute_optimistic_advantage(
    cell: Floats, best_q: float, bonus_scale: float, increase_weight: float
) -> float:
    """Return the pair's optimistic Q minus `best_q`, the best Q of its state.

    The pair is credited with `increase_weight` times the increase of `best_q` since its last
    visit. Otherwise a pair whose Q is stale while all values rise would never be tried again.
    """
    advantage = cell[Q] - best_q + compute_exploration_bonus(cell, bonus_scale)
    if cell[OUTCOME] != TERMINAL and cell[Q] != best_q:
        advantage += increase_weight * max(best_q - cell[LAST_STATE_VALUE], 0.0)
    return np.float64(advantage)
