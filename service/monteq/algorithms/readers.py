"""The read interface of a learner.

Results have a row for each index in `states`. UNKNOWN_INDEX reads as a state without data.
"""

from typing import NamedTuple, Protocol

from monteq.core.arrays import Bools, Floats, Ints


class ValueEstimates(NamedTuple):
    """State values or action values. NaN means no data."""

    values: Floats
    standard_errors: Floats
    visits: Ints
    reason: str | None = None  # why some standard errors are NaN


class LearnerReader(Protocol):
    def get_preferences(self, states: Ints) -> Floats:
        """Return the scores that the greedy policy maximizes, with NaN for untried actions."""

    def get_state_visits(self, states: Ints) -> Floats:
        """Return the visit counts, summed over actions."""

    def compute_behavior_policy(self, states: Ints, illegal: Bools) -> Floats:
        """Return the algorithm's exploration policy, which applies when no ε is set."""

    def compute_action_values(self, states: Ints) -> ValueEstimates: ...

    def compute_state_values(self, states: Ints) -> ValueEstimates: ...

    def get_cumulative_weights(self, states: Ints) -> tuple[Floats, Floats]:
        """Return each pair's sum of sample weights C, and log C."""
