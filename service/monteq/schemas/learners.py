"""Learners: their settings and their status."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from monteq.errors import InvalidInput
from monteq.schemas.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, AlgorithmName, AlgorithmTraits
from monteq.schemas.fields import (
    Column,
    Count,
    Name,
    Omittable,
    Page,
    Probability,
    RequestModel,
    SpaceElement,
)

Estimator = Literal[
    "weighted",
    "ordinary",
    "per_decision",
    "discounting_aware_weighted",
    "discounting_aware_ordinary",
    "doubly_robust",
]
Visits = Literal["first", "every", "initial"]
Truncation = Literal["bootstrap", "terminal"]

POLICY_FIELDS = "target_policy", "baseline", "initial_policy"


class PolicyInput(RequestModel):
    """A policy as `probabilities`, as `greedy` actions, or by the name of a saved `policy`.

    A whole answer of `GET /policy` can be sent as it is; its `probabilities` win.
    """

    policy: Omittable[Name] = None
    external: Omittable[Literal[True]] = Field(
        None, description="As a `baseline` of `fitted_q`: a function that the client evaluates."
    )
    probabilities: Omittable[Column[Column[Probability]]] = None
    greedy: Omittable[list[SpaceElement | None]] = None
    states: Omittable[list[SpaceElement]] = Field(
        None, description="The state of each row; by default all, in order."
    )
    actions: Omittable[list[SpaceElement]] = Field(
        None, description="The action of each column; by default all, in order."
    )
    otherwise: Omittable[Literal["uniform"]] = Field(
        None, description="What to do in the states that the table leaves out."
    )
    learner: Omittable[Name] = Field(
        None, description="The learner that made the table: its episodes cannot score it."
    )
    version: Omittable[Count] = Field(None, description="That learner's version.")
    kind: Omittable[str] = Field(None, description="Ignored.")
    next_offset: Omittable[Count] = Field(None, description="Ignored.")


class Replay(RequestModel):
    """Start the log with another learner's batches."""

    learner: Name
    exclude: list[Annotated[list[Count], Field(min_length=2, max_length=2)]] = Field(
        default_factory=list,
        max_length=10_000,
        description="Ranges `[first, last]` of sequence numbers to leave out, both ends included.",
    )
    share: Omittable[Annotated[list[Probability], Field(min_length=2, max_length=2)]] = Field(
        None, description="Keep the episodes whose stable hash lies in `[low, high)`."
    )


class _LearnerSettings(BaseModel):
    name: Name
    mdp: Name
    algorithm: AlgorithmName
    gamma: Omittable[Probability] = Field(None, description="Overrides the MDP's discount.")
    visits: Omittable[Visits] = Field(None, description="Which steps of an episode count.")
    truncation: Omittable[Truncation] = Field(
        None, description="Complete a truncated episode from its final state's value, or with 0."
    )
    recency: Omittable[Annotated[float, Field(ge=0, le=1e6, strict=True)]] = Field(
        None, description="How fast old returns fade; 0 is the plain mean."
    )
    step_size: Omittable[Annotated[float, Field(gt=0, le=1, strict=True)]] = Field(
        None, description="A constant α in place of w / C."
    )
    epsilon: Omittable[Probability] = Field(None, description="The share of exploring actions.")
    epsilon_decay: Omittable[Annotated[float, Field(gt=0, le=1e15, strict=True)]] = Field(
        None, description="With n here, ε(s) = ε · n / (n + visits(s))."
    )
    estimator: Omittable[Estimator] = None
    half_life_steps: Omittable[Annotated[float, Field(ge=1, le=1e15, strict=True)]] = Field(
        None, description="Evidence this many steps old counts half."
    )
    trace_decay: Omittable[Probability] = Field(
        None, description="λ of the λ-returns; 1 is gradient Monte Carlo."
    )
    replay: Omittable[Replay] = None

    @property
    def traits(self) -> AlgorithmTraits:
        return ALGORITHMS[self.algorithm]


def _remove_default(schema: dict[str, Any]) -> None:
    """A generated client would send the schema's default, and so override the MDP's."""
    del schema["default"]


