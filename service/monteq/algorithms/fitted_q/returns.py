"""λ-returns by a backward sweep."""

import numpy as np

from monteq.core.arrays import Floats
from monteq.jit import compile_function


@compile_function
def compute_lambda_returns(
    rewards: Floats,
    discounts: Floats,
    values: Floats,
    controls: Floats,
    traces: Floats,
    low: float,
    high: float,
) -> Floats:
    """Return G[t] = r[t] + γ[t] (V[t+1] + c[t+1] (G[t+1] - B[t+1])), clipped to [low, high].

    All arrays have one entry for each row: V is `values`, B `controls` and c `traces`. With B = V
    and c = 1 this is the Monte Carlo return. With B = Q(s, a), and c = λ for greedy actions and 0
    for others, it is Tree Backup (Precup, Sutton and Singh 2000).
    """
    returns, continuation = np.empty(len(rewards)), 0.0
    for t in range(len(rewards) - 1, -1, -1):
        returns[t] = min(max(rewards[t] + discounts[t] * continuation, low), high)
        continuation = values[t] + traces[t] * (returns[t] - controls[t])
    return returns
