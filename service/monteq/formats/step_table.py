"""A table with one row per step and columns named by role, and its grouping into episodes."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa

from monteq.core.arrays import Bools, Ints
from monteq.errors import InvalidInput, format_value
from monteq.formats.column import Column, is_nondecreasing
from monteq.formats.column_types import concatenate_tables
from monteq.formats.header import ROW_NUMBER_COLUMN, Header


class StepTable:
    """Indexed by role. Rows are numbered from 1, unless the table has a ROW_NUMBER_COLUMN."""

    def __init__(self, table: pa.Table, header: Header) -> None:
        self.arrow_table, self.header = table, header
        self._columns = dict(zip(table.schema.names, table.columns, strict=True))
        self.roles, self.row_count = set(self._columns), table.num_rows

    @classmethod
    def from_chunks(cls, chunks: Sequence[pa.Table], header: Header) -> StepTable:
        if not chunks:
            raise InvalidInput("the table has no rows: a batch needs at least one episode")
        return cls(chunks[0] if len(chunks) == 1 else concatenate_tables(chunks), header)

    def __getitem__(self, role: str) -> Column:
        if role not in self.roles:
            raise self.header.build_missing_column_error(role)
        column = self._columns[role]
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        name = self.header.name_by_role.get(role, role)
        return Column(array, name, self.get_row_number, self.header.uses_decimal_comma)

    def get_row_number(self, index: int) -> int:
        if ROW_NUMBER_COLUMN not in self.roles:
            return index + 1
        return int(self.arrow_table.column(ROW_NUMBER_COLUMN)[index].as_py())

    def get_element_columns(self, role: str) -> list[Column]:
        """Return the single column of a state or action, or else one column per dimension."""
        dimension_roles = self.header.dimension_roles[role]
        roles = [role] if role in self.roles or not dimension_roles else dimension_roles
        return [self[name] for name in roles]

    def has_element_columns(self, role: str) -> bool:
        return not self.roles.isdisjoint([role, *self.header.dimension_roles[role]])

    def reject_element(self, role: str, index: int, detail: str) -> NoReturn:
        """Raise InvalidInput for a row's value of `role`, which may span several columns."""
        if role in self.roles:
            self[role].reject_cell(index, detail)
        columns = self.get_element_columns(role)
        value = format_value([column.array[index].as_py() for column in columns])
        row = self.get_row_number(index)
        raise InvalidInput(f"{value} {detail}", row=row, column=columns[0].name)

    def reject_next_state(self, index: int) -> NoReturn:
        detail = f"is not the state of the next step, in row {self.get_row_number(index + 1)}: "
        detail += "rows are missing, or out of order with no step column to order them"
        self.reject_element("next_state", index, detail)

    def read_flags(self, role: str) -> Bools:
        """Mark the rows in which `role` is true. All are false if the column is absent."""
        if role not in self.roles:
            return np.zeros(self.row_count, bool)
        return self[role].to_boolean_masks()[0]

    def take_rows(self, order: Ints) -> StepTable:
        table = self.arrow_table.take(order)
        if ROW_NUMBER_COLUMN not in self.roles:
            table = table.append_column(ROW_NUMBER_COLUMN, pa.array(order + 1))
        return StepTable(table, self.header)

    def group_by_episode(self) -> tuple[StepTable, Bools]:
        """Order rows by their episode's first appearance, then by step. Return (table, is_last)."""
        ordinals = self["episode"].to_episode_ordinals()
        sort_keys = self["step"].to_sort_keys() if "step" in self.roles else None
        is_last = mark_run_ends(ordinals)
        if is_nondecreasing(ordinals) and (
            sort_keys is None or _mark_increasing_steps(sort_keys, is_last).all()
        ):
            return self, is_last
        order = np.arange(len(ordinals)) if sort_keys is None else sort_keys.argsort(kind="stable")
        order = order[ordinals[order].argsort(kind="stable")]
        ordered, is_last = self.take_rows(order), mark_run_ends(ordinals[order])
        if sort_keys is None:
            return ordered, is_last
        if not (is_increasing := _mark_increasing_steps(sort_keys[order], is_last)).all():
            index = int(is_increasing.argmin())
            detail = f"is also the step of row {ordered.get_row_number(index)} of its episode: "
            detail += "remove the duplicate row, or give each episode a unique id"
            ordered["step"].reject_cell(index + 1, detail)
        return ordered, is_last


def mark_run_ends(numbers: Ints) -> Bools:
    is_last = np.ones(len(numbers), bool)
    np.not_equal(numbers[1:], numbers[:-1], out=is_last[:-1])
    return is_last


def _mark_increasing_steps(sort_keys: Ints, is_last: Bools) -> Bools:
    return (sort_keys[1:] > sort_keys[:-1]) | is_last[:-1]
