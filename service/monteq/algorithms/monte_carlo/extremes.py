"""Indices into `MonteCarloAlgorithm.extremes`: the outlier statistics that standard errors use."""

from monteq.core.arrays import Floats
from monteq.jit import compile_inline

RESIDUAL_SQUARE_SUM = 0  # Σ d² over the samples of all cells, where d = target − Q
RESIDUAL_CUBE_SUM = 1  # Σ |d|³
TRUNCATED_CONTINUATIONS = 2  # segments that continue an episode and are truncated again
STEPS = 3  # the number of steps that these statistics cover
# Over the episodes of the pooled cell:
EPISODES = 4
MIN_RETURN, MAX_RETURN = 5, 6  # without importance ratios
MIN_RATIO = 7
MIN_INFLUENCE_WEIGHT, MIN_INFLUENCE_TARGET = 8, 9  # the sample that lowers the mean the most
MAX_INFLUENCE_WEIGHT, MAX_INFLUENCE_TARGET = 10, 11  # the sample that raises it the most
SIZE = 12


@compile_inline
def record_residual(extremes: Floats, residual: float) -> None:
    extremes[RESIDUAL_SQUARE_SUM] += residual * residual
    extremes[RESIDUAL_CUBE_SUM] += residual * residual * abs(residual)


@compile_inline
def record_start_sample(
    extremes: Floats, g: float, ratio: float, target: float, weight: float, mean: float
) -> None:
    """Record an episode's return `g`, its importance ratio and its sample of the pooled `mean`."""
    is_first = extremes[EPISODES] == 0
    extremes[EPISODES] += 1
    extremes[MIN_RETURN] = g if is_first else min(g, extremes[MIN_RETURN])
    extremes[MAX_RETURN] = g if is_first else max(g, extremes[MAX_RETURN])
    extremes[MIN_RATIO] = ratio if is_first else min(ratio, extremes[MIN_RATIO])
    if weight > 0:
        influence = weight * (target - mean)
        if influence <= extremes[MIN_INFLUENCE_WEIGHT] * (extremes[MIN_INFLUENCE_TARGET] - mean):
            extremes[MIN_INFLUENCE_WEIGHT], extremes[MIN_INFLUENCE_TARGET] = weight, target
        if influence >= extremes[MAX_INFLUENCE_WEIGHT] * (extremes[MAX_INFLUENCE_TARGET] - mean):
            extremes[MAX_INFLUENCE_WEIGHT], extremes[MAX_INFLUENCE_TARGET] = weight, target
