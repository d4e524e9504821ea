"""`monteq import` of measurements: the inferred dimensions, resuming, layouts and replay."""

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest

from tests.support.api import Learner, make_unique_name
from tests.support.logs import FORMATS, encode_rows

CONTINUOUS = {"continuous": True}
DECISION_OPTIONS = "--create", "--rows", "decisions"
RNG = np.random.default_rng(0)
WEAR = RNG.random(600).tolist()
INCOMES = RNG.integers(20_000, 900_000, 600).tolist()


def make_rows(**columns):
    return [
        {name: values[row % len(values)] for name, values in columns.items()}
        | {"action": row % 2, "reward": 0}
        for row in range(max(map(len, columns.values())))
    ]


@pytest.fixture
def run_dry_import(run_cli, write_file):
    def run(*options, format="csv", exit_code=0, **columns):
        path = write_file(encode_rows(make_rows(**columns), format), f"log.{format}")
        options += ("--dry-run", *("--dimensions", ",".join(columns)) * ("state" not in columns))
        return run_cli("import", "dry", path, *DECISION_OPTIONS, *options, exit_code=exit_code)

    return run


def get_dimensions(summary):
    return {dimension.pop("name"): dimension for dimension in summary["states"]["dimensions"]}


@pytest.mark.parametrize("format", FORMATS)
def test_measurements_become_continuous_beside_ranges_and_labels(run_dry_import, format):
    summary = run_dry_import(
        format=format,
        wear=[None, *WEAR],
        age=list(range(18, 80)),
        price=[0.5, 1.5],
        visits=[1, None, 3],
        gear=[0, 1, 2],
        code=[10115, 80331],
        shift=["day", None, "night"],
        unused=[None],
    )
    assert summary["algorithm"] == "fitted_q"
    assert get_dimensions(summary) == {
        **dict.fromkeys(["wear", "age", "price", "visits", "unused"], CONTINUOUS),
        "gear": {"size": 3},
        "code": {"labels": ["10115", "80331"]},
        "shift": {"labels": ["", "day", "night"]},
    }


@pytest.mark.parametrize(
    ("values", "expected_key"),
    [
        (INCOMES, "continuous"),
        (INCOMES[:4], "continuous"),
        (WEAR[:4], "continuous"),
        ([10**17 + income for income in INCOMES], "continuous"),
        (list(range(0, 3000, 5)), "continuous"),
        (list(range(1000, 30_000, 1000)) * 25, "continuous"),
        (INCOMES[:25] * 25, "labels"),
        ([0.5, 1.5] * 10, "labels"),
        (list(range(30)) * 2, "size"),
    ],
)
def test_column_of_numbers_is_labels_only_if_values_repeat(run_dry_import, values, expected_key):
    assert list(get_dimensions(run_dry_import(x=values))["x"]) == [expected_key]


@pytest.mark.parametrize("options", [("--bins", "auto"), ("--algorithm", "mc_control")])
def test_table_options_bin_measurements(run_dry_import, options):
    summary = run_dry_import(*options, wear=WEAR, income=INCOMES)
    assert summary["algorithm"] != "fitted_q"
    assert list(map(list, get_dimensions(summary).values())) == [["edges"]] * 2
    error = run_dry_import(*options, exit_code=1, wear=[*WEAR, None])
    assert "row 602, column 'wear'" in error and "omit --bins" in error


def test_single_state_column_becomes_one_dimension(run_dry_import):
    assert get_dimensions(run_dry_import(state=WEAR)) == {"state_0": CONTINUOUS}


def test_text_among_numbers_is_rejected(run_dry_import):
    error = run_dry_import(exit_code=1, wear=[*WEAR[:30], *["?"] * 30])
    assert "row 32, column 'wear': '?' is not a finite number" in error
    prices = [f"${income / 100}" for income in INCOMES]
    assert "without units" in run_dry_import(exit_code=1, price=prices)
    assert "labels" in get_dimensions(run_dry_import("--bins", "price=0", price=prices))["price"]


def test_nearly_unique_integer_actions_need_an_option(run_cli, write_file):
    path = write_file("action,reward\n" + "".join(f"{income},0\n" for income in INCOMES))
    command = "import", "dry", path, *DECISION_OPTIONS, "--dry-run"
    assert "--bins action=10" in run_cli(*command, exit_code=1)
    assert len(run_cli(*command, "--bins", "action=10")["actions"]["edges"]) == 9


def test_refused_learner_leaves_no_mdp(run_cli, sqlite_api, write_file):
    path = write_file(encode_rows(make_rows(a=WEAR, b=WEAR, c=WEAR), "csv"))
    name = make_unique_name("wide")
    command = "import", name, path, *DECISION_OPTIONS
    error = run_cli(*command, "--dimensions", "a,b,c", "--bins", 300, exit_code=1)
    assert "MONTEQ_MAX_CELLS" in error
    assert sqlite_api.http.get(f"/v1/mdps/{name}").status_code == 404


def test_grown_workbook_of_transitions_resumes_exports_and_replays(run_cli, sqlite_api, tmp_path):
    wear = [None if row % 7 == 3 else round(value, 9) for row, value in enumerate(WEAR[:81])]
    heat = [round(value, 9) for value in WEAR[100:181]]

    def save_workbook(row_count):
        workbook = openpyxl.Workbook()
        workbook.active.append(["wear", "heat", "action", "reward", "next_wear", "next_heat"])
        for row in range(row_count):
            next_state = ["NA", "NA"] if row == 9 else [wear[row + 1], heat[row + 1]]
            workbook.active.append([wear[row], heat[row], row % 2, 1, *next_state])
        workbook.save(tmp_path / "log.xlsx")
        return tmp_path / "log.xlsx"

    name, layout = make_unique_name("pumps"), ("--rows", "transitions")
    options = "--create", "--gamma", 0.5, "--dimensions", "wear,heat"
    run_cli("import", name, save_workbook(50), *layout, *options)
    summary = run_cli("import", name, save_workbook(80), *layout)
    assert (summary["steps_already_there"], summary["steps"]) == (50, 80)
    assert (summary["truncated_episodes"], summary["continued_episodes"]) == (79, 78)
    run_cli("export", name, "episodes", path := tmp_path / "exported.parquet")
    exported = pq.read_table(path).to_pydict()
    assert (exported["wear"], exported["heat"]) == (wear[:80], heat[:80])

    binned_mdp = sqlite_api.create_mdp({"dimensions": [{"name": "heat", "edges": [0.5]}]}, 2)
    table = sqlite_api.create_learner(binned_mdp, "empirical_model", replay={"learner": name})
    visits = np.sum(table.get("q", min_version=2, wait=30)["visits"], axis=1)
    assert visits.tolist() == np.bincount(np.array(heat[:80]) >= 0.5).tolist()
    assert Learner(sqlite_api.http, name).get("")["algorithm"] == "fitted_q"


@pytest.mark.parametrize(("table", "row_count"), [("q", 6), ("values", 3), ("policy", 3)])
def test_fitted_q_exports_tables_only_of_listed_states(
    run_cli, write_file, tmp_path, table, row_count
):
    for values in [0, 1, 2] * 2, WEAR[:6]:
        name, path = make_unique_name("net"), write_file(encode_rows(make_rows(x=values), "csv"))
        options = "--dimensions", "x", "--algorithm", "fitted_q"
        run_cli("import", name, path, *DECISION_OPTIONS, *options)
        command = "export", name, table, tmp_path / f"{name}.csv"
        if values == WEAR[:6]:
            assert "act" in run_cli(*command, exit_code=1)
        else:
            assert run_cli(*command)["rows"] == row_count
