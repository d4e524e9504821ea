"""Arguments and options that several commands share."""

import atexit
import gc
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from monteq.cli.output import print_learner_warnings

if TYPE_CHECKING:
    from monteq.client import Client, Learner

LearnerNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The learner's name.")]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The service's address; by default MONTEQ_URL, or else http://127.0.0.1:8000.",
    ),
]
PolicyKindChoice = Literal["greedy", "epsilon_greedy", "behavior"]
SeedOption = Annotated[int | None, typer.Option(min=0, help="Makes the run repeatable.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def create_client(url: str | None) -> Client:
    """Create a client. The key is read only from MONTEQ_API_KEY: `ps` would expose an option."""
    _reduce_import_overhead()
    from monteq.client import Client

    return Client(url)


def get_learner_and_warn(client: Client, name: str) -> Learner:
    """Return the learner and print its warnings, for commands that output its results."""
    learner = client.learner(name)
    print_learner_warnings(learner.info())
    return learner


def _reduce_import_overhead() -> None:
    """Speed up imports, which dominate the run time of a short command."""
    # httpx imports its own CLI if it can, which takes longer than the rest of httpx.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    # Imported modules are not garbage, but each collection and the exit would traverse them.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
