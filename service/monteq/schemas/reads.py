"""Queries of a learner's estimates and policies. A missing estimate is null, never 0."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from monteq.schemas.fields import Count, Omittable, Page, Probability, RequestModel, SpaceElement

PolicyKind = Literal["greedy", "epsilon_greedy", "behavior"]
Verdict = Literal["better", "worse", "undecided"]


class Versioned(BaseModel):
    version: int = Field(description="The one committed version that this answer comes from.")


class PolicyTable(Page, Versioned):
    learner: str
    kind: PolicyKind
    states: list[SpaceElement]
    actions: list[SpaceElement]
    greedy: list[SpaceElement | None] = Field(
        description="The best tried legal action of each state."
    )
    probabilities: list[list[float]]


class ValueTable(Page, Versioned):
    states: list[SpaceElement]
    values: list[float | None]
    standard_errors: list[float | None]
    visits: list[int]
    reason: str | None = Field(description="Why error bars are withheld, where any are.")


class QTable(Page, Versioned):
    states: list[SpaceElement]
    actions: list[SpaceElement]
    q: list[list[float | None]]
    c: list[list[float | None]] = Field(description="Null also where it does not fit a float.")
    log_c: list[list[float | None]]
    standard_errors: list[list[float | None]]
    visits: list[list[int]]
    reason: str | None = Field(description="Why error bars are withheld, where any are.")


class SavedActRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"states": [[13, 2, 1]]}]})

    states: list[SpaceElement]
    legal_actions: Omittable[list[list[SpaceElement]]] = Field(
        None, description="What is allowed in each of the states right now."
    )
    include_q: StrictBool = Field(False, description="Also answer the action values, as `q`.")


class ActRequest(SavedActRequest):
    kind: PolicyKind = "greedy"
    epsilon: Omittable[Probability] = Field(None, description="Overrides the learner's own.")
    seed: Omittable[Count] = Field(None, description="Makes the draws repeatable.")


class Actions(Versioned):
    actions: list[SpaceElement | None] = Field(description="Under `greedy`, null without data.")
    probabilities: list[float | None] = Field(description="The chance of each action drawn.")
    q: Omittable[list[list[float | None]]] = Field(
        None, description="With `include_q`: by state and action. Null if illegal or unknown."
    )


class Network(Versioned):
    """What a simulator needs to play a `fitted_q` learner's behavior policy locally."""

    behavior: dict[str, Any] = Field(description="The networks and the exploration parameters.")
    baseline: Omittable[dict[str, Any]] = Field(
        None, description="On request: its `network`, or its `probabilities` by state index."
    )


class StartsRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"count": 10}]})

    count: int = Field(ge=1, le=1_000_000)
    states: Omittable[list[SpaceElement]] = Field(None, description="Start only in these.")
    seed: Omittable[Count] = None


class Starts(Versioned):
    """Legal, non-terminal pairs in random order, each once before any repeats."""

    states: list[SpaceElement]
    actions: list[SpaceElement]


class Evaluation(Versioned):
    """What a policy is worth at the start of an episode, and how far to trust that."""

    episodes: int
    value: float | None = Field(description="Of the target policy; in control, of the greedy one.")
    standard_error: float | None
    lower: float | None = Field(description="With `upper`, a 95% interval for `value`.")
    upper: float | None
    headroom: float | None = Field(
        description="In control, a 95% upper bound on what further learning could add."
    )
    reward_rate: float | None = Field(
        description="Reward per unit of time, where the task goes on for ever."
    )
    reward_rate_lower: float | None
    reward_rate_upper: float | None
    reason: str | None = Field(description="Why a figure is withheld.")
    logged_value: float | None = Field(
        description="The mean return of the logged policy. Like `value`, it includes the tails of "
        "truncated episodes, and is null where those are not known."
    )
    difference: float | None = Field(description="`value` less `logged_value`.")
    difference_standard_error: float | None = Field(description="Paired by episode.")
    difference_lower: float | None
    difference_upper: float | None
    verdict: Verdict | None = Field(description="Against the logged policy.")
    effective_sample_size: float | None
    mean_weight: float | None = Field(description="Near 1 where the logger covers the target.")
    coverage: float | None = Field(
        description="The target's probability on actions seen, averaged over the visits to states."
    )
    exact_value: float | None = Field(
        description="With known dynamics: of the target, or else of the greedy policy."
    )
    optimal_value: float | None
    score: float | None = Field(None, description="`fitted_q`: the mean undiscounted return.")
    score_lower: float | None = None
    score_upper: float | None = None
    episode_length: float | None = Field(None, description="`fitted_q`: the mean number of steps.")
    episode_length_lower: float | None = None
    episode_length_upper: float | None = None
    evaluated_episodes: int | None = Field(
        None, description="`fitted_q`: the number of episodes or segments behind these figures."
    )


class History(Versioned):
    """A learning curve of bounded length. Each point sums up the batches since the one before."""

    versions: list[int]
    episodes: list[int] = Field(description="Episodes so far.")
    mean_returns: list[float | None] = Field(
        description="The mean discounted return as played; null where no episode began."
    )
    values: list[float | None] | None = Field(
        description="The estimate so far: of the target, or in control of the greedy policy."
    )
    lower: list[float | None] = Field(description="With `upper`, its 95% interval, where known.")
    upper: list[float | None]
