"""The greedy action of each state, with its statistical significance."""

from pydantic import Field

from monteq.schemas.fields import Page, SpaceElement
from monteq.schemas.queries import TableQuery
from monteq.schemas.reads import Versioned


class ChoiceQuery(TableQuery):
    departures: bool = Field(
        False, description="Keep only the states where `greedy` departs from the baseline."
    )


class ChoiceTable(Page, Versioned):
    """Each state's choice with its evidence. `search` follows the MDP's `display`, if any."""

    matches: int = Field(description="How many states there are on all the pages.")
    middle: int | None = Field(
        description="The place of a state amid the visits to all the matches, to centre a map on."
    )
    states: list[SpaceElement]
    places: list[int] = Field(description="Where each state stands in the whole table, from 0.")
    actions: list[SpaceElement]
    greedy: list[SpaceElement | None]
    settled: list[bool] = Field(description="The state has a choice, and that has no rival.")
    rivals: list[list[bool]] = Field(
        description="The other legal actions that the data cannot yet put below the greedy one."
    )
    legal: list[list[bool]]
    baseline: list[SpaceElement | None] | None = Field(
        description="The baseline's likeliest action; among equals, the greedy one."
    )
    values: list[float | None]
    value_errors: list[float | None] = Field(description="Standard errors, as are `q_errors`.")
    state_visits: list[int]
    q: list[list[float | None]]
    q_errors: list[list[float | None]]
    visits: list[list[int]]
    reason: str | None = Field(description="Why values or error bars are withheld, where any are.")
