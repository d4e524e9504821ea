"""The `values` and `q` tables of `empirical_model`, for its target policy or its greedy policy.

The greedy policy's values are overestimated on the counts that selected it. That bias is the
covariance of each pair's sampling error with its selection (Efron, 2004). It is estimated as what a
policy gains from perturbed rewards when it is solved again for them.
"""

import math
from functools import cached_property

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.masks import mask_policy
from monteq.algorithms.model_based.empirical_mdp import EmpiricalMdp
from monteq.algorithms.model_based.policy_evaluation import evaluate_in_model
from monteq.algorithms.model_based.safe_improvement import compute_greedy_preferences
from monteq.core.arrays import Floats, Ints
from monteq.errors import format_value
from monteq.statistics.evaluation_result import REASON_DIVERGES
from monteq.statistics.intervals import RELATIVE_TOLERANCE
from monteq.statistics.log_diagnostics import SupportLimits
from monteq.statistics.standard_errors import REASON_NO_REPEATED_PAIR, join_reasons

_MAX_PERTURBATIONS, _PERTURBATION_BUDGET = 6, 1_000_000  # the budget is their count · model size
_PERTURBATION_SCALE = 0.5  # in standard errors of a pair
_SWEEPS = 30  # of value iteration, for each perturbed problem
_MAX_DISCOUNT = 0.999  # undiscounted, a perturbation would make any zero-cost cycle profitable

REASON_MASKS_VARY = (
    "a state has had different legal actions at different times, so they may reveal more than the "
    "state does: add their cause to the state, or use `evaluation`, which allows for that"
)
REASON_NO_VARIANCE = "the rewards are all 0, or too small to square, so they give no error bar"


