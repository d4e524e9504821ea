"""`monteq compare`: off-policy comparison of policies on a log."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monteq.cli.options import JsonOption, LearnerNameArgument, UrlOption, create_client
from monteq.cli.output import (
    NO_DATA,
    format_cell,
    print_json,
    print_stderr,
    print_stdout,
    print_table,
)
from monteq.errors import InvalidInput, NotFound, format_value

if TYPE_CHECKING:
    from monteq.client import Client
    from monteq.schemas.comparisons import CandidateScore, Comparison

LEARNED = "learned"

PoliciesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[POLICY]...",
        help="A saved policy, an exported policy file, or `learned`: the learner's greedy "
        "policy, which is the default.",
    ),
]


def compare_policies(
    name: LearnerNameArgument,
    policies: PoliciesArgument = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether other policies would beat the one that made a log."""
    with create_client(url) as client:
        learner = client.learner(name)
        comparison = learner.compare(
            {reference: _resolve_candidate(client, reference) for reference in policies or ()}
        )
        unit = "unit of time" if learner.info().gamma is None else "episode"
    if as_json:
        print_json(comparison)
    else:
        _print_comparison(comparison, unit)


def _resolve_candidate(client: Client, reference: str) -> Any:
    from monteq.client import ExportedPolicy

    if reference == LEARNED:
        return {"learned": True}
    if Path(reference).is_file():
        return ExportedPolicy.load(reference)
    try:
        return client.saved_policy(reference)
    except NotFound, InvalidInput:
        raise NotFound(f"{format_value(reference)} is neither a file nor a saved policy") from None


def _print_comparison(comparison: Comparison, unit: str) -> None:
    logged, candidates = comparison.logged, comparison.candidates
    print_stdout(f"Reward per {unit}, from a log of {comparison.episodes:,} episodes:")
    print()
    rows = [["as logged", *_format_estimate(logged.value, logged.lower, logged.upper), "", "", ""]]
    for score in candidates:
        difference = _format_estimate(
            score.difference, score.difference_lower, score.difference_upper, "+"
        )
        value = _format_estimate(score.value, score.lower, score.upper)
        rows.append([score.name, *value, *difference, score.verdict])
    print_table(["policy", "value", "95% interval", "gain", "95% interval", "verdict"], rows)
    print()
    for score in candidates:
        print_stdout(_format_conclusion(score))
    for pair in comparison.pairs:
        if pair.verdict != "undecided":
            gain, interval = _format_estimate(
                pair.difference, pair.difference_lower, pair.difference_upper, "+"
            )
            print_stdout(f"{pair.first} is {pair.verdict} than {pair.second}: {gain} ({interval}).")
    for warning in comparison.warnings:
        print_stderr(f"warning: {warning}")


def _format_estimate(
    value: float | None, lower: float | None, upper: float | None, sign: str = ""
) -> tuple[str, str]:
    """Format an estimate and its interval, with two significant digits of the interval's width."""
    if value is None or lower is None or upper is None:
        return format_cell(value), NO_DATA
    width = upper - lower
    decimals = max(0, 1 - math.floor(math.log10(width))) if width > 0 else 4
    format_spec = f"{sign},.{decimals}f" if decimals < 10 and abs(value) < 1e15 else f"{sign}.6g"
    return f"{value:{format_spec}}", f"{lower:{format_spec}} to {upper:{format_spec}}"


def _format_conclusion(score: CandidateScore) -> str:
    if score.value is None:
        return f"{score.name} cannot be scored: {score.reason}."
    if score.difference_lower is None and score.reason:
        return f"{score.name} has no verdict: {score.reason}."
    if score.verdict == "undecided":
        sentence = f"The log cannot tell {score.name} from the logged policy."
        if score.episodes_needed:
            sentence += (
                f" If the gap is real, about {score.episodes_needed:,} episodes would show it."
            )
    else:
        sentence = f"{score.name} is {score.verdict} than the logged policy."
    if score.estimator == "model":
        sentence += " This assumes that the state holds all that matters."
    return f"{sentence} Note that {score.reason}." if score.reason else sentence
