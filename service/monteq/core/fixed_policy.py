"""A user-supplied policy: a target policy, a baseline or an initial policy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monteq.core.arrays import Floats, Ints
from monteq.core.mdp import SUM_TOLERANCE, Mdp, check_cell_count
from monteq.core.space_conversion import convert_table
from monteq.core.spaces import UNKNOWN_INDEX, Labels, check_unique, encode_or_raise
from monteq.errors import InvalidInput, format_value
from monteq.schemas.learners import PolicyInput


@dataclass(frozen=True)
class FixedPolicy:
    """Action probabilities with a row per state or, if the states are open, per label.

    If the states are not enumerable, the only row applies to all of them.
    """

    probabilities: Floats
    labels: list[str]
    is_complete: bool  # whether unlisted open states fall back to the uniform policy

    @cached_property
    def states(self) -> Labels:
        return Labels(self.labels)

    def get_rows(self, labels: list[str], mdp: Mdp) -> Floats:
        """Return the action probabilities of the open states in `labels`."""
        rows = build_uniform_policy(mdp, mdp.states.encode(labels))
        row_indices = self.states.encode(labels)
        rows[row_indices != UNKNOWN_INDEX] = self.probabilities[
            row_indices[row_indices != UNKNOWN_INDEX]
        ]
        return rows

    def convert_to_mdp(self, source: Mdp, target: Mdp) -> FixedPolicy:
        """Convert the policy to `target`. A row with no mass on legal actions becomes uniform."""
        rows, labels = convert_table(self.probabilities, source, target, self.labels, np.add)
        states = target.states.encode(labels) if target.open else np.arange(len(rows))
        rows = np.where(target.illegal[states], 0, np.nan_to_num(rows))
        sums = rows.sum(axis=1, keepdims=True)
        rows = np.divide(rows, sums, out=build_uniform_policy(target, states), where=sums > 0)
        return FixedPolicy(rows, labels, self.is_complete or not target.open)

    @classmethod
    def from_input(cls, table: PolicyInput, mdp: Mdp, pointer: str, max_cells: int) -> FixedPolicy:
        field = "greedy" if table.probabilities is None else "probabilities"
        row_count = len(getattr(table, field) or ())
        if not mdp.is_enumerable and (table.states or row_count > 1):
            raise InvalidInput(
                f"a table cannot list these states, since {mdp.non_enumerable_reason}: give one "
                "row without `states`, which applies to all, or a saved policy",
                pointer,
            )
        state_count = row_count if mdp.open else max(row_count, mdp.states.size)
        check_cell_count(state_count, mdp.actions.size, max_cells)
        rows = _parse_probability_rows(table, mdp, f"{pointer}/{field}", pointer)
        states = _parse_row_states(table, mdp, len(rows), f"{pointer}/{field}", pointer)
        has_action = rows.any(axis=1)
        is_illegal = ((rows > 0) & mdp.illegal[states]).any(axis=1)
        if is_illegal.any():
            detail = "takes an action that is not legal in its state"
            raise InvalidInput(detail, f"{pointer}/{field}/{is_illegal.argmax()}")
        if mdp.open:
            labels = np.array(table.states, object)[has_action].tolist()
            return cls(rows[has_action], labels, table.otherwise is not None)

        missing = ~mdp.terminal[:-1]
        missing[states[has_action]] = False
        if missing.any() and table.otherwise is None:
            if not mdp.is_enumerable:
                raise InvalidInput('has no action: add one, or "otherwise": "uniform"', pointer)
            state = mdp.states.decode(np.array([missing.argmax()]))[0]
            raise InvalidInput(
                f"omits {missing.sum():,} of the states, such as {format_value(state)}: "
                'add them, or "otherwise": "uniform"',
                pointer,
            )
        probabilities = build_uniform_policy(mdp, np.arange(mdp.states.size))
        probabilities[states[has_action]] = rows[has_action]
        return cls(probabilities, [], True)


def build_uniform_policy(mdp: Mdp, states: Ints) -> Floats:
    legal = ~mdp.illegal[states]
    rows: Floats = legal / legal.sum(axis=1, keepdims=True)
    return rows


def _parse_probability_rows(
    table: PolicyInput, mdp: Mdp, rows_pointer: str, pointer: str
) -> Floats:
    """Return `table` as rows over all actions. A null `greedy` entry becomes a row of zeros."""
    if table.probabilities is not None:
        columns: Ints = np.arange(mdp.actions.size)
        if table.actions is not None:
            columns = encode_or_raise(mdp.actions, table.actions, f"{pointer}/actions")
            check_unique(columns, table.actions, f"{pointer}/actions")
        for row_index, row in enumerate(table.probabilities):
            if len(row) != len(columns):
                detail = f"expected {len(columns)} probabilities, got {len(row)}"
                raise InvalidInput(detail, f"{rows_pointer}/{row_index}")
            if abs(sum(row) - 1) > SUM_TOLERANCE:
                raise InvalidInput(f"adds up to {sum(row)}, not 1", f"{rows_pointer}/{row_index}")
        rows = np.zeros((len(table.probabilities), mdp.actions.size))
        rows[:, columns] = np.reshape(table.probabilities, (len(rows), len(columns)))
        return rows
    if table.greedy is None:
        raise InvalidInput("give probabilities, greedy or the name of a saved policy", pointer)
    has_action = np.array([action is not None for action in table.greedy], bool)
    placeholder = mdp.actions.decode(np.zeros(1, int))[0]
    actions = [placeholder if action is None else action for action in table.greedy]
    rows = np.zeros((len(actions), mdp.actions.size))
    rows[np.arange(len(rows)), encode_or_raise(mdp.actions, actions, rows_pointer)] = has_action
    return rows


def _parse_row_states(
    table: PolicyInput, mdp: Mdp, row_count: int, rows_pointer: str, pointer: str
) -> Ints:
    """Return the MDP's state index for each row of `table`."""
    if table.states is None:
        if mdp.open or row_count != mdp.states.size:
            detail = f"has {row_count:,} rows: give one for every state, or name their states"
            raise InvalidInput(detail, rows_pointer)
        return np.arange(row_count)
    if len(table.states) != row_count:
        raise InvalidInput(f"has {row_count:,} rows for {len(table.states):,} states", rows_pointer)
    states = mdp.encode_states(table.states, f"{pointer}/states")
    state_ids = Labels(table.states).encode(table.states) if mdp.open else states
    check_unique(state_ids, table.states, f"{pointer}/states")
    return states
