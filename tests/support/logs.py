"""One log as JSON episodes, step rows and files, for cross-checking the formats."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monteq.core.batch_validation import BatchValidator
from monteq.core.mdp import Mdp
from monteq.errors import InvalidInput
from monteq.formats.batch_to_table import serialize_table
from monteq.formats.json_episodes import read_episodes
from monteq.formats.uploads import read_upload
from monteq.schemas.mdps import MdpSpec

FORMATS = ["arrow", "parquet", "csv", "jsonl"]
EDGE_CASE_LABELS = [
    *("007", "7", "NA", "null", "TRUE", "3.0", "2026-01-31", "café", "", " padded ", "\ufeffmark"),
    *("a,b", 'say "a"', "two\r\nlines", "nul\0", "[1, 2]", "=1+1", "'=1+1", "-1", "@home", "\tx"),
]
SPACES = {
    "numbers": ({"size": 200, "start": -100}, {"size": 3, "start": 126}),
    "labels": ({"labels": EDGE_CASE_LABELS}, {"labels": ["=cmd", "007", "NA"]}),
    "open": ({"open": True}, {"size": 1}),
    "dimensions": (
        {"dimensions": [{"name": "Hand sum", "size": 3}, {"name": "=suit", "labels": ["+", "1"]}]},
        {"dimensions": [{"name": "bet", "size": 2}, {"name": "side", "labels": ["-", "07"]}]},
    ),
    "bins": ({"low": 0, "high": 1, "bins": 4}, {"edges": [0.5]}),
    "binned dimensions": (
        {
            "dimensions": [
                {"name": "wear", "edges": [0, 1]},
                {"name": "shift", "labels": ["a", "b"]},
            ]
        },
        {"dimensions": [{"name": "gear", "size": 2}, {"name": "speed", "edges": [0.25]}]},
    ),
}


def make_validator(states=5, actions=2, max_steps=10**6, needs=(), **spec):
    states, actions = (
        {"size": space} if isinstance(space, int) else space for space in (states, actions)
    )
    mdp = Mdp(MdpSpec(name="m", gamma=1.0, states=states, actions=actions, **spec))
    return BatchValidator(mdp, max_steps, "probabilities" in needs, "finals" in needs)


def sample_episodes(rng, mdp, count, missing_probability=0.3):
    """Sample episodes that cover termination, truncation and every optional field."""
    states = EDGE_CASE_LABELS if mdp.open else mdp.states.decode(np.arange(mdp.states.size))
    actions = mdp.actions.decode(np.arange(mdp.actions.size))
    states, actions = _perturb_measurements(rng, states), _perturb_measurements(rng, actions)
    episodes = []
    for _ in range(count):
        steps, truncated = rng.randint(1, 5), rng.random() < 0.4
        episode = {
            "states": rng.choices(
                states, k=steps + (truncated and rng.random() >= missing_probability)
            ),
            "actions": rng.choices(actions, k=steps),
            "rewards": [rng.choice([rng.uniform(-2, 3), 1.0, 1e-30]) for _ in range(steps)],
            "truncated": truncated,
        }
        if rng.random() >= missing_probability:
            episode["behavior_probabilities"] = [rng.uniform(0.1, 1) for _ in range(steps)]
        if rng.random() < 0.3:
            episode["legal_actions"] = [[action, actions[0]] for action in episode["actions"]]
        if rng.random() < 0.3:
            episode["durations"] = [rng.choice([0.0, 1.0, rng.uniform(0, 9)]) for _ in range(steps)]
        episodes.append(episode | ({"continued": True} if rng.random() < 0.2 else {}))
    return episodes


def _perturb_measurements(rng, element):
    """Add noise to each bin midpoint in `element`."""
    if isinstance(element, list):
        return [_perturb_measurements(rng, component) for component in element]
    return element + rng.uniform(-0.1, 0.1) if isinstance(element, float) else element


def to_step_rows(episodes):
    """Convert episodes to rows. A multidimensional state or action is a list in one cell."""
    rows = []
    for episode_index, episode in enumerate(episodes):
        steps = len(episode["rewards"])
        for step in range(steps):
            is_last = step == steps - 1
            rows.append(
                {
                    "episode": episode_index,
                    "step": step,
                    "state": episode["states"][step],
                    "action": episode["actions"][step],
                    "reward": episode["rewards"][step],
                    "next_state": [*episode["states"], None][step + 1],
                    "terminated": is_last and not episode["truncated"],
                    "truncated": is_last and episode["truncated"],
                    "behavior_probability": episode.get("behavior_probabilities", [None] * steps)[
                        step
                    ],
                    "legal_actions": episode.get("legal_actions", [None] * steps)[step],
                    "duration": episode.get("durations", [None] * steps)[step],
                    "continued": step == 0 and episode.get("continued", False),
                }
            )
    return rows


def encode_rows(rows, format):
    if format == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if format == "csv":
        lines = [
            [_format_csv_cell(cell) for cell in row] for row in [rows[0], *map(dict.values, rows)]
        ]
        return "".join(",".join(line) + "\n" for line in lines).encode()
    columns = {name: [_to_homogeneous_list(row[name]) for row in rows] for name in rows[0]}
    return (
        serialize_table(pa.table(columns))
        if format == "arrow"
        else encode_parquet(pa.table(columns))
    )


def _format_csv_cell(cell):
    if isinstance(cell, list):
        cell = json.dumps(cell)
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(["'" * cell.startswith("'=") + cell])
    return text.getvalue().removesuffix("\r\n")


def _to_homogeneous_list(cell):
    """Convert a mixed list to strings, since an Arrow list has a single type."""
    if not isinstance(cell, list):
        return cell
    return (
        [str(item) for item in cell]
        if str in map(type, cell)
        else list(map(_to_homogeneous_list, cell))
    )


def encode_parquet(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def get_batch_fields(batch):
    """Return the fields of `batch` for exact comparison, including dtypes and NaNs."""
    fields = vars(batch) | {f"measured {name}": rows for name, rows in batch.measurements.items()}
    return {
        name: (value.dtype, list(map(repr, value.tolist())))
        if isinstance(value, np.ndarray)
        else value
        for name, value in fields.items()
        if name != "measurements"
    }


def parse_json_fields(episodes, validator):
    return get_batch_fields(read_episodes(json.dumps({"episodes": episodes}).encode(), validator))


def parse_upload(body, format="csv", validator=None, ended=False, max_bytes=2**26):
    body = body.encode() if isinstance(body, str) else body
    validator = validator or make_validator()
    return read_upload(body, format, validator, ended=ended, max_unpacked_bytes=max_bytes)


def parse_upload_fields(*arguments, **options):
    return get_batch_fields(parse_upload(*arguments, **options)[0])


def expect_upload_error(*arguments, **options):
    with pytest.raises(InvalidInput) as error_info:
        parse_upload(*arguments, **options)
    return error_info.value
