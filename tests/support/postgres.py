"""A temporary Postgres cluster, run from the installed binaries."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support.processes import find_free_port

PASSWORD = "never-in-a-log"
# Postgres will not run as root.
USER = "nobody" if os.geteuid() == 0 else None


def find_postgres_bin_directory():
    """Return the directory that contains `initdb`, or None."""
    initdb_path = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return initdb_path and Path(initdb_path).resolve().parent


class Postgres:
    def __init__(self, **configuration):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="monteq-postgres-"))
        (self.directory / "password").write_text(PASSWORD)
        if USER:
            shutil.chown(self.directory, USER)
        options = "-U monteq -A scram-sha-256 --pwfile=password -E UTF8 --no-locale --no-sync"
        self._run_program("initdb", *options.split())
        configuration |= {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
        }
        with (self.directory / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in configuration.items())
        self.start()

    def start(self):
        self._run_program("pg_ctl", "start", "-w", "-l", "log")

    def stop(self):
        """Simulate a crash: the next start recovers from the write-ahead log."""
        self._run_program("pg_ctl", "stop", "-w", "-m", "immediate")

    def get_url(self, database="postgres"):
        return f"postgresql://monteq:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def _run_program(self, program, *arguments):
        command = [find_postgres_bin_directory() / program, "-D", "data", *arguments]
        result = subprocess.run(
            command, cwd=self.directory, user=USER, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if (self.directory / "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.directory)
