"""Batches of episodes and their receipts."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from monteq.schemas.fields import (
    MAX_POLICY_ID,
    Count,
    Duration,
    Omittable,
    Page,
    RequestModel,
    Reward,
    SpaceElement,
)

UploadFormat = Literal["arrow", "parquet", "csv", "jsonl"]


class Episode(RequestModel):
    """One episode of T steps. `rewards[t]` follows `actions[t]` in `states[t]`."""

    states: list[SpaceElement] = Field(description="T members, or T + 1 with the final state.")
    actions: Omittable[list[SpaceElement]] = Field(
        None, description="May be left out where the MDP has one action."
    )
    rewards: list[Reward] = Field(min_length=1)
    behavior_probabilities: Omittable[list[Annotated[float, Field(gt=0, le=1)]]] = Field(
        None, description="The chance that the acting policy gave each action."
    )
    legal_actions: Omittable[list[list[SpaceElement] | None]] = Field(
        None, description="What was allowed at each step; null where that is not reported."
    )
    durations: Omittable[list[Duration]] = Field(
        None, description="How long each step lasted, by default 1. It discounts by γ^duration."
    )
    policy_ids: Omittable[list[Annotated[int, Field(ge=0, le=MAX_POLICY_ID)]]] = Field(
        None,
        description="For `fitted_q`: the policy that played each step, as the recorder and `/step` "
        "set it. The default, 0, means a log.",
    )
    truncated: bool = Field(False, description="The episode was cut off; it did not end.")
    continued: bool = Field(
        False, description="It carries on an episode that was cut off, and is no new start."
    )


class Episodes(RequestModel):
    """A batch. It is taken whole or refused whole."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "episodes": [
                        {
                            "states": [[13, 2, 1], [19, 2, 1]],
                            "actions": ["hit", "stick"],
                            "rewards": [0, 1],
                            "behavior_probabilities": [0.5, 0.5],
                            "truncated": False,
                        }
                    ]
                }
            ]
        }
    )

    episodes: list[Episode] = Field(min_length=1)


class Receipt(BaseModel):
    """Proof that a batch is stored. It will be applied exactly once, in order."""

    learner: str
    sequence: int
    episodes: int
    steps: int
    status: Literal["accepted", "applied", "failed"]
    accepted_at: datetime
    min_reward: float
    max_reward: float
    tag: str | None
    key: str | None = Field(None, description="The `Idempotency-Key` that it was sent with.")
    ignored_columns: list[str]
    reason: str | None = Field(description="Why the batch failed.")


class ReceiptList(Page):
    batches: list[Receipt]


class PruneRequest(RequestModel):
    """Drop the episodes of applied batches. Receipts and tables stay."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"through": 1}]})

    through: Omittable[Count] = Field(
        None, description="The last sequence number to drop; by default the learner's version."
    )