class ValueTables:
    """Arrays are indexed by the model's states. NaN means not reported."""

    def __init__(self, model: EmpiricalMdp) -> None:
        self._model, algorithm = model, model.algorithm
        target = np.zeros(model.legal.shape)  # the last state is termination
        if algorithm.spec.evaluates:
            rows = algorithm.given_probabilities[model.states[:-1]]
            target[:-1] = mask_policy(rows, ~model.legal[:-1])
        else:
            target = self._to_policy(model.get_greedy_actions())
        supported = target * model.dynamics.available
        mass = supported.sum(axis=1, keepdims=True)
        self._evaluation = evaluate_in_model(model, supported / np.where(mass > 0, mass, 1.0))
        self._unsupported = np.where(mass[:, 0] > 0, (target - supported).sum(axis=1), 1.0)
        self._unsupported[-1] = 0
        self._has_varying_mask = algorithm.has_varying_masks(model.states)

        episode_count, is_average = algorithm.totals[totals.EPISODES], algorithm.spec.average_reward
        limit = SupportLimits.from_visits(model.visits, episode_count, is_average).max_occupancy
        # From each state: the unsupported steps and those with varying masks, over their limits.
        self._unsupported_ratio, self._mask_ratio = (
            self._evaluation.count_visits(weights) / tolerance
            for weights, tolerance in (
                (self._unsupported, limit),
                (self._has_varying_mask.astype(float), RELATIVE_TOLERANCE),
            )
        )

    @cached_property
    def values(self) -> Floats:
        is_valid = np.maximum(self._unsupported_ratio, self._mask_ratio) <= 1
        is_valid &= self._evaluation.policy.any(axis=1)
        return np.where(is_valid, self._evaluation.values - self._bias_and_error[0], np.nan)

    @cached_property
    def q(self) -> Floats:
        compute_next = self._evaluation.compute_discounted_next_values
        ratios = np.maximum(compute_next(self._unsupported_ratio), compute_next(self._mask_ratio))
        # Under varying masks, an action's mean covers only the steps in which it was legal.
        is_valid = (ratios <= 1) & ~self._has_varying_mask[:, None]
        q = self._evaluation.q - compute_next(self._bias_and_error[0])
        return self._copy_to_greedy_actions(np.where(is_valid, q, np.nan), self.values)

    @cached_property
    def standard_errors(self) -> tuple[Floats, Floats]:
        """The errors of `values` and of `q`."""
        if self._missing_error_reason:
            return np.full(len(self._model.legal), np.nan), np.full(self._model.legal.shape, np.nan)
        value_errors, q_errors = self._evaluation.standard_errors
        bias_errors = self._bias_and_error[1]
        value_errors = np.hypot(value_errors, bias_errors)
        q_errors = np.hypot(q_errors, self._evaluation.compute_discounted_next_values(bias_errors))
        return value_errors, self._copy_to_greedy_actions(q_errors, value_errors)

    @cached_property
    def reason(self) -> str | None:
        """Why some values or errors are missing."""
        model, unsupported = self._model, None
        if (self._unsupported_ratio > 1).any():
            arrivals = np.bincount(model.next_states, model.counts, len(model.states))
            index = (self._unsupported * (arrivals + model.visits.sum(axis=1))).argmax()
            state = format_value(model.algorithm.states.decode(model.states[[index]])[0])
            unsupported = (
                "a value is null where the policy reaches a state and action that the log lacks, "
                f"as in state {state}. If episodes end there, mark them as terminated"
            )
        return join_reasons(
            REASON_MASKS_VARY if self._has_varying_mask.any() else None,
            REASON_DIVERGES if np.isnan(self._evaluation.values).any() else None,
            self._missing_error_reason,
            unsupported,
        )

    @property
    def _missing_error_reason(self) -> str | None:
        if not (self._model.visits > 1).any():
            return REASON_NO_REPEATED_PAIR
        return None if self._evaluation.variance_of_mean.any() else REASON_NO_VARIANCE

    def _to_policy(self, actions: Ints) -> Floats:
        return np.asarray(np.arange(self._model.legal.shape[1]) == actions[:, None], float)

    def _copy_to_greedy_actions(self, by_pair: Floats, by_state: Floats) -> Floats:
        if self._model.algorithm.spec.evaluates:
            return by_pair
        return np.where(self._evaluation.policy > 0, by_state[:, None], by_pair)

    @cached_property
    def _bias_and_error(self) -> tuple[Floats, Floats]:
        """By state: the maximization bias to subtract, and the error that it adds."""
        evaluation, model = self._evaluation, self._model
        if model.algorithm.spec.evaluates or not evaluation.observed_variance_of_mean.any():
            return np.zeros(len(model.states)), np.zeros(len(model.states))
        samples = self._sample_biases()
        bias = np.maximum(samples.mean(axis=0), 0)
        sampling_error = samples.std(axis=0) / math.sqrt(max(len(samples) - 1, 1))
        # The expected maximum of A errors is at most σ √(2 ln A), in each step.
        errors = (evaluation.policy * np.sqrt(evaluation.variance_of_mean)).sum(axis=1)
        max_bias = evaluation.compute_reward_effect(
            errors * math.sqrt(2 * math.log(model.legal.shape[1]))
        )
        range_below = np.maximum(evaluation.values - model.compute_min_value(), 0)
        bias = np.fmin(bias, np.fmin(np.abs(max_bias), range_below))
        # A bias under half a standard error, or over half of `range_below`, only widens the error.
        correction = np.fmin(bias, range_below / 2) * (bias > evaluation.standard_errors[0] / 2)
        return correction, np.hypot(
            bias - correction / 2, np.fmin(sampling_error, np.abs(max_bias))
        )

    def _sample_biases(self) -> Floats:
        """Estimate the bias of the state values from each antithetic pair of perturbations."""
        evaluation, model, scale = self._evaluation, self._model, _PERTURBATION_SCALE
        errors = scale * np.sqrt(evaluation.observed_variance_of_mean)
        # The perturbed selection is noisier than the actual one, and so slightly less sensitive.
        weights = (evaluation.policy * errors).sum(axis=1) * math.hypot(1, scale) / scale**2 / 2
        preferences = compute_greedy_preferences(model.planner, model.states)
        greedy = np.take_along_axis(preferences, model.get_greedy_actions()[:, None], axis=1)
        advantages = np.nan_to_num(preferences - greedy, nan=-np.inf, neginf=-np.inf)
        advantages[~model.dynamics.available] = -np.inf
        model_size, rng = len(model.pairs) + model.legal.size, np.random.default_rng(0)
        sample_count = max(1, min(_MAX_PERTURBATIONS, _PERTURBATION_BUDGET // model_size))
        samples = np.zeros((sample_count, len(model.states)))
        for sample in samples:
            noise = rng.standard_normal(model.legal.shape) * model.dynamics.available
            policies = [
                self._solve_perturbed(advantages, errors * sign * noise) for sign in (1, -1)
            ]
            for sign, policy in zip((1, -1), policies, strict=True):
                if (policies[0] != policies[1]).any():
                    gains = sign * weights * (policy * noise).sum(axis=1)
                    sample += evaluate_in_model(model, policy).compute_reward_effect(gains)
        return samples

    def _solve_perturbed(self, advantages: Floats, offsets: Floats) -> Floats:
        """Return the best policy for the rewards `advantages + offsets`."""
        evaluation, has_action = self._evaluation, self._evaluation.policy.any(axis=1)
        values = evaluation.compute_reward_effect((evaluation.policy * offsets).sum(axis=1))
        for _ in range(_SWEEPS):
            q = (
                advantages
                + offsets
                + _MAX_DISCOUNT * evaluation.compute_discounted_next_values(values)
            )
            values = np.where(has_action, q.max(axis=1), 0.0)
        greedy_q = np.where(evaluation.policy > 0, q, 0.0).sum(axis=1)
        is_improved = (has_action & (values > greedy_q))[:, None]
        return np.where(is_improved, self._to_policy(q.argmax(axis=1)), evaluation.policy)
