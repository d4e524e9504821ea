"""`monteq import`: validate a log file of any size and upload it to a learner."""

import re
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from monteq.cli.options import JsonOption, LearnerNameArgument, UrlOption, create_client
from monteq.cli.output import print_fields, print_json, print_stderr, show_progress
from monteq.errors import Conflict, MonteqError, NotFound, format_value
from monteq.schemas.algorithms import ALGORITHMS, AlgorithmName

if TYPE_CHECKING:
    from monteq.client import Client, Learner
    from monteq.core.mdp import Mdp
    from monteq.core.spaces import Space
    from monteq.formats.header import Header
    from monteq.importer.row_layouts import RowLayout
    from monteq.importer.sources import LogSource
    from monteq.schemas.learners import LearnerInfo

_MAX_PRINTED_EDGES = 20


def import_log(
    name: LearnerNameArgument,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A table, a folder of Parquet parts, or a Minari dataset's folder."
        ),
    ],
    rows: Annotated[
        Literal["steps", "decisions", "transitions"],
        typer.Option(
            help="What a row is: a step of an episode, a whole episode of one step, or a state, "
            "action, reward and next state with no episode."
        ),
    ] = "steps",
    format: Annotated[
        Literal["csv", "parquet", "jsonl", "arrow", "xlsx"] | None,
        typer.Option(help="By default the file's suffix, after any .gz or .zst."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of text, such as cp1252; by default UTF-8.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a workbook that has several logs.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--column", metavar="ROLE=NAME", help="The file's name for a column, as in state=obs."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A column that does not mean what its name says."),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Order the rows by this column of numbers or timestamps, and follow changes over "
            "time. Without it the rows are unordered.",
        ),
    ] = None,
    ended: Annotated[bool, typer.Option("--ended", help="No episode was cut off.")] = False,
    consecutive: Annotated[
        bool,
        typer.Option("--consecutive", help="There is no episode column: each flag ends one."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and sum it up; change nothing.")
    ] = False,
    create: Annotated[
        bool, typer.Option("--create", help="Create the learner, and its MDP from the file.")
    ] = False,
    gamma: Annotated[
        float | None, typer.Option(min=0, max=1, help="With --create: the discount.")
    ] = None,
    average_reward: Annotated[
        bool,
        typer.Option(
            "--average-reward", help="With --create, in place of --gamma: reward per time."
        ),
    ] = False,
    algorithm: Annotated[
        AlgorithmName | None,
        typer.Option(
            help="With --create: the algorithm. By default empirical_model with --bins, and else "
            "the MDP's default, which is fitted_q for measurements."
        ),
    ] = None,
    mdp: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --create: use this MDP.")
    ] = None,
    dimensions: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="With --create: the columns that make up a state."),
    ] = None,
    bins: Annotated[
        list[str] | None,
        typer.Option(
            metavar="auto|[NAME=]N",
            help="With --create: learn a table, with N bins for each column of measurements or "
            "for the column NAME. auto chooses N, and 0 keeps the values as labels.",
        ),
    ] = None,
    batch_steps: Annotated[int, typer.Option(min=1, help="Steps to a batch, about.")] = 250_000,
    force: Annotated[
        bool, typer.Option("--force", help="Send a log that was imported before and then edited.")
    ] = False,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send a log of any size. Running it again sends only what is new."""
    renames = _parse_column_renames(columns or [])
    bin_counts = _parse_bin_counts(bins or [])
    ignore = ignore or []
    has_mdp_options = bool(dimensions or bins or average_reward)
    lacks_objective = gamma is None and not (mdp or average_reward or rows == "decisions")
    usage_errors = {
        "--gamma, --average-reward, --algorithm, --mdp, --dimensions and --bins go with --create": (
            not create and (has_mdp_options or (gamma, algorithm, mdp) != (None,) * 3)
        ),
        "--create needs the discount, such as --gamma 0.99, or --average-reward, or an --mdp": (
            create and lacks_objective
        ),
        "give --gamma or --average-reward, not both": average_reward and gamma is not None,
        "an --mdp has its own dimensions, bins and objective": mdp and has_mdp_options,
        "--time needs the name of a column": time == "",
        "--consecutive goes only with --rows steps": consecutive and rows != "steps",
        "--ended cannot be used with --rows transitions, which always have a next state": (
            ended and rows == "transitions"
        ),
    }
    for message, applies in usage_errors.items():
        if applies:
            raise typer.BadParameter(message)

    from tempfile import TemporaryFile

    from monteq.core.default_algorithm import select_default_algorithm
    from monteq.core.mdp import Mdp
    from monteq.core.spaces import MAX_TABLE_CELLS
    from monteq.formats.documents import validate_model
    from monteq.formats.header import TIME_COLUMN, Header
    from monteq.importer.import_job import ImportJob
    from monteq.importer.resume import CheckpointIndex
    from monteq.importer.sources import LogSource
    from monteq.importer.time_order import assign_time_role
    from monteq.schemas.learners import LearnerSpec
    from monteq.schemas.mdps import MdpSpec

    algorithm = algorithm or ("empirical_model" if bins else None)
    layout: RowLayout = "consecutive" if consecutive else rows
    with (
        nullcontext() if dry_run else TemporaryFile() as spool,
        LogSource(file, format, encoding, sheet) as source,
        create_client(url) as client,
    ):
        info: LearnerInfo | None
        try:
            learner = client.learner(name)
            info, checkpoints = learner.info(), CheckpointIndex(learner.receipts())
        except NotFound as error:
            if not create:
                raise NotFound(f"{error}: add --create to make it") from None
            info, checkpoints = None, CheckpointIndex(())
        settings: dict[str, Any] = {"mdp": mdp or name, "algorithm": algorithm, "gamma": gamma}
        if not create:
            settings = {field: getattr(info, field) for field in LearnerSpec.model_fields}
        new_mdp = None
        if create and mdp is None:
            dimension_names = (
                [dimension.strip() for dimension in dimensions.split(",")] if dimensions else []
            )
            header = Header(dimension_names, (), renames, ignore)
            if time:
                assign_time_role(source, header, time)
            for_table = bool(algorithm and ALGORITHMS[algorithm].tabular)
            new_mdp = _infer_mdp_spaces(source, header, layout, bin_counts, for_table)
            discount = {"gamma": 1.0 if gamma is None else gamma}
            new_mdp |= {"objective": "average_reward"} if average_reward else discount
            spec = validate_model(MdpSpec, new_mdp | {"name": name})
        else:
            spec = client.mdp(settings["mdp"])
        settings = {setting: value for setting, value in settings.items() if value is not None}
        resolved_mdp = Mdp(spec)
        default_algorithm = info.algorithm if info else select_default_algorithm(resolved_mdp)
        learner_spec = validate_model(
            LearnerSpec, {"name": name, "algorithm": default_algorithm} | settings
        ).apply_defaults(spec.gamma)
        if learner_spec.traits.tabular:  # the service applies its own, lower limit
            subject = f"the algorithm {format_value(learner_spec.algorithm)}"
            resolved_mdp.check_table_size(MAX_TABLE_CELLS, subject, "")
        if new_mdp:
            _warn_about_similar_labels(resolved_mdp)
        header = Header.from_mdp(resolved_mdp, renames, ignore)
        job = ImportJob(
            source, header, layout, resolved_mdp, learner_spec, checkpoints, spool, time
        )
        with show_progress(f"Checking {file.name}", 1) as report_progress:
            job.validate_log(
                ended=ended, batch_steps=batch_steps, force=force, progress=report_progress
            )

        if not dry_run:
            if create:
                learner = _create_learner(client, name, new_mdp, settings)
            with show_progress(f"Sending to {name}", 1) as report_progress:
                job.upload_batches(learner, report_progress)

    state_description = (
        resolved_mdp.state_description
        if resolved_mdp.open
        else _describe_space(resolved_mdp.states)
    )
    summary = {
        "learner": name,
        "algorithm": learner_spec.algorithm,
        "states": spec.states if as_json else state_description,
        "actions": spec.actions if as_json else _describe_space(resolved_mdp.actions),
        "columns": {
            role: name for role, name in header.name_by_role.items() if role != TIME_COLUMN
        },
        "time_column": time,
        "ignored_columns": header.ignored_columns,
        "hints": job.suggest_columns(),
        **vars(job.summary),
    }
    _print_summary(summary, dry_run, as_json)


def _create_learner(
    client: Client, name: str, new_mdp: dict[str, Any] | None, settings: dict[str, Any]
) -> Learner:
    """Create any `new_mdp` and the learner. A failure leaves no MDP that would block a retry."""
    is_mdp_created = False
    try:
        if new_mdp:
            try:
                client.mdp(name)
            except NotFound:
                is_mdp_created = True
            client.create_mdp(name, **new_mdp)
        return client.create_learner(name, **settings)
    except Conflict as error:
        hint = "to add to it, leave out --create and its options; or use another name"
        raise Conflict(f"{error}: {hint}") from None
    except MonteqError:
        if is_mdp_created:
            with suppress(MonteqError):
                client.delete_mdp(name)
        raise


def _parse_bin_counts(options: list[str]) -> dict[str | None, int]:
    counts: dict[str | None, int] = {}
    for option in options:
        if option == "auto":
            continue
        name, _, count = option.rpartition("=")
        if not re.fullmatch(r"0|[2-9]|[1-9]\d{1,3}", count, re.ASCII):
            detail = "is not auto, N or NAME=N, with N from 2 to 9999, or 0"
            raise typer.BadParameter(f"{format_value(option)} {detail}", param_hint="--bins")
        counts[name or None] = int(count)
    return counts


def _parse_column_renames(options: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for option in options:
        role, separator, name = option.partition("=")
        if not separator or role in renames:
            detail = "names its role a second time" if separator else "is not ROLE=NAME"
            raise typer.BadParameter(f"{format_value(option)} {detail}", param_hint="--column")
        renames[role] = name
    return renames


def _infer_mdp_spaces(
    source: LogSource, header: Header, rows: RowLayout, bins: dict[str | None, int], for_table: bool
) -> dict[str, Any]:
    from monteq.importer.minari import read_minari_spaces
    from monteq.importer.row_layouts import add_episode_columns
    from monteq.importer.space_inference import infer_spaces

    states = actions = None
    if source.is_minari:
        bin_states = for_table or not all(name and name.startswith("action") for name in bins)
        states, actions = read_minari_spaces(source.path, bin_states=bin_states)
    if not (states and actions):
        with show_progress(f"Listing the states in {source.path.name}", 1) as report_progress:
            chunks = add_episode_columns(source.iter_chunks(header, report_progress), header, rows)
            inferred = infer_spaces(
                chunks, header, bins, stateless=rows == "decisions", for_table=for_table
            )
        states, actions = states or inferred[0], actions or inferred[1]
    return {"states": states, "actions": actions}


def _warn_about_similar_labels(mdp: Mdp) -> None:
    from monteq.importer.space_inference import find_confusable_labels

    for field, space in ("states", mdp.states), ("actions", mdp.actions):
        if confusable := list(find_confusable_labels(space)):
            print_stderr(
                f"These {field} are kept apart. If they mean the same, mend the file: "
                f"{format_value(confusable)}"
            )


def _describe_space(space: Space) -> str:
    from monteq.core.spaces import Bins, Continuous, Product

    if isinstance(space, Product):
        return "; ".join(
            f"{name}: {_describe_space(dimension)}" for name, dimension in space.dimensions.items()
        )
    if isinstance(space, Bins):
        edges = space.edges[:_MAX_PRINTED_EDGES].tolist()
        ellipsis = ", ..." * (len(edges) < len(space.edges))
        return f"{space.size} bins, cut at {', '.join(map(str, edges))}{ellipsis}"
    return "continuous" if isinstance(space, Continuous) else str(space)


def _print_summary(summary: dict[str, Any], dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(summary | {"dry_run": dry_run})
        return
    hints = summary.pop("hints")
    summary["columns"] = [
        role if role == name else f"{role}={name}" for role, name in summary["columns"].items()
    ] or None
    summary["ignored_columns"] = list(map(format_value, summary["ignored_columns"])) or None
    resume_fields = "batches_already_there", "steps_already_there"
    for field in *resume_fields, "continued_episodes", "repeated_rows", "has_durations":
        summary[field] = summary[field] or None
    print_fields({field.replace("_", " "): value for field, value in summary.items()})
    for hint in hints:
        print_stderr(f"warning: {hint}")
    if dry_run:
        print_stderr("A dry run: nothing was created or sent.")
    else:
        print_stderr(
            f"Next, see whether a learned policy does better: monteq compare {summary['learner']}"
        )
