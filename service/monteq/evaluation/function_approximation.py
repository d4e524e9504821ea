"""Evaluation without a table: from a policy's own segments, or from a log by cross-fitting.

A network's Q is only ever a control variate, so no value depends on its being right.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from monteq.algorithms.fitted_q import offline, segment_statistics
from monteq.algorithms.fitted_q.segment_statistics import SegmentStatistics
from monteq.algorithms.network_snapshot import CHUNK_ROWS, StateArrays
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.hash_split import hash_episodes
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.errors import InvalidInput
from monteq.evaluation.comparison_result import ComparisonResult, SelectedEstimate
from monteq.evaluation.doubly_robust import StepPredictions, compare_predictions
from monteq.evaluation.importance_sampling import MAX_COMPARABLE_TAIL_FRACTION
from monteq.schemas.learners import LearnerSpec
from monteq.statistics.evaluation_result import EvaluationResult
from monteq.statistics.importance_ratios import MIN_VARIANCE_SAMPLE_SIZE
from monteq.statistics.intervals import Estimate
from monteq.statistics.standard_errors import REASON_CONSTANT_RETURNS, REASON_TOO_FEW_EPISODES

FOLD_COUNT = 3

_USE_SIMULATOR = "let a simulator play the policy, through the recorder or /step"
REASON_NO_SEGMENTS = "the served policy has not played an episode since it was chosen"
REASON_SHORT_LOG = f"an estimate from a log needs {MIN_VARIANCE_SAMPLE_SIZE} episodes"
REASON_AVERAGE_REWARD = (
    f"a reward rate cannot be estimated from a log without a table: {_USE_SIMULATOR}"
)
REASON_TRUNCATED = (
    "the log's episodes are truncated, so a value would depend on the network's predictions: "
    f'{_USE_SIMULATOR}, or set truncation to "terminal" if the cut is the end of the task'
)
WARNING_ESTIMATED_PROBABILITIES = (
    "the log lacks behavior probabilities, so they were estimated from the states: the result "
    "holds only if the logged actions depended on nothing else"
)

# Takes the indices of steps in the log, and returns the action probabilities (steps, actions).
type LogPolicy = Callable[[Ints], Floats]


def summarize_segments(measure: segment_statistics.Estimate) -> EvaluationResult:
    """Return the Monte Carlo mean of one of the `SegmentStatistics`, with its interval."""
    mean, count = measure.mean, measure.count
    if count < 2:
        return EvaluationResult(REASON_TOO_FEW_EPISODES if count else REASON_NO_SEGMENTS, mean)
    if measure.minimum == measure.maximum:
        return EvaluationResult(REASON_CONSTANT_RETURNS, mean)
    extremes = (mean - measure.minimum) / count, (measure.maximum - mean) / count
    estimate = Estimate(mean, math.sqrt(measure.variance / count), *extremes, count - 1)
    return EvaluationResult(None, mean, estimate.standard_error, *estimate.compute_interval())


def evaluate_segments(
    statistics: SegmentStatistics, is_average_reward: bool, is_continuing: bool
) -> EvaluationResult:
    if not (is_average_reward or is_continuing):
        return summarize_segments(statistics.discounted_return)
    rate = summarize_segments(statistics.reward_rate)
    reason = "the episodes do not end, so only the reward rate is measured"
    return (rate if is_average_reward else EvaluationResult(rate.reason or reason))._replace(
        reward_rate=rate.value, reward_rate_lower=rate.lower, reward_rate_upper=rate.upper
    )


class CrossFittedLog:
    """A log, and for each fold the models that are fitted to the other folds on first use."""

    def __init__(self, mdp: Mdp, spec: LearnerSpec, batch: Batch) -> None:
        self.mdp, self.spec, self.batch = mdp, spec, batch
        self.states = StateArrays.from_batch(mdp, batch)
        self._episode_folds = (hash_episodes(0, batch.episodes) * FOLD_COUNT).astype(np.int32)
        self._step_folds = np.repeat(self._episode_folds, np.diff(batch.offsets))

    @property
    def nbytes(self) -> int:
        return 2 * sum(array.nbytes for array in self.states) + 64 * self.batch.steps

    def predict_policy(self, policy: LogPolicy | None) -> StepPredictions:
        """None means `learned`: in each fold, the policy that the other folds teach."""
        probabilities, q, values = np.empty((3, self.batch.steps))
        for fold, network in enumerate(self._fold_networks):
            for steps in self._split_fold(fold):
                states, taken = self.states.select(steps), self._index_taken_actions(steps)
                rows = policy(steps) if policy else states.compute_policy(network)
                action_values = network.compute_q(states.coordinates)
                probabilities[steps], q[steps] = rows[taken], action_values[taken]
                values[steps] = (rows * action_values).sum(axis=1)
        return StepPredictions(probabilities, q, values, np.zeros(self.batch.episodes), not policy)

    def compare_policies(self, policies: Mapping[str, LogPolicy | None]) -> ComparisonResult:
        try:
            self._check_estimable()
            predictions = {name: self.predict_policy(policy) for name, policy in policies.items()}
        except InvalidInput as error:
            unscored = dict.fromkeys(policies, SelectedEstimate(reason=error.detail))
            return ComparisonResult(unscored, episode_count=int(self._is_start.sum()))
        result = compare_predictions(self._weighted_batch, self.spec.discount, predictions)
        if self._lacks_probability.any():
            result.warnings.append(WARNING_ESTIMATED_PROBABILITIES)
        return result

    def estimate_score_and_length(
        self, policy: LogPolicy | None
    ) -> tuple[EvaluationResult, EvaluationResult]:
        """Return the undiscounted return and the episode length of a policy that has a value."""
        if not self._is_start.all():  # only first segments are scored
            return EvaluationResult(), EvaluationResult()
        batch, predictions = self._weighted_batch, self.predict_policy(policy)
        score = compare_predictions(batch, 1, {"": predictions}).to_evaluation("")
        # With each reward 1, the return is the length. A control variate of 1 is exact at the end.
        ones = np.ones(batch.steps)
        counting = {"": predictions._replace(q=ones, values=ones)}
        length = compare_predictions(replace(batch, rewards=ones), 1, counting).to_evaluation("")
        return score, EvaluationResult(value=1.0) if batch.steps == batch.episodes else length

    def _check_estimable(self) -> None:
        batch, is_start = self.batch, self._is_start
        if self.spec.average_reward:
            raise InvalidInput(REASON_AVERAGE_REWARD)
        if is_start.sum() < MIN_VARIANCE_SAMPLE_SIZE:
            raise InvalidInput(REASON_SHORT_LOG)
        durations = batch.durations if len(batch.durations) else np.ones(batch.steps)
        tail_discounts = self.spec.discount ** np.add.reduceat(durations, batch.offsets[:-1])
        has_tail = (batch.finals != FINAL_TERMINATED) & self.spec.bootstraps
        if (tail_discounts * has_tail)[is_start].mean() > MAX_COMPARABLE_TAIL_FRACTION:
            raise InvalidInput(REASON_TRUNCATED)

    @property
    def _is_start(self) -> Bools:
        batch = self.batch
        return ~batch.continued if len(batch.continued) else np.ones(batch.episodes, bool)

    @property
    def _lacks_probability(self) -> Bools:
        logged = self.batch.probabilities
        return np.isnan(logged) if len(logged) else np.ones(self.batch.steps, bool)

    @cached_property
    def _fold_networks(self) -> list[NetworkPolicy]:
        batches = map(self._select_other_folds, range(FOLD_COUNT))
        return [offline.fit_policy(self.mdp, self.spec, batch) for batch in batches]

    @cached_property
    def _weighted_batch(self) -> Batch:
        """The log, with an estimate for each missing behavior probability."""
        if not (is_missing := self._lacks_probability).any():
            return self.batch
        probabilities = np.empty(self.batch.steps)
        for fold in range(FOLD_COUNT):
            predict = offline.fit_action_probabilities(self.mdp, self._select_other_folds(fold))
            for steps in self._split_fold(fold):
                rows = self.states.select(steps).map_chunks(predict)
                probabilities[steps] = rows[self._index_taken_actions(steps)]
        if not is_missing.all():
            probabilities = np.where(is_missing, probabilities, self.batch.probabilities)
        return replace(self.batch, probabilities=probabilities)

    def _select_other_folds(self, fold: int) -> Batch:
        return self.batch.select_episodes(self._episode_folds != fold)

    def _split_fold(self, fold: int) -> list[Ints]:
        steps = np.flatnonzero(self._step_folds == fold)
        return np.array_split(steps, 1 + len(steps) // CHUNK_ROWS)

    def _index_taken_actions(self, steps: Ints) -> tuple[Ints, Ints]:
        return np.arange(len(steps)), self.batch.actions[steps]
