"""The estimators, each as one step of its recurrence. Episodes are processed backward.

Equation numbers are those of Sutton and Barto, *Reinforcement Learning*, 2nd edition. π / b is a
step's importance ratio ρ, and W the product of the ratios after it, as a `ScaledWeight`.
`gamma` is the step's own discount, γ^duration.
"""

from monteq.algorithms.monte_carlo.importance_weights import (
    UNIT_WEIGHT,
    ScaledWeight,
    align_exponents,
    to_float,
)
from monteq.jit import compile_inline

type WeightedSample = tuple[float, ScaledWeight]  # a target y and its weight w


@compile_inline
def compute_discounted_return(reward: float, gamma: float, later_return: float) -> float:
    """Return G_t = R_{t+1} + γ G_{t+1} (3.9)."""
    return reward + gamma * later_return


@compile_inline
def make_weighted_sample(g: float, weight: ScaledWeight) -> WeightedSample:
    """Return y = G and w = W, for weighted importance sampling: V = Σ W G / Σ W (5.6)."""
    return g, weight


@compile_inline
def make_ordinary_sample(g: float, weight: ScaledWeight) -> WeightedSample:
    """Return y = W G and w = 1, for ordinary importance sampling: V = Σ W G / n (5.5)."""
    return to_float((g * weight[0], weight[1])), UNIT_WEIGHT


@compile_inline
def compute_per_decision_return(g: float, pi: float, b: float) -> float:
    """Return G̃_t = ρ_t g, where g = R + γ G̃_{t+1} (5.15).

    Each reward is thus weighted only by the ratios up to its own step.
    """
    return pi * g / b if pi > 0 else 0.0


@compile_inline
def compute_doubly_robust_return(g: float, pi: float, b: float, q: float, v: float) -> float:
    """Return G̃_t = V̂(S_t) + ρ_t (R + γ G̃_{t+1} − Q̂(S_t, A_t)), the control variate of section 7.4.

    `g` is R + γ G̃_{t+1}. With Q̂ = V̂ = 0 this is the per-decision return.
    """
    return v + compute_per_decision_return(g - q, pi, b)


@compile_inline
def compute_discounting_aware_return(
    reward: float, gamma: float, later_return: float, weight: ScaledWeight
) -> tuple[float, ScaledWeight]:
    """Combine the flat partial returns of (5.9) and (5.10), with 1 − γ as a stopping probability.

    An episode adds N to their numerator and D to (5.10)'s denominator, where
    D_t = 1 − γ + γ ρ_{t+1} D_{t+1} and N_t = D_t R_{t+1} + γ ρ_{t+1} N_{t+1}.
    `later_return` is N_{t+1} / D_{t+1} and `weight` is ρ_{t+1} D_{t+1}. The result is N_t / D_t,
    which cannot overflow, and D_t.
    """
    stop_weight, continue_weight, exponent = align_exponents(
        (1 - gamma, 0), (gamma * weight[0], weight[1])
    )
    weight_sum = stop_weight + continue_weight
    return reward + (later_return * (continue_weight / weight_sum) if weight_sum > 0 else 0.0), (
        weight_sum,
        exponent,
    )
