"""`monteq train`: train a learner on a Gymnasium environment."""

import json
import math
import re
import time
from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monteq.cli.options import JsonOption, SeedOption, UrlOption, create_client
from monteq.cli.output import (
    format_cell,
    print_fields,
    print_json,
    print_learner_warnings,
    print_stderr,
    show_progress,
)
from monteq.cli.state_tables import list_space_elements
from monteq.errors import InvalidInput, MonteqError, NotFound, format_value
from monteq.schemas.algorithms import AlgorithmName

if TYPE_CHECKING:
    from collections.abc import Callable

    from gymnasium import Env

    from monteq.client import Client
    from monteq.client.gymnasium.discretization import BinsLike
    from monteq.core.mdp import Mdp
    from monteq.schemas.mdps import MdpInfo
    from monteq.schemas.reads import Evaluation

HEADROOM_ALGORITHM: AlgorithmName = "empirical_model"
_BOX2D_INSTALL_COMMANDS = (
    "`pip install swig setuptools wheel pygame-ce`, then, in the activated environment and with a "
    "C++ compiler, `pip install --no-build-isolation box2d-py==2.3.8`"
)
_JSON_EVALUATION_FIELDS = (
    "score",
    "score_lower",
    "score_upper",
    "episode_length",
    "episode_length_lower",
    "episode_length_upper",
    "value",
    "lower",
    "upper",
    "headroom",
    "reason",
    "exact_value",
    "optimal_value",
)


