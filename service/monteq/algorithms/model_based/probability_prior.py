"""An empirical Bayes prior over transition probabilities (Robbins, 1956).

A simulator usually reuses a few values, such as 1/3 or 0.1. Their distribution is fitted on a grid
by expectation-maximization, and an outcome's probability is its posterior mean. If the values vary
freely, that is near count / n.
"""

import math
from functools import cache

import numpy as np

from monteq.algorithms.model_based import layout
from monteq.algorithms.model_based.constants import (
    EM_ITERATIONS,
    MAX_SHRINKAGE_SAMPLES,
    MIN_SAMPLES_PER_OUTCOME,
)
from monteq.algorithms.model_based.counts import get_first_row
from monteq.algorithms.model_based.layout import NO_ROW, PlannerState
from monteq.algorithms.model_based.posterior import compute_effective_count, compute_pair_weights
from monteq.core.arrays import Floats, Ints
from monteq.jit import compile_function, compile_kernel

# The stored prior has a weight for each point, so the grid cannot change.
PROBABILITY_GRID = np.concatenate([[0.002, 0.005, 0.01], np.arange(1, 60) / 60, [0.999]])


@compile_function
def count_outcome_frequencies(planner: PlannerState, states: Ints) -> Floats:
    """Count the outcomes of the stochastic pairs, by (their pair's n, their own count)."""
    transitions = planner.transitions
    histogram = np.zeros((MAX_SHRINKAGE_SAMPLES + 1, MAX_SHRINKAGE_SAMPLES + 1))
    for state in states:
        for action in range(transitions.pair_heads.shape[1]):
            row = get_first_row(transitions, state, action)
            if row == NO_ROW or transitions.pair_links[row] == NO_ROW:
                continue
            pair = compute_pair_weights(planner, row, False)
            n = pair.effective_sample_size
            factor = min(1.0, MAX_SHRINKAGE_SAMPLES / n)
            while row != NO_ROW and n >= 2 * MIN_SAMPLES_PER_OUTCOME:
                count = max(1, int(compute_effective_count(planner, pair, row) * factor + 0.5))
                histogram[int(n * factor + 0.5), count] += 1
                row = transitions.pair_links[row]
    return histogram


@cache
def compute_likelihoods() -> Floats:
    """Compute the zero-truncated binomial likelihood, indexed by (n, count, grid point)."""
    sizes, p = range(MAX_SHRINKAGE_SAMPLES + 1), PROBABILITY_GRID
    coefficients = np.array([[math.comb(n, count) for count in sizes] for n in sizes], float)
    n, count = np.indices(coefficients.shape)[..., None]
    binomial = coefficients[..., None] * p**count * (1 - p) ** np.maximum(n - count, 0)
    return np.asarray(binomial / np.maximum(1 - (1 - p) ** n, 1e-300))


@compile_function
def refit_prior(prior: Floats, histogram: Floats, likelihoods: Floats) -> None:
    """Run EM in place on `prior`, the weights of PROBABILITY_GRID."""
    if not prior.any():
        prior[:] = 1 / len(prior)
    for _ in range(EM_ITERATIONS):
        weights = np.full(len(prior), 1 / len(prior))  # one uniform pseudo-observation
        for n in range(len(histogram)):
            for count in range(1, n + 1):
                if histogram[n, count] > 0:
                    evidence = 0.0
                    for point in range(len(prior)):
                        evidence += likelihoods[n, count, point] * prior[point]
                    for point in range(len(prior)):
                        posterior = likelihoods[n, count, point] * prior[point] / evidence
                        weights[point] += histogram[n, count] * posterior
        total = weights.sum()
        for point in range(len(prior)):  # a slice assignment would take seconds to compile
            prior[point] = weights[point] / total


def build_posterior_table(prior: Floats) -> Floats:
    """Build `PlannerState.posterior_table`, which is empty while `prior` is unfitted."""
    if not prior.any():
        return np.zeros((0, 0, 2))
    table = np.zeros((MAX_SHRINKAGE_SAMPLES + 1, MAX_SHRINKAGE_SAMPLES + 1, 2))
    _fill_posterior_table(prior, compute_likelihoods(), table)
    return table


@compile_kernel
def _fill_posterior_table(prior: Floats, likelihoods: Floats, table: Floats) -> None:
    for n in range(1, len(table)):
        for count in range(1, n + 1):
            total, mean, second_moment = 0.0, 0.0, 0.0
            for point, probability in enumerate(PROBABILITY_GRID):
                weight = likelihoods[n, count, point] * prior[point]
                total, mean = total + weight, mean + weight * probability
                second_moment += weight * probability * probability
            mean /= total
            variance = max(second_moment / total - mean * mean, 0.0)
            variance_ratio = min(1.0, variance * n / (mean * (1 - mean)))
            table[n, count, layout.POSTERIOR_MEAN] = mean
            table[n, count, layout.POSTERIOR_VARIANCE_RATIO] = variance_ratio
