"""CSV files of results, with one row for each run."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RESULTS_DIRECTORY = Path(__file__).with_name("results")


def read_rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def save_row(path: Path, row: Mapping[str, Any]) -> None:
    """Print `row` and store it, replacing any row with the same task, method and seed."""
    formatted = {name: format_cell(value) for name, value in row.items()}
    print(*(f"{name}={value}" for name, value in formatted.items() if value), flush=True)
    rows = {
        (item["task"], item["method"], int(item["seed"])): item
        for item in [*read_rows(path), formatted]
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(formatted), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def format_cell(value: Any) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