def train_learner(
    environment: Annotated[
        str, typer.Argument(metavar="ENVIRONMENT", help="A Gymnasium id, such as Taxi-v4.")
    ],
    name: Annotated[
        str | None, typer.Option(help="For the MDP and the learner; by default the id.")
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, help="Stop after this many; for a table learner by default 10,000."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, help="Stop after this many; by default 50,000, or a million for a table learner."
        ),
    ] = None,
    evaluation_episodes: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Episodes that the greedy policy plays afterwards, to measure its score; by "
            "default 10 for fitted_q without --episodes or --steps, and otherwise 0.",
        ),
    ] = None,
    headroom: Annotated[
        str | None,
        typer.Option(
            metavar="AMOUNT",
            help="Stop once further learning could add no more than this, as in 0.1, or 5% of "
            "the value. A new learner is then a table.",
        ),
    ] = None,
    algorithm: Annotated[
        AlgorithmName | None,
        typer.Option(help="The learner's method; by default the recommended one."),
    ] = None,
    gamma: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The discount; for a new MDP by default 0.99."),
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(min=0, max=1, help="The probability of an exploratory action.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="POLICY", help="A saved policy to start from.")
    ] = None,
    half_life_steps: Annotated[
        int | None, typer.Option(min=1, help="Evidence this many steps old counts half.")
    ] = None,
    bins: Annotated[
        str | None,
        typer.Option(
            "--bins",
            metavar="BINS",
            help="Discretize continuous states, for a table learner: auto, one count such as 10, "
            "or COUNT or LOW:HIGH:COUNT for each dimension, as in 3,3,-0.2:0.2:12,12.",
        ),
    ] = None,
    action_bins: Annotated[
        str | None,
        typer.Option(metavar="BINS", help="Likewise for continuous actions; by default auto."),
    ] = None,
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, help="The time limit; by default the environment's own, or 1000."),
    ] = None,
    env_args: Annotated[
        list[str] | None,
        typer.Option(
            "--env-arg", metavar="KEY=VALUE", help="For gymnasium.make, such as map_name=8x8."
        ),
    ] = None,
    seed: SeedOption = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Learn a Gymnasium environment. Run it again to train further."""
    if find_spec("gymnasium") is None:
        raise MonteqError('training needs Gymnasium: run `pip install "gymnasium>=1.4"`')
    name = name or re.sub(r"[^\w.-]", "-", environment, flags=re.ASCII)
    should_stop = None if headroom is None else _parse_headroom_criterion(headroom)
    _check_supports_headroom(algorithm, headroom)
    bin_specs = _parse_bins(bins, "--bins"), _parse_bins(action_bins, "--action-bins")
    settings: dict[str, Any] = {"epsilon": epsilon, "half_life_steps": half_life_steps}
    with (
        create_client(url) as client,
        _make_environment(environment, env_args or [], max_steps) as env,
    ):
        from monteq.client.evaluation_summary import format_estimates
        from monteq.client.gymnasium.training import choose_budget, prepare_learner, run_training

        start_time = time.perf_counter()
        settings["baseline"] = client.saved_policy(baseline) if baseline else None
        if should_stop and algorithm is None:
            algorithm = _get_existing_algorithm(client, name) or HEADROOM_ALGORITHM
            _check_supports_headroom(algorithm, headroom)
        learner = prepare_learner(client, env, name, gamma, *bin_specs, algorithm, **settings)
        budget = choose_budget(learner, episodes, steps, evaluation_episodes, bool(should_stop))
        _print_bins(client.mdp(name), learner.mdp)
        with (
            show_progress(f"Training {name}", 1) as report_progress,
            closing(run_training(learner, env, budget, should_stop, seed, max_steps)) as progress,
        ):
            reported_fraction = 0.0
            for episode_count, (_, step_count) in enumerate(progress, 1):
                fraction = max(
                    episode_count / (budget.episodes or math.inf),
                    step_count / (budget.steps or math.inf),
                )
                if fraction > reported_fraction + 0.002:
                    report_progress(reported_fraction := fraction)
        info = learner.wait()
        seconds = time.perf_counter() - start_time
        evaluation = learner.evaluation()

    summary: dict[str, object] = {
        "learner": name,
        "episodes": info.episodes,
        "steps": info.steps,
        "seconds": round(seconds, 2),
    }
    if as_json:
        print_json(
            summary | {field: getattr(evaluation, field) for field in _JSON_EVALUATION_FIELDS}
        )
    else:
        print_fields(summary | format_estimates(evaluation))
        if not info.traits.tabular and (evaluation.evaluated_episodes or 0) < 2:
            print_stderr("To measure the policy, add `--evaluation-episodes 10`.")
        if learner.mdp.is_enumerable:
            option = " --map" if learner.mdp.display.grid else ""
            print_stderr(f"See the result with `monteq policy {name}{option}`.")
        else:
            print_stderr(f"Save the policy with `monteq save {name} {name}-1`.")
    if should_stop and not should_stop(evaluation):
        print_stderr(f"The headroom is not yet within {headroom}: run this again to train further.")
    print_learner_warnings(info)


def _get_existing_algorithm(client: Client, name: str) -> AlgorithmName | None:
    try:
        return client.learner(name).algorithm
    except NotFound:
        return None


def _check_supports_headroom(algorithm: AlgorithmName | None, headroom: str | None) -> None:
    if headroom is not None and algorithm not in (None, HEADROOM_ALGORITHM):
        detail = f"{algorithm} gives none: use {HEADROOM_ALGORITHM}, or --episodes or --steps"
        raise typer.BadParameter(detail, param_hint="--headroom")


def _parse_headroom_criterion(text: str) -> Callable[[Evaluation], bool]:
    relative = text.endswith("%")
    try:
        threshold = float(text.removesuffix("%"))
    except ValueError:
        threshold = math.nan
    if not threshold >= 0:
        detail = f"{format_value(text)} is not an amount such as 0.1 or 5%"
        raise typer.BadParameter(detail, param_hint="--headroom")

    def is_within_headroom(evaluation: Evaluation) -> bool:
        unit = abs(evaluation.value or 0) / 100 if relative else 1
        return evaluation.headroom is not None and evaluation.headroom <= threshold * unit

    return is_within_headroom


def _parse_bins(text: str | None, option: str) -> BinsLike:
    def parse_entry(entry: str) -> int | dict[str, float]:
        if ":" not in entry:
            return int(entry)
        low, high, count = entry.split(":")
        return {"low": float(low), "high": float(high), "bins": int(count)}

    if text is None:
        return None
    if text == "auto":
        return "auto"
    try:
        entries = list(map(parse_entry, text.split(",")))
    except ValueError:
        detail = f"{format_value(text)} is not auto, a count, or a list of COUNT or LOW:HIGH:COUNT"
        raise typer.BadParameter(detail, param_hint=option) from None
    return entries[0] if len(entries) == 1 and isinstance(entries[0], int) else entries


def _print_bins(spec: MdpInfo, mdp: Mdp) -> None:
    from monteq.core.spaces import get_axes

    for axis in mdp.binned_action_axes:
        values = format_cell(list_space_elements(get_axes(mdp.actions)[axis]))
        print_stderr(f"{mdp.action_dimensions[axis].name}: the values {values}")
    for dimension in spec.states.dimensions or ():
        if dimension.bins:
            bounds = f"from {format_cell(dimension.low)} to {format_cell(dimension.high)}"
            print_stderr(f"{dimension.name}: {dimension.bins} bins {bounds}")
        elif dimension.edges:
            edges = format_cell(dimension.edges)
            print_stderr(f"{dimension.name}: {len(dimension.edges) + 1} bins, cut at {edges}")


def _make_environment(
    environment: str, env_args: list[str], max_steps: int | None
) -> Env[Any, Any]:
    import gymnasium

    arguments = dict(map(_parse_env_argument, env_args))
    try:
        return gymnasium.make(environment, max_episode_steps=max_steps, **arguments)
    except (gymnasium.error.Error, ImportError, LookupError, TypeError, ValueError) as error:
        reason = str(error)
        if getattr(error.__cause__, "name", None) == "Box2D":
            reason = f"it requires Box2D, which is not installed. Run {_BOX2D_INSTALL_COMMANDS}"
        raise InvalidInput(f"Gymnasium cannot make {format_value(environment)}: {reason}") from None


def _parse_env_argument(text: str) -> tuple[str, Any]:
    """Parse KEY=VALUE. VALUE is decoded as JSON if possible, and is otherwise a string."""
    key, separator, value = text.partition("=")
    if not separator:
        raise typer.BadParameter(f"{format_value(text)} is not KEY=VALUE", param_hint="--env-arg")
    try:
        # Accept Python literals too: the string "False" would be truthy.
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value
