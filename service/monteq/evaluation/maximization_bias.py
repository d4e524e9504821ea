"""The maximization bias of a policy that is scored on the log from which it was learned.

Each fold's policy was learned from the other folds, so that fold scores it without bias. Its score
on the whole log exceeds that one by its own bias, which is extrapolated to the policy that was
learned from all folds. This is bias-corrected cross-validation (Burman, 1989).
"""

import math
from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Floats
from monteq.evaluation.direct_method import DirectMethod
from monteq.evaluation.empirical_mdp import BellmanEquation, EmpiricalMdp
from monteq.evaluation.transition_counts import REWARDS, TIME, VISITS

# No fold can validate a choice that rests on one sample. Their fraction of the steps is limited.
MAX_SINGLETON_CHOICE_FRACTION = 0.25


class MaximizationBias(NamedTuple):
    mean: float
    error_bound: float
    variance: float  # what the selection of actions adds to the variance of the value
    in_sample_gain: float  # in the model: the policy's value minus that of the folds' policies
    gain_over_folds: float  # the same, with the bias removed from both
    is_reliable: bool


def estimate_maximization_bias(
    direct: DirectMethod, fold_policies: Floats, training_fraction: float
) -> MaximizationBias:
    """`training_fraction` is the fraction of the policy's training data that the log holds."""
    model, visits, fold_count = direct.model, direct.model.visits, len(fold_policies)
    # A learner that explores resamples whatever looks best, so it rarely relies on few samples.
    # A fold's policy does, so its bias is scaled down to the learned policy's standard errors.
    learned_visits = (direct.solution.policy * visits).sum(axis=1, keepdims=True)
    pair_scales = np.minimum(np.sqrt(visits / np.maximum(learned_visits, 1)), 1)
    inverse_visits, fold_scores = 1 / np.maximum(visits, 1), []
    learned_variance = (direct.occupancy**2 * inverse_visits).sum()
    for fold, policy in enumerate(fold_policies):
        if not math.isnan((solution := model.evaluate_policy(policy)).value):
            errors = sum(_compute_held_out_errors(model, fold, each) for each in solution.equations)
            fold_variance = (solution.equations[0].occupancy ** 2 * inverse_visits).sum()
            scale = np.fmin(np.sqrt(learned_variance / fold_variance), 1)
            gain = np.nan_to_num(direct.solution.value - solution.value)
            fold_scores.append((gain, -np.sum(errors), -scale * np.sum(errors * pair_scales)))
    gain, raw_bias, fold_bias = np.array(fold_scores).mean(axis=0) if fold_scores else (0, 0, 0)
    fold_bias = max(fold_bias, 0.0) if direct.is_noisy else 0.0
    # The bias falls as 1 / √n among ties, which this assumes, and as 1 / n otherwise. The gap
    # between the two extrapolations counts as 1.5 standard errors.
    bias = fold_bias * math.sqrt(training_fraction * fold_count / (fold_count - 1))
    extrapolation_error = bias * (1 - math.sqrt(1 - 1 / fold_count)) / 1.5
    # Where most of a fold's bias was scaled away, what remains may be spurious too.
    scaling_error = 0.75 * min(max(raw_bias - fold_bias, 0), bias)

    # A pair with one sample is a choice if the policy that was learned without it differs.
    fold_visits = np.moveaxis(model.counts.sums[..., VISITS], 2, 0)
    is_chosen = (visits == 1) * (1 - (fold_visits * fold_policies).sum(axis=0))
    rival_counts = np.maximum(np.count_nonzero(visits, axis=1), 1)[:, None]
    choices = direct.occupancy * is_chosen * (rival_counts > 1)
    # The expected maximum of m errors is at most σ √(2 ln m).
    max_bias = float((choices * np.sqrt(2 * direct.pooled_variance * np.log(rival_counts))).sum())

    inverse_gaps = inverse_visits - 1 / np.maximum(model.state_visits, 1)[:, None]
    # The selected action's own variance is too low if it was selected for lacking a rare loss.
    variances = np.maximum(direct.pair_variances, direct.state_variances[:, None])
    variance = float((direct.occupancy**2 * variances * inverse_gaps).sum())
    is_validated = choices.sum() <= MAX_SINGLETON_CHOICE_FRACTION * direct.occupancy.sum()
    is_reliable = not direct.is_noisy or bool(fold_scores and is_validated)
    bias, variance = bias + max_bias / 2, variance + extrapolation_error**2 + scaling_error**2
    return MaximizationBias(bias, max_bias / 2, variance, gain, gain + raw_bias - bias, is_reliable)


def _compute_held_out_errors(model: EmpiricalMdp, fold: int, equation: BellmanEquation) -> Floats:
    """Estimate to first order how each pair changes the value if only `fold` is counted."""
    counts, values = model.counts, np.nan_to_num(equation.values)
    sums, matrix = counts.sums[:, :, fold], counts.transitions[fold :: counts.fold_count]
    next_values = (matrix @ (values[:-1] - values[-1])).reshape(model.visits.shape)
    errors = equation.reward_weight * sums[..., REWARDS] + next_values
    errors -= equation.rates[:-1, None] * sums[..., TIME]
    errors += sums[..., VISITS] * (values[-1] - equation.q)
    # The divisor is the expected number of samples in the fold, apart from one that is needed in
    # the others. So a pair that is missing from the fold needs no imputation.
    expected_visits = np.maximum(model.visits - 1, 1) / counts.fold_count
    return np.asarray(np.nan_to_num(equation.occupancy * errors / expected_visits))
