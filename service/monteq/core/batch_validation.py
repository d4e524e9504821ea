"""Validation of a batch before it is stored. The compiled kernels do no checks of their own."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from monteq.core.arrays import Bools, Ints
from monteq.core.batch import FINAL_MISSING, Batch, locate_in_segments
from monteq.core.columns import NUMERIC_STEP_COLUMNS, PROBABILITY
from monteq.core.mdp import Mdp
from monteq.core.spaces import UNKNOWN_INDEX, Labels
from monteq.errors import MonteqError, TooLarge


class BatchValidationError(MonteqError):
    """An invalid episode or step. Each format converts it to a JSON pointer, or a row and column.

    `field` is a key of COLUMN_BY_FIELD. `detail` is a predicate whose subject is the invalid
    value or, if `step` is None, the episode.
    """

    def __init__(self, field: str, episode: int, step: int | None, detail: str) -> None:
        subject = "" if step is None else f", step {step}: its entry in {field}"
        super().__init__(f"episode {episode}{subject} {detail}")
        self.field, self.episode, self.step, self.detail = field, episode, step, detail


@dataclass(frozen=True)
class BatchValidator:
    """One learner's requirements for a batch. Readers encode invalid elements as UNKNOWN_INDEX."""

    mdp: Mdp
    max_steps: int
    needs_probabilities: bool = False
    needs_final_states: bool = False
    # The open states that the target policy defines, or None if it defines all of them.
    covered_states: Labels | None = None

    def check_size(self, step_count: int) -> None:
        if step_count > self.max_steps:
            raise TooLarge(
                f"a batch may have at most {self.max_steps:,} steps (MONTEQ_MAX_BATCH_STEPS): "
                "split this one into smaller batches"
            )

    def validate(self, batch: Batch) -> None:
        self.check_size(batch.steps)
        self._check_space_membership(batch)
        self._check_numbers(batch)
        if self.mdp.has_restrictions:
            self._check_spec_restrictions(batch)
        if len(batch.legal_offsets):
            self._check_reported_legal_actions(batch)
        if self.covered_states is not None:
            uncovered = self.covered_states.encode(batch.labels)[batch.states] == UNKNOWN_INDEX
            detail = 'is not in the target policy, which has no "otherwise"'
            _raise_for_first_invalid(batch, uncovered, "states", detail)

    def _check_space_membership(self, batch: Batch) -> None:
        if batch.states[step := batch.states.argmin()] == UNKNOWN_INDEX:
            _raise_step_error(batch, int(step), "states", f"is not {self.mdp.state_description}")
        if batch.actions[step := batch.actions.argmin()] == UNKNOWN_INDEX:
            _raise_step_error(batch, int(step), "actions", f"is not {self.mdp.actions}")
        is_unknown = batch.finals == UNKNOWN_INDEX
        if is_unknown[episode := int(is_unknown.argmax())]:
            last_step = int(batch.offsets[episode + 1]) - 1
            _raise_step_error(batch, last_step, "final", f"is not {self.mdp.state_description}")
        if (
            self.needs_final_states
            and batch.finals[episode := int(batch.finals.argmin())] == FINAL_MISSING
        ):
            detail = (
                "is truncated and lacks its final state, from which this learner bootstraps: "
                'send that state, or use a learner with "truncation": "terminal"'
            )
            raise BatchValidationError("final", episode, None, detail)

    def _check_numbers(self, batch: Batch) -> None:
        # argmin and argmax return the index of a NaN, which fails every comparison.
        low, high = self.mdp.reward_range
        for step in batch.rewards.argmin(), batch.rewards.argmax():
            if not low <= batch.rewards[step] <= high:
                detail = f"is not a reward from {low:g} to {high:g}"
                _raise_step_error(batch, int(step), "rewards", detail)
        probabilities = batch.probabilities
        if self.needs_probabilities and (not len(probabilities) or np.isnan(probabilities.max())):
            first_missing = int(probabilities.argmax()) if len(probabilities) else 0
            detail = "has no behavior probabilities, which importance sampling never assumes"
            episode, _ = locate_in_segments(batch.offsets, first_missing)
            raise BatchValidationError(PROBABILITY.argument, episode, None, detail)
        for column in NUMERIC_STEP_COLUMNS:
            if len(values := getattr(batch, column.field)):
                invalid = (values < column.minimum) | (values > column.maximum)
                if column.is_integer:
                    invalid |= values != np.floor(values)
                detail = f"is not a {column.display_name} {column.range_description}"
                _raise_for_first_invalid(batch, invalid, column.argument, detail)

    def _get_spec_state_indices(self, batch: Batch) -> Ints:
        if self.mdp.open:
            return self.mdp.states.encode(batch.labels)[batch.states]
        return batch.states

    def _check_spec_restrictions(self, batch: Batch) -> None:
        states = self._get_spec_state_indices(batch)
        detail = "is a terminal state, in which no action can be taken"
        _raise_for_first_invalid(batch, self.mdp.terminal.take(states), "states", detail)
        detail = "is not among the MDP's legal actions of its state"
        pairs = states * np.int64(self.mdp.actions.size) + batch.actions
        _raise_for_first_invalid(batch, self.mdp.illegal.take(pairs), "actions", detail)

    def _check_reported_legal_actions(self, batch: Batch) -> None:
        legal_counts = np.diff(batch.legal_offsets)
        steps = np.repeat(np.arange(batch.steps), legal_counts)
        if (invalid := batch.legal_actions == UNKNOWN_INDEX).any():
            detail = f"lists an action that is not {self.mdp.actions}"
            _raise_step_error(batch, int(steps[invalid.argmax()]), "legal_actions", detail)
        states = self._get_spec_state_indices(batch)[steps]
        if (invalid := self.mdp.illegal[states, batch.legal_actions]).any():
            detail = "lists an action that the MDP does not allow in that state"
            _raise_step_error(batch, int(steps[invalid.argmax()]), "legal_actions", detail)
        unlisted = legal_counts > 0
        unlisted[steps[batch.legal_actions == batch.actions[steps]]] = False
        detail = "is not among the legal actions sent with it"
        _raise_for_first_invalid(batch, unlisted, "actions", detail)


def _raise_for_first_invalid(batch: Batch, invalid: Bools, field: str, detail: str) -> None:
    if invalid[step := invalid.argmax()]:
        _raise_step_error(batch, int(step), field, detail)


def _raise_step_error(batch: Batch, step: int, field: str, detail: str) -> NoReturn:
    raise BatchValidationError(field, *locate_in_segments(batch.offsets, step), detail)
