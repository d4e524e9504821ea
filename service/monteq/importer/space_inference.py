"""Inference of an MDP's state and action spaces from the values in a log."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from monteq.client.connection import JsonObject
from monteq.core.arrays import Ints
from monteq.core.columns import normalize_column_name
from monteq.core.spaces import Labels, Space, get_axes
from monteq.errors import InvalidInput, format_value
from monteq.formats.column import Column, unpack_booleans
from monteq.formats.header import Header
from monteq.formats.list_parsing import parse_list
from monteq.formats.step_table import StepTable
from monteq.importer.batching import merge_chunks
from monteq.importer.column_statistics import MAX_BINS, STEPS_PER_STATE_ACTION, ColumnStatistics

type BinCounts = Mapping[str | None, int]
type Dimensions = dict[str, ColumnStatistics]

_MIN_CHUNK_ROWS = 2048  # a block of a wide CSV file has too few rows to amortize the column loop
_JOINT_ACTION = "joint action"  # an action array as a whole, as opposed to its dimensions


def infer_spaces(
    chunks: Iterable[pa.Table], header: Header, bins: BinCounts, *, stateless: bool, for_table: bool
) -> tuple[JsonObject, JsonObject]:
    """Return the state and action specs. Without an action column, there is one action.

    `bins` maps a dimension name to its bin count, and None to the count for all other measurements.
    A state's measurement without a count is continuous or, `for_table`, gets a count that suits
    the log's size. A `stateless` log may also lack a state column.
    """
    bins = {name and normalize_column_name(name): count for name, count in bins.items()}
    states: Dimensions = {}
    actions: Dimensions = {}
    joint_actions = ColumnStatistics("action", "action", can_measure=False, needs_sample=False)
    step_count = 0
    for chunk in merge_chunks(chunks, _MIN_CHUNK_ROWS):
        table, step_count = StepTable(chunk, header), step_count + len(chunk)
        is_state_optional = stateless and not header.unrecognized_columns
        for noun, name, column, is_primary in _iter_dimension_columns(table, is_state_optional):
            if noun == _JOINT_ACTION:
                if not any(dimension.is_measurement for dimension in actions.values()):
                    joint_actions.observe_column(column.as_text(), is_primary=False)
                continue
            dimensions = states if noun == "state" else actions
            if name not in dimensions:
                dimensions[name] = _create_statistics(noun, name, table, bins, for_table)
            dimensions[name].observe_column(column, is_primary=is_primary)
    if unknown := bins.keys() - {None, *states, *actions}:
        names = ", ".join([*states, *actions])
        raise InvalidInput(
            f"--bins names {format_value(unknown.pop())}, which is not one of {names}"
        )
    for dimension in states.values():
        dimension.classify_state(for_table=for_table)
    for name, dimension in actions.items():
        dimension.classify_action(allows_many_labels=bins.get(name, bins.get(None)) == 0)
    state_spec, action_spec = _build_space_specs(states, actions, step_count, bins, for_table)
    # With one-hot arrays, for example, most combinations of dimension values are not actions.
    combination_count = math.prod(len(dimension.distinct_values) for dimension in actions.values())
    is_binned = any(dimension.is_measurement for dimension in actions.values())
    if not is_binned and 0 < len(joint_actions.distinct_values) < combination_count:
        action_spec = {"labels": sorted(joint_actions.distinct_values)}
    return state_spec, action_spec


def _create_statistics(
    noun: str, name: str, table: StepTable, bins: BinCounts, for_table: bool
) -> ColumnStatistics:
    # A behavior probability refers to the exact action, not to its bin.
    has_probabilities = noun == "action" and "behavior_probability" in table.roles
    if has_probabilities and bins.get(name):
        detail = "is the probability of one action, and not of its bin: --ignore it"
        raise InvalidInput(detail, column=table.header.name_by_role["behavior_probability"])
    bin_count = bins.get(name, bins.get(None))
    statistics = ColumnStatistics(
        noun,
        name,
        can_measure=bin_count != 0 and not has_probabilities,
        needs_sample=for_table or noun == "action" or bool(bin_count),
    )
    statistics.is_measurement = bool(bins.get(name))
    return statistics


def find_confusable_labels(space: Space) -> Iterator[list[str]]:
    """Yield groups of labels that differ only in case, width, trailing dots or unprintables."""
    for axis in get_axes(space):
        groups = defaultdict(list)
        for label in axis.labels if isinstance(axis, Labels) else ():
            visible = "".join(filter(str.isprintable, normalize("NFKC", label)))
            groups[visible.casefold().rstrip(".")].append(label)
        yield from (labels for labels in groups.values() if len(labels) > 1)


def _iter_dimension_columns(
    table: StepTable, stateless: bool
) -> Iterator[tuple[str, str, Column, bool]]:
    """Yield ("state", "action" or _JOINT_ACTION, dimension name, values, is primary)."""
    for noun, role in ("state", "state"), ("state", "next_state"), ("action", "action"):
        if (role != "state" or stateless) and not table.has_element_columns(role):
            continue
        names = [noun] if role in table.roles else table.header.dimension_roles[noun]
        rows = _find_nonterminal_rows(table) if role == "next_state" else None
        for name, column in zip(names, table.get_element_columns(role), strict=True):
            if rows is not None:
                column = _drop_missing(column.take_rows(rows))
            for dimension in _split_dimensions(noun, name, column):
                yield *dimension, role == noun
    if "legal_actions" in table.roles and "action" in table.roles:
        legal_actions = table["legal_actions"].as_lists().flatten_lists()
        for dimension in _split_dimensions("action", "action", legal_actions):
            yield *dimension, False


def _find_nonterminal_rows(table: StepTable) -> Ints:
    """Return the rows whose `next_state` must be valid. After termination it need not be."""
    if "terminated" in table.roles:
        return np.flatnonzero(~table.read_flags("terminated"))
    return np.flatnonzero(table.read_flags("truncated"))


def _drop_missing(column: Column) -> Column:
    return column.take_rows(np.flatnonzero(~column.mark_missing_tokens()))


def _split_dimensions(noun: str, name: str, column: Column) -> Iterator[tuple[str, str, Column]]:
    """Split a column of equal-length arrays into one dimension per array index."""
    if name == noun:  # validation rejects a whole state or action that is blank
        column = column.take_rows(np.flatnonzero(unpack_booleans(column.array.is_valid())))
    if not len(column.array):
        return
    is_list = pa.types.is_list(column.array.type)
    if name == noun and (is_list or (column.is_text and parse_list(column.array[0].as_py()))):
        lists = column.as_lists()
        lengths = lists.array.value_lengths().fill_null(0).to_numpy()
        if lengths.min() == lengths.max() > 0:
            for axis in range(lengths[0]):
                yield noun, f"{name}_{axis}", lists.get_list_element(axis)
            if noun == "action":
                yield _JOINT_ACTION, name, column
            return
    if is_list:
        column.reject_cell(0, "is among arrays that differ in length or are in a dimension column")
    yield noun, name, column


def _build_space_specs(
    states: Dimensions, actions: Dimensions, step_count: int, bins: BinCounts, for_table: bool
) -> tuple[JsonObject, JsonObject]:
    def is_continuous(name: str) -> bool:
        bin_count = bins.get(name, bins.get(None))
        return states[name].is_measurement and not (for_table or bin_count)

    specs: dict[ColumnStatistics, JsonObject] = {}
    if has_continuous := any(map(is_continuous, states)):
        for name, dimension in states.items():
            dimension.promote_numbers()
            if is_continuous(name):
                specs[dimension] = {"continuous": True}
            elif dimension.has_blanks and not dimension.is_measurement:
                dimension.distinct_values[""] = ""
    for dimension in states.values():
        if dimension.is_measurement and dimension not in specs and dimension.first_missing_cell:
            detail = "is missing, and bins cannot hold that: omit --bins and --algorithm, so that "
            dimension.first_missing_cell.reject_cell(0, detail + "the dimension is continuous")
    cell_count, binned = 1, []
    for dimensions in states, actions:
        for name, dimension in dimensions.items():
            if dimension in specs:
                continue
            if bins.get(name):
                specs[dimension] = dimension.build_binned_spec(bins[name])
                cell_count *= bins[name]
            elif dimension.is_measurement:
                binned.append(dimension)
            else:
                specs[dimension] = dimension.build_discrete_spec(with_gaps=dimensions is states)
                # A network shares its samples between states, so only its actions count.
                if dimensions is actions or not has_continuous:
                    cell_count *= max(len(dimension.distinct_values), 1)
    if binned:
        supported_count = round(
            (step_count / (STEPS_PER_STATE_ACTION * cell_count)) ** (1 / len(binned))
        )
        bin_count = bins.get(None) or min(max(supported_count, 2), MAX_BINS)
        specs |= {dimension: dimension.build_binned_spec(bin_count) for dimension in binned}
    return (
        _combine_dimension_specs({name: specs[states[name]] for name in states}, "state"),
        _combine_dimension_specs({name: specs[actions[name]] for name in actions}, "action"),
    )


def _combine_dimension_specs(dimensions: dict[str, JsonObject], noun: str) -> JsonObject:
    if not dimensions:
        return {"size": 1}
    if list(dimensions) == [noun]:
        if "continuous" not in dimensions[noun]:
            return dimensions[noun]
        dimensions = {f"{noun}_0": dimensions[noun]}  # only a dimension can be continuous
    if noun in dimensions:
        detail = "some cells are arrays and others are not, or differ in length"
        raise InvalidInput(detail, column=noun)
    return {"dimensions": [{"name": name} | spec for name, spec in dimensions.items()]}
