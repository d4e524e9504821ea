"""Comparison of policies on one learner's log."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from monteq.schemas.fields import Column, Count, Omittable, Probability, RequestModel, SpaceElement
from monteq.schemas.learners import PolicyInput
from monteq.schemas.reads import Verdict, Versioned

MAX_CANDIDATES = 20

ComparisonEstimator = Literal["doubly_robust", "reweighted_model", "model", "importance_sampling"]
CandidateName = Annotated[str, Field(min_length=1, max_length=256)]


class LoggedStates(RequestModel):
    """A policy's `actions` or `probabilities` at each step of the applied, unpruned batches."""

    through: Count = Field(description="The last batch that is covered, and scored.")
    actions: Omittable[list[SpaceElement]] = None
    probabilities: Omittable[Column[Column[Probability]]] = None


class Candidate(PolicyInput):
    """A policy in any form, or `learned`."""

    logged_states: Omittable[LoggedStates] = Field(
        None, description="For `fitted_q`: a function that the client evaluated on the log."
    )

    learned: Omittable[Annotated[bool, Field(strict=True)]] = Field(
        None,
        description="The greedy policy that the learner serves, and that a saved policy would "
        "freeze. Cross-fitting removes the bias of scoring it on its own training data.",
    )


class CompareRequest(RequestModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"candidates": {"best": {"learned": True}}}]}
    )

    candidates: Omittable[dict[CandidateName, Candidate]] = Field(
        None, max_length=MAX_CANDIDATES, description="By name. By default just `learned`."
    )


class Worth(BaseModel):
    value: float | None = Field(
        description="Of an episode; for the average reward, of a unit of time."
    )
    lower: float | None = Field(description="With `upper`, a 95% interval for `value`.")
    upper: float | None


class Difference(BaseModel):
    difference: float | None
    difference_lower: float | None = Field(
        description="With `difference_upper`, an interval. A list of them holds jointly at 95%."
    )
    difference_upper: float | None
    verdict: Verdict = Field(description="`undecided` unless that interval excludes 0.")


class _NamedCandidate(BaseModel):
    name: str


class CandidateScore(Difference, Worth, _NamedCandidate):
    """Its difference and verdict are against the logged policy."""

    estimator: ComparisonEstimator | None
    episodes_needed: int | None = Field(
        description="While undecided: the log size for about 80% power at this difference."
    )
    reason: str | None = Field(description="Why figures are withheld, or what to know of them.")


class _CandidatePair(BaseModel):
    first: str
    second: str


class PairScore(Difference, _CandidatePair):
    """The first candidate minus the second, paired by episode."""


class Comparison(Versioned):
    episodes: int
    logged: Worth = Field(description="The value of the behavior policy.")
    candidates: list[CandidateScore] = Field(description="In the order given.")
    pairs: list[PairScore]
    warnings: list[str] = Field(description="About the log as a whole.")
