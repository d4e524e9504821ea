"""The choice among a candidate's estimators.

The model is the most precise, but it needs a Markov state and unconfounded counts. The doubly
robust estimator needs only true probabilities, so it takes precedence. The reweighted model
corrects for a behavior policy that changed over time, but also needs a Markov state.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from monteq.evaluation.comparison_result import SelectedEstimate
from monteq.evaluation.influence import InfluenceCovariance, LinearizedEstimate
from monteq.schemas.reads import Verdict

MAX_WIDTH_RATIO = 3.0  # of the doubly robust interval to the model's
_DISAGREEMENT_ALPHA = 0.01
_ADAPTIVE_BIAS_Z_SCORE = 2.0
_NEGLIGIBLE_MISFIT_FRACTION = 0.01  # of the value

REASON_ORDER_DEPENDENT = (
    "the verdict depends on whether the rows are in time order, since both the rewards and the "
    "choice of actions change along the log: import the file into a new learner with --time COLUMN"
)
REASON_NOT_MARKOV = (
    "the model does not reproduce the logged returns (they differ by {:.3g}), so the state omits "
    "something that matters, such as the time remaining or the position within a bin, or "
    "truncated episodes are marked as terminated"
)


class CandidateEstimates(NamedTuple):
    model: LinearizedEstimate | None = None
    reweighted_model: LinearizedEstimate | None = None
    doubly_robust: LinearizedEstimate | None = None
    reason: str | None = None  # why `model` is None
    expected_gap: float = 0.0  # `model` minus `doubly_robust`, if they score different policies
    max_width_ratio: float = 0.0  # if the two agree, `model` replaces an interval this much wider
    discretization_bias: float = 0.0


@dataclass
class EstimatorSelector:
    covariance: InfluenceCovariance
    logged: LinearizedEstimate | None
    misfit: float  # of the model to the logged returns
    # Without logged probabilities, the reweighted model uses each period's action frequencies.
    # Those are valid only if the log is in time order.
    has_probabilities: bool
    is_time_ordered: bool

    def select_estimator(self, estimates: CandidateEstimates) -> SelectedEstimate:
        model, robust = estimates.model, estimates.doubly_robust
        if model is None:
            reason = None if robust else estimates.reason
            return SelectedEstimate(robust, "doubly_robust", reason)
        selected = self._check_confounding(model, estimates.reweighted_model)
        selected = self.check_model_fit(selected, estimates.discretization_bias)
        if robust is None:
            return selected
        if self._is_different(robust.shift(estimates.expected_gap), model):
            return SelectedEstimate(robust, "doubly_robust", self._describe_disagreement(model))
        if selected.estimate is None:
            return SelectedEstimate(robust, "doubly_robust")
        width, model_width = self._compute_width(robust), self._compute_width(selected.estimate)
        if width > estimates.max_width_ratio * model_width:
            return selected
        is_wide = width > MAX_WIDTH_RATIO * model_width
        note = self._describe_model_verdict(robust, selected.estimate) if is_wide else None
        return SelectedEstimate(robust, "doubly_robust", note)

    def check_model_fit(
        self, selected: SelectedEstimate, discretization_bias: float
    ) -> SelectedEstimate:
        """Withhold an estimate from a model that misfits the log, or else widen it by the misfit.

        Binned states always omit something, so their estimates are only widened.
        """
        if selected.estimate is None:
            return selected
        value, error, *_ = self.covariance.compute_estimate(selected.estimate)
        misfit, reason = abs(self.misfit), selected.reason
        if misfit > max(error, _NEGLIGIBLE_MISFIT_FRACTION * abs(value)):
            reason = REASON_NOT_MARKOV.format(misfit)
            if not discretization_bias:
                return SelectedEstimate(reason=reason)
        estimate = selected.estimate.shift(0, max(discretization_bias, misfit))
        return selected._replace(estimate=estimate, reason=reason)

    def _check_confounding(
        self, model: LinearizedEstimate, reweighted: LinearizedEstimate | None
    ) -> SelectedEstimate:
        if reweighted is None:
            return SelectedEstimate(model, "model")
        if not self._is_different(reweighted, model):
            # A learner resamples the pairs whose means are too high, so the others stay too low.
            # Logged probabilities remove that bias, at a small cost if there is none.
            gap = self.covariance.compute_difference(reweighted, model).value
            variance = self.covariance.compute_variance(reweighted.row, model.row)
            error = math.sqrt(self.covariance.compute_variance(model.row))
            min_gap = max(_ADAPTIVE_BIAS_Z_SCORE * math.sqrt(variance), error, model.bias)
            if self.has_probabilities and abs(gap) > min_gap:
                return SelectedEstimate(reweighted, "reweighted_model")
            return SelectedEstimate(model, "model")
        if self.has_probabilities or self.is_time_ordered:
            reason = self._describe_disagreement(model)
            return SelectedEstimate(reweighted, "reweighted_model", reason)
        if self._get_verdict(model) != self._get_verdict(reweighted):
            return SelectedEstimate(model, "model", REASON_ORDER_DEPENDENT, has_verdict=False)
        return SelectedEstimate(model, "model")

    def _is_different(self, first: LinearizedEstimate, second: LinearizedEstimate) -> bool:
        difference = self.covariance.compute_difference(first, second)
        return difference.compute_interval(_DISAGREEMENT_ALPHA).excludes_zero

    def _compute_width(self, estimate: LinearizedEstimate) -> float:
        return self.covariance.compute_estimate(estimate).compute_interval().width

    def _get_verdict(self, estimate: LinearizedEstimate) -> Verdict | None:
        if self.logged is None:
            return None
        difference = self.covariance.compute_difference(estimate, self.logged)
        return difference.compute_verdict_interval().verdict

    def _describe_disagreement(self, model: LinearizedEstimate) -> str:
        return (
            "the estimators disagree: pooled counts give "
            f"{self.covariance.compute_estimate(model).value:.4g}, but the behavior policy adapted "
            "to the rewards or changed along with them, or the state omits something that matters"
        )

    def _describe_model_verdict(
        self, robust: LinearizedEstimate, model: LinearizedEstimate
    ) -> str | None:
        verdict = self._get_verdict(model)
        if self._get_verdict(robust) != "undecided" or verdict == "undecided":
            return None
        return f"the model, which assumes that the state holds all that matters, finds it {verdict}"
