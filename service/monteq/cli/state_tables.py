"""Printing of per-state results as tables or grids, using the MDP's display spaces."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from monteq.cli.output import format_cell, print_stderr, print_stdout, print_table
from monteq.errors import InvalidInput

if TYPE_CHECKING:
    from monteq.core.mdp import Mdp
    from monteq.core.spaces import Space


def list_space_elements(space: Space) -> list[Any]:
    import numpy as np

    return space.decode(np.arange(space.size))


def print_states(
    mdp: Mdp,
    states: Sequence[Any],
    columns: Sequence[tuple[str, Sequence[Any]]],
    row_mask: Sequence[bool],
) -> None:
    """Print a row for each state in `row_mask`, with a column for each dimension."""
    from monteq.core.spaces import get_dimension_names

    display_states = list_space_elements(mdp.display_states) if mdp.display.states else states
    names = get_dimension_names(mdp.display_states)
    # A scalar state is printed before its display value, since it is what programs send.
    raw_header = ["state"] if mdp.display.states and not get_dimension_names(mdp.states) else []
    rows = [
        [
            *([state] if raw_header else []),
            *(display_states[row] if names else [display_states[row]]),
            *(column[row] for _, column in columns),
        ]
        for row, state in enumerate(states)
        if row_mask[row]
    ]
    headers = names or ["name" if raw_header else "state"]
    print_table([*raw_header, *headers, *(header for header, _ in columns)], rows)
    if omitted_count := len(states) - len(rows):
        print_stderr(f"{omitted_count:,} of {len(states):,} states have no data; --all lists them.")


def print_state_grids(mdp: Mdp, cells: Sequence[Any], show_all: bool) -> None:
    """Print a grid of `cells`, one per state, for each combination of the other dimensions."""
    from monteq.core.spaces import get_dimension_names

    names = get_dimension_names(mdp.display_states)
    if len(names) < 2:
        raise InvalidInput("a map needs states with two dimensions or more")
    row_dimension, column_dimension = mdp.display.grid or names[:2]
    grids: dict[str, dict[Any, dict[Any, Any]]] = defaultdict(lambda: defaultdict(dict))
    for state, cell in zip(list_space_elements(mdp.display_states), cells, strict=True):
        coordinates = dict(zip(names, state, strict=True))
        row, column = coordinates.pop(row_dimension), coordinates.pop(column_dimension)
        title = ", ".join(
            f"{name} {format_cell(coordinate)}" for name, coordinate in coordinates.items()
        )
        grids[title][row][column] = cell
    if not show_all:
        grids = {
            title: nonempty_rows
            for title, rows in grids.items()
            if (nonempty_rows := _drop_empty_rows(rows))
        }
    for grid_index, (title, rows) in enumerate(grids.items()):
        if grid_index:
            print_stdout("")
        if title:
            print_stdout(title)
        headers = [
            f"{row_dimension} \\ {column_dimension}",
            *map(format_cell, next(iter(rows.values()))),
        ]
        print_table(headers, ([row, *row_cells.values()] for row, row_cells in rows.items()))
    if not grids:
        print_stderr("No state has data yet.")


def _drop_empty_rows(rows: dict[Any, dict[Any, Any]]) -> dict[Any, dict[Any, Any]]:
    return {
        row: row_cells
        for row, row_cells in rows.items()
        if any(cell is not None for cell in row_cells.values())
    }
