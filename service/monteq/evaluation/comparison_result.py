"""The scores of a log's candidates. `/evaluation` and `/compare` both format them from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from monteq.evaluation.influence import InfluenceCovariance, LinearizedEstimate
from monteq.schemas.comparisons import CandidateScore, ComparisonEstimator, PairScore, Worth
from monteq.statistics.evaluation_result import EvaluationResult
from monteq.statistics.intervals import UNBOUNDED, Interval
from monteq.statistics.standard_errors import (
    REASON_OVERFLOW,
    REASON_TOO_FEW_EPISODES,
    join_reasons,
)

_POWER_SAMPLE_SIZE_FACTOR = ((1.96 + 0.84) / 1.96) ** 2  # raises the power from 50% to 80%

REASON_NO_EPISODES = "the log has no episodes"
REASON_UNINFORMATIVE = (
    "the interval spans every value that the logged rewards allow: log more episodes"
)


class SelectedEstimate(NamedTuple):
    estimate: LinearizedEstimate | None = None
    estimator: ComparisonEstimator | None = None
    reason: str | None = None
    has_verdict: bool = True
    diagnostics: EvaluationResult = EvaluationResult()


@dataclass
class ComparisonResult:
    selected_estimates: Mapping[str, SelectedEstimate]
    covariance: InfluenceCovariance = field(default_factory=lambda: InfluenceCovariance(0))
    episode_count: int = 0
    logged: LinearizedEstimate | None = None
    value_bounds: Interval = UNBOUNDED  # the values that the rewards allow
    warnings: list[str] = field(default_factory=list)
    has_intervals: bool = True
    is_continuing: bool = False  # no episode of the log terminated
    is_partial: bool = False  # the log is part of a longer one, so a value needs an interval

    @property
    def scored_count(self) -> int:
        return sum(selected.estimate is not None for selected in self.selected_estimates.values())

    def to_evaluation(self, name: str) -> EvaluationResult:
        """Return a candidate's score, with the log's warnings appended to its reason."""
        result = self._evaluate_candidate(name)
        return result._replace(reason=join_reasons(result.reason, *self.warnings))

    def summarize_value(self, estimate: LinearizedEstimate | None) -> Worth:
        result = self.evaluate_value(estimate)
        return Worth(value=result.value, lower=result.lower, upper=result.upper)

    def evaluate_value(self, linearized: LinearizedEstimate | None) -> EvaluationResult:
        """Return the value and its interval, within `value_bounds`."""
        if linearized is None:
            return EvaluationResult()
        estimate = self.covariance.compute_estimate(linearized)
        value = self.value_bounds.clip_value(estimate.value)
        result = EvaluationResult(value=math.nan if self.is_partial else value)
        if not self.has_intervals:
            return result
        if not math.isfinite((interval := estimate.compute_interval()).width):
            has_samples = self.covariance.sample_count > 1
            return result._replace(
                reason=REASON_OVERFLOW if has_samples else REASON_TOO_FEW_EPISODES
            )
        if interval.contains(self.value_bounds):
            return result._replace(reason=REASON_UNINFORMATIVE)
        lower, upper = interval.clip(*self.value_bounds)
        return EvaluationResult(None, value, estimate.standard_error, lower, upper)

    def score_candidates(self) -> list[CandidateScore]:
        return [
            self.format_score(name, self._evaluate_candidate(name), selected.estimator)
            for name, selected in self.selected_estimates.items()
        ]

    def format_score(
        self, name: str, result: EvaluationResult, estimator: ComparisonEstimator | None
    ) -> CandidateScore:
        return CandidateScore(
            name=name,
            **_get_response_fields(result),
            estimator=None if math.isnan(result.value) else estimator,
            episodes_needed=_estimate_episodes_needed(result, self.episode_count),
        )

    def score_pairs(self) -> list[PairScore]:
        pair_count, scores = math.comb(self.scored_count, 2), []
        estimates = {
            name: selected.estimate
            for name, selected in self.selected_estimates.items()
            if not math.isnan(self._evaluate_candidate(name).value)
        }
        for first, second in combinations(self.selected_estimates, 2):
            has_verdict = all(self.selected_estimates[name].has_verdict for name in (first, second))
            result = self._attach_difference(
                EvaluationResult(),
                (estimates.get(first), estimates.get(second)),
                pair_count if has_verdict else 0,
            )
            scores.append(PairScore(first=first, second=second, **_get_response_fields(result)))
        return scores

    def _evaluate_candidate(self, name: str) -> EvaluationResult:
        estimate, _, reason, has_verdict, diagnostics = self.selected_estimates[name]
        value = self.evaluate_value(estimate)
        if value.reason == REASON_UNINFORMATIVE:
            value, estimate = EvaluationResult(value.reason), None
        result = diagnostics._replace(
            reason=join_reasons(value.reason, reason),
            value=value.value,
            standard_error=value.standard_error,
            lower=value.lower,
            upper=value.upper,
            logged_value=self.evaluate_value(self.logged).value,
        )
        comparison_count = self.scored_count if has_verdict else 0
        return self._attach_difference(result, (estimate, self.logged), comparison_count)

    def _attach_difference(
        self,
        result: EvaluationResult,
        estimates: tuple[LinearizedEstimate | None, LinearizedEstimate | None],
        comparison_count: int,
    ) -> EvaluationResult:
        """Add the first estimate minus the second. A `comparison_count` of 0 omits the interval."""
        first, second = estimates
        if not (first and second):
            return result
        clipped = self.evaluate_value(first).value - self.evaluate_value(second).value
        if not (self.has_intervals and comparison_count):
            return result._replace(difference=clipped)
        difference = self.covariance.compute_difference(first, second)._replace(value=clipped)
        return result.attach_difference(difference, comparison_count, self.value_bounds.width)


def _get_response_fields(result: EvaluationResult) -> dict[str, Any]:
    return result._asdict() | {"verdict": result.verdict or "undecided"}


def _estimate_episodes_needed(result: EvaluationResult, episode_count: int) -> int | None:
    """An interval shrinks as 1 / √n, and its end toward 0 has to exclude 0."""
    gain = result.difference
    margin = abs(gain - (result.difference_lower if gain > 0 else result.difference_upper))
    if result.verdict != "undecided" or not 1e6 * abs(gain) > margin:
        return None
    count = max(episode_count, 1) * _POWER_SAMPLE_SIZE_FACTOR * (margin / gain) ** 2
    return int(float(f"{count:.2g}"))
