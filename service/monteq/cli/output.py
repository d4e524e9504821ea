"""Terminal output: results go to stdout, progress and warnings to stderr.

User-supplied labels are never interpreted as markup, and control characters are escaped.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from monteq.errors import format_number

if TYPE_CHECKING:
    from monteq.schemas.learners import LearnerSummary

NO_DATA = "-"


def escape_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_cell(value: object) -> str:
    """Format a table cell. Integers get no thousands separator, since they may be states."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return NO_DATA
    if isinstance(value, float):
        return format_number(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(format_cell, value))
    return escape_unprintable(str(value))


def print_stdout(message: str) -> None:
    print(escape_unprintable(message), flush=True)


def print_stderr(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr, flush=True)


def print_learner_warnings(learner: LearnerSummary) -> None:
    if learner.failed_batches:
        print_stderr(
            f"warning: {learner.name}: failed batches, left out: {learner.failed_batches:,}"
        )
    for warning in learner.warnings:
        print_stderr(f"warning: {learner.name}: {warning}")


def print_json(document: object) -> None:
    """Print `document` as JSON, including models, dataclasses and arrays. NaN becomes null."""
    from pydantic_core import to_json

    text = to_json(document, inf_nan_mode="null", fallback=lambda array: array.tolist())
    print(json.dumps(json.loads(text)))  # as ASCII, which also escapes every control character


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns without truncation or wrapping, so that grep and awk work on them."""
    from rich.cells import cell_len

    table = list(rows)
    lines = [
        list(map(escape_unprintable, headers)),
        *(list(map(format_cell, row)) for row in table),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [
        all(isinstance(row[column], int | float | None) for row in table)
        for column in range(len(headers))
    ]
    for line in lines:
        cells = []
        for cell, width, align_right in zip(line, widths, numeric, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if align_right else cell + padding)
        print("  ".join(cells).rstrip())


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one name and value per line, skipping None values."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            print_stdout(f"{name:<{width}}  {format_cell(value)}")


@contextmanager
def show_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if stderr is a terminal. Yield a callback for the completed amount."""
    if not sys.stderr.isatty():
        yield lambda completed: None
        return
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4
    ) as bar:
        task = bar.add_task(escape_unprintable(description), total=total)
        yield lambda completed: bar.update(task, completed=completed)
