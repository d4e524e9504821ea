"""Export of a learner's tables and log to CSV or Parquet."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from monteq.client import Client, Learner
from monteq.client.atomic_write import open_atomic
from monteq.core.batch import Batch
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels, Space
from monteq.formats.batch_to_table import build_element_columns, convert_batch_to_table
from monteq.formats.budget import limit_row_count
from monteq.formats.column_types import DICTIONARY_TEXT, TEXT
from monteq.formats.header import BATCH_COLUMN, UNORDERED_COLUMN
from monteq.formats.text_parsing import escape_formulas
from monteq.importer.batching import merge_chunks
from monteq.schemas.reads import PolicyKind

ROW_GROUP_ROWS = 2**18


def iter_log_tables(learner: Learner, progress: Callable[[float], None]) -> Iterator[pa.Table]:
    """Yield each applied batch with a BATCH_COLUMN, since batch boundaries affect some methods."""
    version, episode_count = learner.wait().version, 0
    for receipt in takewhile(lambda receipt: receipt.sequence <= version, learner.receipts()):
        if receipt.status == "applied" and receipt.steps:
            table = learner.episodes(receipt.sequence)
            episode_ids = pc.add(table["episode"], episode_count - table["episode"][0].as_py())
            yield _append_batch_columns(
                table.set_column(0, "episode", episode_ids), receipt.sequence
            )
            episode_count += receipt.episodes
        progress(receipt.sequence / version)
    if not episode_count:
        empty = np.empty(0, np.int32)
        batch = Batch(np.zeros(1, int), empty, empty, np.empty(0), empty)
        yield _append_batch_columns(convert_batch_to_table(batch, learner.mdp), 0)


def _append_batch_columns(table: pa.Table, sequence: int) -> pa.Table:
    is_unordered = UNORDERED_COLUMN.encode() in (table.schema.metadata or {})
    table = table.replace_schema_metadata()
    table = table.append_column(BATCH_COLUMN, pa.array(np.full(len(table), sequence)))
    return table.append_column(UNORDERED_COLUMN, pa.array(np.full(len(table), is_unordered)))


def fetch_learner_table(learner: Learner, table_name: str, kind: PolicyKind) -> pa.Table:
    """Wait until the log is applied, then fetch `values`, `q`, or else the policy of `kind`."""
    mdp, version = learner.mdp, learner.wait().version
    if table_name == "values":
        v = learner.values(min_version=version)
        statistics = {"value": v.values, "standard_error": v.standard_errors, "visits": v.visits}
        return _build_state_table(mdp, v.states, statistics)
    if table_name == "q":
        q = learner.q(min_version=version)
        statistics = {"q": q.q, "standard_error": q.standard_errors, "visits": q.visits}
        return _build_state_action_table(mdp, q.states, statistics | {"c": q.c, "log_c": q.log_c})
    policy = learner.policy(kind, min_version=version)
    if kind == "greedy":
        return _build_state_table(mdp, policy.states, {}, policy.greedy)
    return _build_state_action_table(mdp, policy.states, {"probability": policy.probabilities})


def fetch_saved_policy_table(client: Client, name: str) -> pa.Table:
    policy = client.saved_policy(name).table()
    statistics = {"value": policy.values, "standard_error": policy.standard_errors}
    return _build_state_table(Mdp(client.mdp(policy.mdp)), policy.states, statistics, policy.greedy)


def _build_state_columns(mdp: Mdp, states: list[Any], repeats: int = 1) -> dict[str, pa.Array]:
    space: Space = Labels(states) if mdp.open else mdp.states
    indices = np.arange(len(states), dtype=np.int32).repeat(repeats)
    return build_element_columns(space, indices, "state")


def _build_state_table(
    mdp: Mdp, states: list[Any], statistics: dict[str, Any], actions: list[Any] | None = None
) -> pa.Table:
    columns = _build_state_columns(mdp, states)
    if actions is not None:
        columns |= build_element_columns(mdp.actions, mdp.actions.encode(actions), "action")
    return _build_table(columns, statistics)


def _build_state_action_table(mdp: Mdp, states: list[Any], statistics: dict[str, Any]) -> pa.Table:
    actions = np.tile(np.arange(mdp.actions.size, dtype=np.int32), len(states))
    columns = _build_state_columns(mdp, states, mdp.actions.size)
    columns |= build_element_columns(mdp.actions, actions, "action")
    return _build_table(columns, statistics)


def _build_table(columns: dict[str, pa.Array], statistics: dict[str, Any]) -> pa.Table:
    for name, values in statistics.items():
        while name in columns:  # avoid a collision with a dimension's name
            name += "_"
        columns[name] = pa.array(np.ravel(values), from_pandas=True)  # NaN becomes null
    return pa.table(columns)


def write_tables(tables: Iterable[pa.Table], path: Path, format: Literal["csv", "parquet"]) -> int:
    """Write `tables` to `path` atomically, and return the row count."""
    if format == "csv":
        tables = map(_prepare_csv_table, tables)
    first = next(tables := iter(tables))
    group_rows = limit_row_count(ROW_GROUP_ROWS, first.num_columns)
    chunks = merge_chunks(chain([first], tables), group_rows)
    first, row_count = next(chunks), 0
    open_writer = pyarrow.csv.CSVWriter if format == "csv" else pq.ParquetWriter
    with open_atomic(path) as file, open_writer(file, first.schema) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(chunk)
            row_count += len(chunk)
    return row_count


def _prepare_csv_table(table: pa.Table) -> pa.Table:
    names = escape_formulas(pa.array(table.column_names)).to_pylist()
    return pa.table(
        [_prepare_csv_column(column.combine_chunks()) for column in table.columns], names
    )


def _prepare_csv_column(column: pa.Array) -> pa.Array:
    if column.type == DICTIONARY_TEXT:
        return escape_formulas(column.dictionary).take(column.indices)
    if not pa.types.is_list(column.type):
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), TEXT)
    return pa.array(
        [items and json.dumps(items, ensure_ascii=False) for items in column.to_pylist()]
    )
