"""The request and response of `/step`, which records an episode step by step."""

from pydantic import ConfigDict, Field, StrictBool

from monteq.schemas.fields import Duration, Omittable, RequestModel, Reward, SpaceElement
from monteq.schemas.reads import Versioned


class StepRequest(RequestModel):
    """What came of the last action, and where things stand. An episode starts with no `trail`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"state": [13, 2, 1]}]})

    state: Omittable[SpaceElement] = Field(None, description="May be left out with `terminated`.")
    legal_actions: Omittable[list[SpaceElement]] = Field(
        None, description="What is allowed right now."
    )
    trail: Omittable[str] = Field(None, description="That of the last answer, as it came.")
    reward: Omittable[Reward] = Field(None, description="With `trail`: what the last action paid.")
    duration: Omittable[Duration] = Field(None, description="How long it lasted; 1 by default.")
    terminated: StrictBool = Field(False, description="The episode has reached its end.")
    truncated: StrictBool = Field(False, description="The episode is cut off in `state`.")


class StepAnswer(Versioned):
    """What to do now. `action` is null once the episode is over and on disk."""

    action: SpaceElement | None
    probability: float | None = Field(description="The chance with which the action was drawn.")
    trail: str | None = Field(description="Opaque. Send it back with the next step.")
    failed_batches: int = Field(
        description="If this grows, steps are stored but not learned from: `GET /log` says why."
    )
