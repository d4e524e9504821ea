"""The `monteq` command. Commands defer their heavy imports, so that `--help` is fast."""

import io
import sys

import typer

from monteq.cli import admin, compare, demo, export, import_log, results, train
from monteq.cli.output import print_stderr
from monteq.errors import MonteqError

app = typer.Typer(
    name="monteq",
    help="Learn policies by Monte Carlo.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # importing rich's help formatter would dominate startup time
    pretty_exceptions_enable=False,  # locals can hold keys and passwords
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("serve")(admin.run_server)
app.command("worker")(admin.run_worker)
app.command("migrate")(admin.migrate_database)
app.command("backup")(admin.backup_database)
app.add_typer(admin.keys_app, name="keys")
app.command("demo")(demo.run_demo)
app.command("train")(train.train_learner)
app.command("learners")(results.list_learners)
app.command("policy")(results.show_policy)
app.command("values")(results.show_values)
app.command("evaluate")(results.evaluate_policy)
app.command("compare")(compare.compare_policies)
app.command("save")(export.save_policy)
app.command("import")(import_log.import_log)
app.command("export")(export.export_to_file)


def main() -> None:
    """Run the CLI. Exit codes: 0 success, 1 error, 2 usage error, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may be unable to encode a label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (MonteqError, OSError) as error:
        print_stderr(f"error: {error}")
        sys.exit(1)
