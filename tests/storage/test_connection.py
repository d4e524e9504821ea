"""Database URLs, and databases that Monteq must reject."""

import uuid
from contextlib import closing

import psycopg
import pytest
from typer.testing import CliRunner

from monteq.cli import app
from monteq.errors import InvalidInput, Unavailable
from monteq.storage import disk_space
from monteq.storage.database import Database
from monteq.storage.database_url import parse_postgres_options
from monteq.storage.migration import migrate_database
from tests.support.postgres import PASSWORD
from tests.support.processes import find_free_port


def execute_statements(postgres, *statements, database="postgres"):
    with psycopg.connect(postgres.get_url(database), autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def create_database(postgres, options=""):
    execute_statements(
        postgres, f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')} {options}"
    )
    return name


def get_migration_error(url):
    with closing(Database(url)) as database, pytest.raises(Unavailable) as raised:
        migrate_database(database)
    return str(raised.value)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("postgres://u:p/w%40@h/d", {"user": "u", "password": "p/w@", "host": "h", "dbname": "d"}),
        ("postgresql+psycopg://u@corp:p@h", {"user": "u@corp", "password": "p", "host": "h"}),
        ("postgresql://a:1,b:2/d", {"host": "a,b", "port": "1,2", "dbname": "d"}),
        ("postgresql://u@%2Frun%2Fpg/d", {"user": "u", "host": "/run/pg", "dbname": "d"}),
        ("postgresql:///d?host=/run/pg", {"host": "/run/pg", "dbname": "d"}),
        (
            "postgresql://[::1]:1?connect_timeout=9",
            {"host": "::1", "port": "1", "connect_timeout": "9"},
        ),
    ],
)
def test_url_accepts_libpq_forms(url, options):
    assert parse_postgres_options(url) == options


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:p@secret/w@127.0.0.1/d",
        "postgresql://u:p@secret?w@127.0.0.1/d",
        "postgresql://u:p@secret:1/w?x=y@127.0.0.1/d",
        "postgresql://127.0.0.1:5432/d?password=p@secret",
        "postgresql://127.0.0.1/d?password=p@secret",
        "postgresql://u:secret/d",
        "postgresql://127.0.0.1/d?password=secret%zz",
    ],
)
def test_ambiguous_password_is_rejected_and_not_echoed(url):
    with pytest.raises(InvalidInput) as raised:
        Database(url)
    assert "secret" not in str(raised.value)


def test_an_unknown_option_is_named():
    with pytest.raises(InvalidInput, match=r"no connection option sslmod$"):
        Database("postgresql://127.0.0.1/d?sslmod=require")


def test_multi_host_url_fails_over_and_keeps_its_timeout(postgres):
    hosts = f"127.0.0.1:{find_free_port()},127.0.0.1:{postgres.port}"
    url = f"postgresql://monteq:{PASSWORD}@{hosts}/postgres?connect_timeout=17"
    with closing(Database(url)) as database, database.connect() as connection:
        assert (
            connection.connection.driver_connection.info.get_parameters()["connect_timeout"] == "17"
        )


@pytest.mark.parametrize(
    "statements",
    [
        ["CREATE TABLE keys (id int)"],
        *(
            [
                "CREATE TABLE alembic_version (version_num text)",
                f"INSERT INTO alembic_version VALUES {rows}",
            ]
            for rows in ("('ae1027a6acf')", "('0001')", "('a'), ('b')")
        ),
    ],
)
def test_database_of_another_application_is_rejected(database_url, statements):
    with closing(Database(database_url)) as database, database.begin_write() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    assert "another application's" in get_migration_error(database_url)


def test_missing_create_privilege_is_reported(postgres):
    name = create_database(postgres)
    role = f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'"
    execute_statements(postgres, role, "REVOKE CREATE ON SCHEMA public FROM PUBLIC", database=name)
    url = postgres.get_url(name).replace("monteq:", f"{name}:")
    assert "may not create tables" in get_migration_error(url)
    with closing(Database(postgres.get_url(name))) as database:
        migrate_database(database)
    assert "permission denied" in get_migration_error(url)


def test_sql_ascii_is_accepted_and_latin1_is_rejected(postgres):
    ascii_url, latin_url = (
        postgres.get_url(create_database(postgres, f"ENCODING {encoding} TEMPLATE template0"))
        for encoding in ("SQL_ASCII", "LATIN1")
    )
    with closing(Database(ascii_url)) as database:
        migrate_database(database)
        with database.begin_write() as connection:
            connection.exec_driver_sql("INSERT INTO keys VALUES ('é状', '', '', 0)")
            assert connection.exec_driver_sql("SELECT name FROM keys").scalar() == "é状"
    assert "encoding is LATIN1" in get_migration_error(latin_url)
    # Release 0.1.0 accepted such a database, so existing ones may have this encoding.
    with (
        closing(Database(latin_url)) as database,
        pytest.raises(InvalidInput, match="cannot store this text"),
        database.connect() as connection,
    ):
        connection.exec_driver_sql("SELECT %s::text", ("状",))


def test_read_only_database_is_not_ready(database_url):
    with closing(Database(database_url)) as database:
        migrate_database(database)
        disk_space.check_writable(database)
        with database.connect() as connection:
            connection.exec_driver_sql(
                "PRAGMA query_only = ON"
                if database.is_sqlite
                else "SET default_transaction_read_only = on"
            )
        with pytest.raises(Unavailable, match=r"read-?only"):
            disk_space.check_writable(database)


@pytest.mark.parametrize(
    "command", ["keys create me", "keys list", "keys revoke me", "backup copy.db"]
)
def test_admin_command_does_not_create_missing_database(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("monteq.server.configure_logging", lambda _: None)
    error = CliRunner().invoke(app, command, env={"MONTEQ_DATABASE_URL": None}).exception
    assert f"no Monteq database at {tmp_path / 'monteq.db'}" in str(error)
    assert not list(tmp_path.iterdir())


def test_the_log_names_the_database(server):
    location = server.wait_for_log_event("opened the database")["database"]
    assert server.database_url.endswith(location.split(" on ")[0])
    assert PASSWORD not in server.output
