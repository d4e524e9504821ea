"""`monteq save` and `monteq export`: saved policies, and tables and logs as files."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from monteq.cli.options import (
    JsonOption,
    LearnerNameArgument,
    PolicyKindChoice,
    UrlOption,
    create_client,
    get_learner_and_warn,
)
from monteq.cli.output import print_json, print_stderr, print_stdout, show_progress
from monteq.errors import Conflict

FORMAT_BY_SUFFIX: dict[str, Literal["csv", "parquet"]] = {".csv": "csv", ".parquet": "parquet"}


def save_policy(
    name: LearnerNameArgument,
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A name for the saved policy.")],
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Freeze a learner's greedy policy under a name, for production."""
    with create_client(url) as client:
        learner = get_learner_and_warn(client, name)
        learner.wait()
        info = learner.save_policy(policy).info
    if as_json:
        print_json(info)
    else:
        print_stdout(
            f"Saved {policy}: version {info.version} of {name}, from {info.episodes:,} episodes."
        )
        print_stderr(f"`monteq export {policy} saved-policy {policy}.json` writes it to a file.")


def export_to_file(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The learner's name, or the saved policy's.")
    ],
    resource: Annotated[
        Literal["episodes", "q", "values", "policy", "saved-policy"],
        typer.Argument(metavar="WHAT", help="episodes, q, values, policy or saved-policy."),
    ],
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="Ends in .csv or .parquet. A saved policy may also go to .json, which an "
            "application can act on with no Monteq, or to .onnx if it is a network.",
        ),
    ],
    kind: Annotated[PolicyKindChoice, typer.Option(help="Of the policy.")] = "greedy",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a table, a policy or the log of episodes to a file."""
    format = FORMAT_BY_SUFFIX.get(file.suffix.lower())
    is_policy_file = resource == "saved-policy" and file.suffix.lower() in (".json", ".onnx")
    if not format and not is_policy_file:
        detail = "its name must end in .csv or .parquet, or for a saved policy in .json or .onnx"
        raise typer.BadParameter(detail, param_hint="FILE")
    if kind != "greedy" and resource != "policy":
        raise typer.BadParameter("it applies only if WHAT is policy", param_hint="--kind")
    if file.exists() and not force:
        raise Conflict(f"{file} exists: give --force to replace it")
    row_count = None
    with create_client(url) as client:
        if format:
            from monteq.importer import table_export

            learner = None if resource == "saved-policy" else get_learner_and_warn(client, name)
            with show_progress(f"Writing {file.name}", 1) as report_progress:
                if learner is None:
                    tables = iter([table_export.fetch_saved_policy_table(client, name)])
                elif resource == "episodes":
                    tables = table_export.iter_log_tables(learner, report_progress)
                else:
                    tables = iter([table_export.fetch_learner_table(learner, resource, kind)])
                row_count = table_export.write_tables(tables, file, format)
        else:
            client.saved_policy(name).export(file)
    if as_json:
        print_json({"file": str(file), "rows": row_count})
    else:
        print_stdout(
            f"Wrote {'the policy' if row_count is None else f'{row_count:,} rows'} to {file}."
        )
