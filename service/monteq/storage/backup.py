"""Online backup of a SQLite database."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from monteq.errors import InvalidInput
from monteq.storage.database import Database
from monteq.storage.migration import check_database_exists


def create_backup(database: Database, target: Path) -> None:
    """Copy the database to `target`, which appears only once it is complete and synced."""
    if not database.is_sqlite:
        raise InvalidInput("backup supports only SQLite: for Postgres, run pg_dump --format=custom")
    check_database_exists(database)
    if target.exists():
        raise InvalidInput(f"the backup file {target} already exists")
    with TemporaryDirectory(dir=target.parent) as directory:
        temporary_path = Path(directory, target.name).absolute()
        with database.connect() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(temporary_path),))
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.rename(target)
