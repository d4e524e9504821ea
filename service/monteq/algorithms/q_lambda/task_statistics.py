"""Indices into `QLambdaAlgorithm.summary`, the statistics over all pairs, and derived scales."""

import math
from typing import NamedTuple

from monteq.algorithms.q_lambda.constants import (
    OPTIMISM,
    OPTIMISM_PEAK_EPISODES,
    RELATIVE_TOLERANCE,
)
from monteq.core.arrays import Floats
from monteq.jit import compile_inline, square
from monteq.statistics.drift_detection import STATE_SIZE

# Running means, each followed by its sample count:
SQUARED_SPREAD = 0  # (target − the state's best Q)², over each pair's first samples
TARGET_VARIANCE = 2  # (target − the pair's Q)²
GREEDY_TD_ERROR, GREEDY_COUNT = 6, 7  # target − Q of greedy steps, weighted toward recent ones

REVISITED_PAIRS = 4  # pairs with at least two visits
STOCHASTIC_PAIRS = 5  # pairs with at least two different outcomes
MIN_REWARD, MAX_REWARD = 8, 9  # infinite if an earlier release did not record them
MAX_ABS_REWARD = 10
MAX_TERMINAL_RESIDUAL = 11  # the largest |reward − mean reward| of a terminating pair
UNTRIED_PAIRS = 12  # among the legal pairs of visited states
# Consecutive episodes that tried no new pair, while some were untried or play was deterministic.
EPISODES_WITHOUT_DISCOVERY = 13
CYCLE_DETECTED = 14  # 1 once an episode has revisited a deterministic pair
REGIME_INDEX = 15  # the number of accepted changes of the environment that are in effect
MAX_DISCOUNT = 16  # the largest γ^duration of a step
HAS_SORTED_FILE = 17  # 1 once an unordered batch's rewards have differed from the earlier ones
AVERAGES_REWARDS = 18  # 1 if recent rewards are no fair sample, so targets use the mean reward
WINDOW_START_STEP = 19  # of the drift test
IS_REVERSAL_PENDING = 20  # 1 while the window that undid a change is still being tested
DRIFT_DETECTOR = 21  # the first entry of the DriftDetector's state
SUMMARY_SIZE = DRIFT_DETECTOR + STATE_SIZE


class TaskStatistics(NamedTuple):
    spread: float
    target_variance: float
    bonus_scale: float  # the exploration bonus at a novelty of 1
    cycle_risk: float  # near 1 in a deterministic MDP with cycles, where a policy can loop forever
    regime_index: float


@compile_inline
def compute_task_statistics(summary: Floats) -> TaskStatistics:
    """Derive the scales that backups and exploration use.

    The bonus grows while no new pair is tried, so that distant untried pairs are reached. It
    eventually decays, because some pairs are unreachable.
    """
    spread, episode_count = math.sqrt(summary[SQUARED_SPREAD]), summary[EPISODES_WITHOUT_DISCOVERY]
    damping = 1 + square(square(episode_count / OPTIMISM_PEAK_EPISODES))
    optimism = OPTIMISM * (1 + square(episode_count) / damping)
    bonus_scale = optimism * spread + RELATIVE_TOLERANCE * summary[MAX_ABS_REWARD]
    stochastic_fraction = min(summary[STOCHASTIC_PAIRS] / (summary[REVISITED_PAIRS] + 1), 1.0)
    return TaskStatistics(
        spread=spread,
        target_variance=summary[TARGET_VARIANCE],
        bonus_scale=bonus_scale if bonus_scale > 0 else 1.0,
        cycle_risk=summary[CYCLE_DETECTED] * square(square(1 - stochastic_fraction)),
        regime_index=summary[REGIME_INDEX],
    )


@compile_inline
def update_running_mean(summary: Floats, index: int, sample: float) -> None:
    summary[index + 1] += 1
    summary[index] += (sample - summary[index]) / summary[index + 1]
