"""Scoring candidates on a log: a counting pass, a scoring pass, and the choice of estimators."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from monteq.algorithms import audit
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.episodes import BatchArrays
from monteq.core.arrays import Floats, Ints
from monteq.core.spaces import Space
from monteq.evaluation import diagnostics
from monteq.evaluation.comparison_result import (
    REASON_NO_EPISODES,
    ComparisonResult,
    SelectedEstimate,
)
from monteq.evaluation.cross_fitting import EpisodeLog, FoldedBatch
from monteq.evaluation.direct_method import MIN_REPEATS, DirectMethod
from monteq.evaluation.doubly_robust import (
    DoublyRobustEstimator,
    ReturnStatistics,
    StepPredictions,
    compute_returns,
)
from monteq.evaluation.empirical_mdp import EmpiricalMdp
from monteq.evaluation.estimator_selection import (
    MAX_WIDTH_RATIO,
    CandidateEstimates,
    EstimatorSelector,
)
from monteq.evaluation.influence import RETURNS_ROW, InfluenceCovariance, LinearizedEstimate
from monteq.evaluation.masked_states import CandidatePolicy, accumulate_masked_policy
from monteq.evaluation.maximization_bias import estimate_maximization_bias
from monteq.evaluation.step_arrays import (
    StepArrays,
    TargetPolicy,
    gather_predictions,
    iter_step_arrays,
)
from monteq.evaluation.transition_counts import FoldTransitionCounts
from monteq.statistics.evaluation_result import REASON_DIVERGES, EvaluationResult
from monteq.statistics.importance_ratios import MIN_VARIANCE_SAMPLE_SIZE
from monteq.statistics.intervals import RELATIVE_TOLERANCE, Interval
from monteq.statistics.standard_errors import REASON_CONSTANT_RETURNS, REASON_TOO_FEW_EPISODES

MAX_TAIL_FRACTION = 0.1  # of the returns; beyond it, they depend too much on the model's tails
_MAX_SINGLETON_FRACTION = 0.1  # of a policy's steps, if too few repeats show their variance
_MIN_CROSS_FITTING_FRACTION = 0.5  # of the training data; with less, the folds learn much worse
_MAX_LEARNED_WIDTH_RATIO = 1.5  # a learner's own exploration leaves very uneven ratios
_BEHAVIOR_ROW = RETURNS_ROW + 1

REASON_SPARSE_LOG = (
    "the log is too thin to score the policy: too many of its state-action pairs have a single "
    "sample. Log more episodes, or use coarser states"
)

type PolicyProvider = Callable[[Ints], CandidatePolicy]  # returns the rows of these states


class TaskSpec(NamedTuple):
    states: Space
    actions: Space
    gamma: float | None  # None for the average reward
    is_binned: bool = False


@np.errstate(all="ignore")  # ratios can overflow, and their estimates are then not selected
def evaluate_candidates(
    log: EpisodeLog, task: TaskSpec, candidates: Mapping[str, PolicyProvider], limits: SizeLimits
) -> ComparisonResult:
    limits = limits._replace(cells=limits.cells // max(len(candidates), 1))
    counts = FoldTransitionCounts(log, (task.states.size, task.actions.size), task.gamma, limits)
    if not counts.step_count:
        selected = dict.fromkeys(candidates, SelectedEstimate(reason=REASON_NO_EPISODES))
        return ComparisonResult(selected, warnings=list(log.warnings))
    return _PolicyComparison(log, task, counts).score_candidates(candidates)


class _PolicyComparison:
    def __init__(self, log: EpisodeLog, task: TaskSpec, counts: FoldTransitionCounts) -> None:
        self.log, self.task, self.counts, self.model = log, task, counts, EmpiricalMdp(counts)
        self._warnings, statistics = list(log.warnings), counts.statistics
        episode_count = max(statistics.episode_count, 1)
        return_range = Interval(statistics.min_return, statistics.max_return)
        self.returns = ReturnStatistics(
            statistics.return_sum / episode_count, episode_count, return_range
        )
        self._has_whole_returns = (
            statistics.episode_count > 0
            and not counts.is_average_reward
            and statistics.tail_discount_sum <= MAX_TAIL_FRACTION * episode_count
        )
        self._has_probabilities = self._check_probabilities()
        self._trend = diagnostics.detect_reward_trend(counts)
        self.has_ratios = self._has_probabilities or self._trend.is_persistent
        self.training_models: list[EmpiricalMdp] = []  # each excludes one fold

    def score_candidates(self, candidates: Mapping[str, PolicyProvider]) -> ComparisonResult:
        counts, model = self.counts, self.model
        if candidates and self._has_probabilities and self._has_whole_returns:
            self.training_models = [EmpiricalMdp(counts, k) for k in range(counts.fold_count)]
        behavior = DirectMethod(model, model.behavior_policy, is_behavior=True)
        scorers = [_CandidateScorer(self, target) for target in self._load_targets(candidates)]
        row_counts = (scorer.row_count for scorer in scorers)
        *first_rows, row_count = accumulate(row_counts, initial=_BEHAVIOR_ROW + 1)

        covariance, fit_test = InfluenceCovariance(row_count), diagnostics.ModelFitTest(behavior)
        tail_values = np.nan_to_num(behavior.solution.start_values)
        for folded in self.log.iter_folded_batches():
            for steps in iter_step_arrays(folded, counts.state_index, counts.gamma):
                returns = compute_returns(steps.segments, tail_values[steps.final_states])
                probabilities = self._get_behavior_probabilities(folded, steps)
                terms = [
                    self.returns.compute_terms(steps.segments, returns),
                    behavior.compute_terms(steps, np.empty(0)),
                    *(each.compute_terms(folded.steps, steps, probabilities) for each in scorers),
                ]
                covariance.add_terms(np.vstack(terms))
                fit_test.add_steps(steps)

        is_time_ordered = not (counts.is_unordered or self._trend.is_sorted)
        misfit = fit_test.compute_misfit()
        selector = EstimatorSelector(
            covariance, None, misfit, self._has_probabilities, is_time_ordered
        )
        selector.logged = self._estimate_logged_value(behavior, selector)
        selected = {
            name: scorer.select_estimate(selector, row)
            for name, scorer, row in zip(candidates, scorers, first_rows, strict=True)
        }
        # Equal rewards still give different returns if episode lengths or durations differ.
        spread = counts.reward_range.width or covariance.compute_variance(_BEHAVIOR_ROW) ** 0.5
        has_intervals = spread > RELATIVE_TOLERANCE * abs(counts.reward_range.upper)
        if not has_intervals:
            has_steps = counts.step_count > 1
            self._warnings.append(REASON_CONSTANT_RETURNS if has_steps else REASON_TOO_FEW_EPISODES)
        return ComparisonResult(
            selected,
            covariance,
            counts.statistics.episode_count,
            selector.logged,
            counts.value_bounds,
            self._warnings,
            has_intervals,
            not counts.statistics.terminated_count,
            self.log.training_fraction < 1,
        )

    def _check_probabilities(self) -> bool:
        """Return whether the logged probabilities are usable, and warn if only some are."""
        sums, task = self.counts.propensity_sums, self.task
        logged_count, problem = sums[:, -1, audit.VISITS].sum(), None
        if 0 < logged_count < self.counts.step_count:
            problem = "only some episodes have probabilities"
        elif logged_count >= MIN_VARIANCE_SAMPLE_SIZE:
            states = self.counts.states
            problem = audit.diagnose_probabilities(sums, states, task.states, task.actions)
        if problem:
            self._warnings.append(f"{problem}. These figures do not use them")
        return bool(logged_count and not problem)

    def _get_behavior_probabilities(self, folded: FoldedBatch, steps: StepArrays) -> Floats:
        """Return the logged probabilities, or else the action frequencies of each step's period."""
        first_step, step_count = steps.first_step, len(steps.states)
        if self._has_probabilities or not self.has_ratios:
            return folded.batch.probabilities[first_step : first_step + step_count]
        periods = self.counts.get_periods(folded.first_step + first_step, step_count)
        visits = self.counts.period_visits
        state_visits = sum(visits[steps.states, a, periods] for a in range(visits.shape[1]))
        return np.asarray(visits[steps.states, steps.actions, periods] / state_visits)

    def _load_targets(self, candidates: Mapping[str, PolicyProvider]) -> list[TargetPolicy]:
        """Get each policy's probabilities under each mask, which takes a pass if there are any."""
        counts, has_steps = self.counts, self.model.state_visits > 0
        # A policy need not define its action in a state that only occurs as a final state.
        rows, states = np.maximum(has_steps.cumsum() - 1, 0), counts.states[has_steps]
        policies = [
            CandidatePolicy(*(table.take(rows, axis=1) for table in provider(states)))
            for provider in candidates.values()
        ]
        masked, scratch = [each.probabilities for each in policies], np.empty(counts.action_count)
        if counts.has_masks and policies:
            sums = [np.zeros((len(each), len(rows), counts.action_count + 1)) for each in masked]
            for folded in self.log.iter_folded_batches():
                states = counts.state_index.index_steps(steps := folded.steps).steps
                for policy, out in zip(policies, sums, strict=True):
                    accumulate_masked_policy(
                        steps, states, counts.has_mixed_masks, policy, out, scratch
                    )
            masked = [
                np.where(total[..., -1:], total[..., :-1] / total[..., -1:], unmasked)
                for unmasked, total in zip(masked, sums, strict=True)
            ]
        return [
            TargetPolicy(policy, probabilities, counts.has_mixed_masks, scratch)
            for policy, probabilities in zip(policies, masked, strict=True)
        ]

    def _estimate_logged_value(
        self, behavior: DirectMethod, selector: EstimatorSelector
    ) -> LinearizedEstimate | None:
        """Use the mean logged return, unless it depends too much on the model's tails."""
        if self._has_whole_returns:
            return self.returns.build_estimate(RETURNS_ROW, self.returns.mean)
        estimate, reason, _ = _build_model_estimate(behavior, _BEHAVIOR_ROW, self.task.states)
        bias = behavior.compute_discretization_bias() if self.task.is_binned else 0.0
        selected = selector.check_model_fit(SelectedEstimate(estimate, "model", reason), bias)
        if selected.estimate is None:
            self._warnings.append(f"the logged policy has no value, since {selected.reason}")
        return selected.estimate