class LearnerSpec(_LearnerSettings, RequestModel):
    """One method on one MDP. A setting that the algorithm does not use is refused."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"name": "bj", "mdp": "blackjack", "algorithm": "mc_epsilon_greedy", "epsilon": 0.1}
            ]
        }
    )

    algorithm: AlgorithmName = Field(
        DEFAULT_ALGORITHM,
        description="By default `fitted_q` for continuous or many states, else `empirical_model`.",
        json_schema_extra=_remove_default,
    )
    target_policy: Omittable[PolicyInput] = Field(None, description="The policy to evaluate.")
    initial_policy: Omittable[PolicyInput] = Field(
        None, description="The behaviour in states that have no data yet."
    )
    baseline: Omittable[PolicyInput] = Field(
        None,
        description="The rule in use today. `greedy` leaves it only on evidence, and exploring "
        "starts from it.",
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_null_algorithm(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("algorithm", "") is None:
            return {name: value for name, value in data.items() if name != "algorithm"}
        return data

    @property
    def input_policies(self) -> dict[str, PolicyInput]:
        return {field: policy for field in POLICY_FIELDS if (policy := getattr(self, field))}

    @property
    def evaluates(self) -> bool:
        """Whether the learner evaluates a fixed policy (prediction) rather than optimizing one."""
        return not self.traits.supports_control or self.target_policy is not None

    @property
    def discount(self) -> float:
        """γ after `apply_defaults`; 1 for the average-reward objective."""
        return 1.0 if self.gamma is None else float(self.gamma)

    @property
    def average_reward(self) -> bool:
        """Whether the objective is the average reward. Valid only after `apply_defaults`."""
        return self.gamma is None

    @property
    def bootstraps(self) -> bool:
        return self.truncation == "bootstrap"

    def apply_defaults(self, gamma: float | None) -> Self:
        """Validate the settings and fill in defaults, so that stored learners ignore later ones.

        `gamma` is the MDP's discount, or None if its objective is the average reward.
        """
        if gamma is None and self.gamma is None and not self.traits.supports_average_reward:
            supported = ", ".join(
                name for name, traits in ALGORITHMS.items() if traits.supports_average_reward
            )
            detail = (
                f"{self.algorithm} cannot learn the average reward: "
                f"use {supported}, or give a gamma"
            )
            raise InvalidInput(detail, "/algorithm")
        defaults = self.traits.settings | {"gamma": gamma}
        for setting in sorted({name for traits in ALGORITHMS.values() for name in traits.settings}):
            if getattr(self, setting) is not None and setting not in defaults:
                accepted = ", ".join(sorted(defaults))
                detail = f"{self.algorithm} does not use {setting}; it takes {accepted}"
                raise InvalidInput(detail, f"/{setting}")
        if (
            "target_policy" in defaults
            and not self.traits.supports_control
            and not self.target_policy
        ):
            raise InvalidInput(f"{self.algorithm} requires a target_policy", "/target_policy")
        if len(policy_fields := list(self.input_policies)) > 1:
            detail = (
                "a learner with a target_policy does not act, so it takes no other policy"
                if self.target_policy
                else "baseline is also the initial policy, so initial_policy must be omitted"
            )
            raise InvalidInput(detail, f"/{policy_fields[1]}")
        for field, policy in self.input_policies.items():
            if policy.external and (self.traits.tabular or len(policy.model_dump()) > 1):
                detail = "only a baseline of fitted_q can be external, and then has no other field"
                raise InvalidInput(detail, f"/{field}/external")
        if self.step_size and self.recency:
            raise InvalidInput("recency cannot be combined with a constant step_size", "/recency")
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.model_copy(update=unset)


class LearnerSummary(_LearnerSettings):
    """A learner's settings, with the defaults filled in, and how far it has got."""

    evaluates: bool = Field(description="It values a fixed policy, and does not look for the best.")
    version: int = Field(description="The sequence number of the last batch processed.")
    accepted: int = Field(description="The sequence number of the last batch in the log.")
    episodes: int = Field(description="In the batches applied, as are the next counts.")
    steps: int
    truncated_episodes: int
    skipped_episodes: int = Field(
        description="Truncated at γ = 1 in a state that had no value yet, and so not learned from."
    )
    failed_batches: int
    backlog_steps: int = Field(description="Steps accepted and not yet processed.")
    stored_bytes: int = Field(description="The size of the stored episodes.")
    pruned_through: int = Field(description="Batches up to this one have lost their episodes.")
    changed_at_step: int | None = Field(description="About when the world last changed.")
    set_aside: str | None = Field(
        description="Why no worker takes the next batch, until an admin retries or skips it."
    )
    warnings: list[str]
    created_at: datetime
    last_accepted_at: datetime | None


class LearnerInfo(LearnerSummary):
    target_policy: Omittable[PolicyInput] = None
    initial_policy: Omittable[PolicyInput] = None
    baseline: Omittable[PolicyInput] = None


class LearnerList(Page):
    learners: list[LearnerSummary]
