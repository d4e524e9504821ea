"""Commands that access the database directly. Each option can be set as MONTEQ_<OPTION>."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from monteq.cli.options import JsonOption
from monteq.cli.output import print_json, print_stderr, print_stdout, print_table
from monteq.errors import InvalidInput

if TYPE_CHECKING:
    from monteq.services.context import AppContext
    from monteq.settings import Settings

keys_app = typer.Typer(help="Make, list and revoke the keys of the service.", no_args_is_help=True)

DatabaseUrlOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="SQLite or Postgres; by default sqlite:///monteq.db."),
]
HostOption = Annotated[
    str | None, typer.Option(help="By default 127.0.0.1. Any but a loopback address needs keys.")
]


class Role(StrEnum):
    read = "read"
    write = "write"
    admin = "admin"


def run_server(
    host: HostOption = None,
    port: Annotated[int | None, typer.Option(help="By default 8000.")] = None,
    database_url: DatabaseUrlOption = None,
    no_worker: Annotated[
        bool, typer.Option("--no-worker", help="Leave learning to others.")
    ] = False,
) -> None:
    """Migrate, then serve the API, the dashboard and a worker."""
    settings = load_settings(
        host=host, port=port, database_url=database_url, no_worker=no_worker or None
    )
    from monteq import server

    server.run_server(settings)


def run_worker(
    database_url: DatabaseUrlOption = None,
    metrics_port: Annotated[int | None, typer.Option(help="Serve health and metrics here.")] = None,
    host: HostOption = None,
) -> None:
    """Apply batches, beside any number of other workers."""
    settings = load_settings(database_url=database_url, metrics_port=metrics_port, host=host)
    from monteq import server

    server.run_worker(settings)


def migrate_database(database_url: DatabaseUrlOption = None) -> None:
    """Bring the database's schema up to date."""
    context = _open_context(database_url, existing=False)
    print_stdout(f"The schema of {context.database.location} is current.")


def backup_database(
    file: Annotated[Path, typer.Argument(help="Where to write the copy.")],
    database_url: DatabaseUrlOption = None,
) -> None:
    """Copy a SQLite database, also while the service runs. To restore, serve the copy."""
    from monteq.services.context import AppContext
    from monteq.storage.backup import create_backup

    create_backup(AppContext(load_settings(database_url=database_url)).database, file)
    print_stdout(f"Wrote {file}.")


@keys_app.command("create")
def create_key(
    name: Annotated[str, typer.Argument(help="Whose key it is.")],
    role: Annotated[
        Role, typer.Option(help="write is for simulators; admin may delete.")
    ] = Role.read,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Print a new key. It is stored hashed, and cannot be shown again."""
    from monteq.services import api_keys

    print_stdout(api_keys.create_key(_open_context(database_url), name, role.value))


@keys_app.command("list")
def list_keys(database_url: DatabaseUrlOption = None, as_json: JsonOption = False) -> None:
    """Show the keys' names and roles."""
    from monteq.services import api_keys

    keys = api_keys.list_keys(_open_context(database_url))
    if as_json:
        print_json([key._asdict() for key in keys])
    else:
        rows = ((key.name, key.role, f"{key.created_at:%Y-%m-%d %H:%M} UTC") for key in keys)
        print_table(["name", "role", "created"], rows)


@keys_app.command("revoke")
def revoke_key(
    name: Annotated[str, typer.Argument(help="The key's name.")],
    database_url: DatabaseUrlOption = None,
) -> None:
    """Make a key useless, within a second."""
    from monteq.services import api_keys

    api_keys.revoke_key(_open_context(database_url), name)
    print_stderr("Revoked.")


def load_settings(**options: Any) -> Settings:
    """Load settings from the environment, overridden by the `options` that are not None."""
    from pydantic import ValidationError

    from monteq.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InvalidInput(
            f"MONTEQ_{str(first_error['loc'][0]).upper()}: {first_error['msg']}"
        ) from None


def _open_context(database_url: str | None, existing: bool = True) -> AppContext:
    from monteq.server import open_context

    return open_context(load_settings(database_url=database_url), existing=existing)
