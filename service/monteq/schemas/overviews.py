"""A summary of the rewards in a learner's log."""

from pydantic import BaseModel, Field


class Stretch(BaseModel):
    """Consecutive batches, both ends included, and the range of their rewards."""

    first: int
    last: int
    min_reward: float
    max_reward: float


class LogOverview(BaseModel):
    accepted: int = Field(description="The sequence number of the last batch in the log.")
    usual: list[Stretch] = Field(
        description="The log in at most 200 stretches, less the rewards of odd and failed batches."
    )
    odd: list[Stretch] = Field(description="Batches with a reward far from those of the rest.")
    failed: list[Stretch]
    exclude: list[list[int]] = Field(description="Both of those, as a replay's `exclude`.")