def _build_model_estimate(
    direct: DirectMethod, row: int, states: Space
) -> tuple[LinearizedEstimate | None, str | None, diagnostics.Support]:
    """Return the direct method's estimate, or else the reason why there is none."""
    estimate, support = direct.build_estimate(row), diagnostics.check_support(direct, states)
    if support.reason or estimate is None:
        return None, support.reason or REASON_DIVERGES, support
    singleton_fraction = direct.occupancy[direct.model.visits == 1].sum() / direct.occupancy.sum()
    if direct.repeat_count < MIN_REPEATS and singleton_fraction > _MAX_SINGLETON_FRACTION:
        return None, REASON_SPARSE_LOG, support
    return estimate.shift(0, support.bias), None, support


class _CandidateScorer:
    """Its rows of terms are those of the model, the reweighted model and the doubly robust."""

    def __init__(self, comparison: _PolicyComparison, target: TargetPolicy) -> None:
        self._comparison, self._target = comparison, target
        policy, self._fold_policies = (
            target.masked_probabilities[0],
            target.masked_probabilities[1:],
        )
        self._is_learned = len(self._fold_policies) > 0
        self._direct = DirectMethod(comparison.model, policy)
        self._robust = DoublyRobustEstimator(comparison.returns)
        self._q, self._values = np.empty((0, 0, 0)), np.empty((0, 0))  # control variates, by fold
        if models := comparison.training_models:
            policies = self._fold_policies if self._is_learned else [policy] * len(models)
            mean, pairs = comparison.returns.mean, zip(models, policies, strict=True)
            self._q = np.stack([model.compute_control_variate(each, mean) for model, each in pairs])
            self._values = (self._q * policies).sum(axis=2)
        self.row_count = 1 + comparison.has_ratios + bool(models)

    def compute_terms(self, batch: BatchArrays, steps: StepArrays, behavior: Floats) -> Floats:
        if not self._comparison.has_ratios:
            return self._direct.compute_terms(steps, np.empty(0))
        out = np.empty((3, len(steps.states)))
        gather_predictions(batch, steps, self._target, False, self._q, self._values, out)
        terms = self._direct.compute_terms(steps, out[0] / behavior)
        if not len(self._q):
            return terms
        if self._is_learned:
            gather_predictions(batch, steps, self._target, True, self._q, self._values, out)
        tails = np.nan_to_num(self._direct.solution.start_values[steps.final_states])
        predictions = StepPredictions(out[0], out[1], out[2], tails)
        return np.vstack([terms, self._robust.compute_terms(steps.segments, predictions, behavior)])

    def select_estimate(self, selector: EstimatorSelector, row: int) -> SelectedEstimate:
        direct, comparison = self._direct, self._comparison
        model, reason, support = _build_model_estimate(direct, row, comparison.task.states)
        robust, gap = None, 0.0
        if len(self._q) and not support.is_violated:
            robust = self._robust.build_estimate(selector.covariance, row + 2, self._is_learned)
        if self._is_learned:
            fraction = comparison.log.training_fraction
            bias = estimate_maximization_bias(direct, self._fold_policies, fraction)
            if model and not bias.is_reliable:
                model, reason = None, REASON_SPARSE_LOG
            model = model and model.shift(-bias.mean, bias.error_bound, bias.variance)
            # The doubly robust estimate is that of the folds' policies. The model's estimate of
            # the gap is added only if it is negative, or if the folds lack most training data.
            is_partial = model and fraction < _MIN_CROSS_FITTING_FRACTION
            offset = bias.gain_over_folds if is_partial else min(bias.in_sample_gain, 0)
            robust, gap = robust and robust.shift(offset), bias.gain_over_folds - offset
        estimates = CandidateEstimates(
            model,
            model and direct.build_reweighted_estimate(model, selector.covariance),
            robust,
            reason,
            gap,
            _get_max_width_ratio(direct, self._is_learned),
            direct.compute_discretization_bias() if comparison.task.is_binned else 0.0,
        )
        episodes_per_step = comparison.returns.episode_count / comparison.counts.step_count
        result = EvaluationResult(
            effective_sample_size=direct.effective_sample_size * episodes_per_step,
            mean_weight=float(self._robust.ratios.mean),
            coverage=support.coverage,
        )
        return selector.select_estimator(estimates)._replace(diagnostics=result)


def _get_max_width_ratio(direct: DirectMethod, is_learned: bool) -> float:
    """Return how much wider than the model's the doubly robust interval may be, if they agree."""
    if not direct.is_noisy and direct.repeat_count >= MIN_REPEATS:
        return 0.0  # the state determined every outcome, so it omits nothing
    if is_learned:
        return _MAX_LEARNED_WIDTH_RATIO
    return MAX_WIDTH_RATIO if direct.model.counts.is_single_step else np.inf
