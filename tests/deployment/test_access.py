"""Access control: loopback only by default, and API keys on other interfaces."""

import json
import re
import subprocess

import pytest

from tests.support.api import Api, expect_problem, make_episode
from tests.support.postgres import PASSWORD
from tests.support.processes import (
    MONTEQ_EXECUTABLE,
    Server,
    build_environment,
    find_free_port,
    wait_until,
)


def run_cli(*arguments, **settings):
    command = [MONTEQ_EXECUTABLE, *arguments]
    return subprocess.run(
        command, env=build_environment(**settings), capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "example.org"}, 403),
        ({"Host": "localhost.example.org"}, 403),
        ({"Host": "127.0.0.1.example.org:8000"}, 403),
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
    ],
)
def test_loopback_server_rejects_foreign_host_or_origin(sqlite_api, headers, status):
    assert sqlite_api.http.get("/v1/policies", headers=headers).status_code == status


def test_public_server_requires_role_for_each_route(database_url):
    def make_auth_header(key):
        return {"Authorization": f"Bearer {key.strip()}"}

    with Server(database_url, host="0.0.0.0") as server, server.create_http_client() as http:
        [admin] = re.findall(r"monteq_\S+", server.output)
        keys = {
            role: run_cli("keys", "create", role, "--role", role, database_url=database_url).stdout
            for role in ("read", "write")
        }
        headers_by_privilege = [
            {},
            make_auth_header("monteq_guess"),
            *map(make_auth_header, [*keys.values(), admin]),
        ]
        for path, methods in http.get("/openapi.json").json()["paths"].items():
            for method, operation in methods.items():
                url = path.format(name="nothing", sequence=1)
                statuses = [
                    http.request(method, url, headers=key).status_code
                    for key in headers_by_privilege
                ]
                required_role = {"delete": "admin", "get": "read"}.get(
                    method, operation.get("x-role")
                )
                rejections_by_role = {
                    "read": [401] * 2,
                    "write": [401, 401, 403],
                    "admin": [401, 401, 403, 403],
                }
                expected = (
                    [] if path in ("/healthz", "/readyz") else rejections_by_role[required_role]
                )
                actual = [status for status in statuses if status in (401, 403)]
                assert actual == expected, (method, path)

        http.headers.update(make_auth_header(keys["write"]))
        simulator = Api(http)
        learner = simulator.create_learner(simulator.create_mdp())
        learner.post([make_episode([0], [1], [1])])
        expect_problem(http.post(f"{learner.path}/prune", json={}), 403)
        http.headers.update(make_auth_header(keys["read"]))
        assert learner.act([0])["actions"] == [1]
        expect_problem(learner.try_post([make_episode([0], [1], [1])]), 403)

        assert run_cli("keys", "revoke", "read", database_url=database_url).returncode == 0
        wait_until(lambda: http.get(learner.path).status_code == 401, description="the revocation")
        stdout = run_cli("keys", "list", "--json", database_url=database_url).stdout
        assert [(key["name"], key["role"]) for key in json.loads(stdout)] == [
            ("first", "admin"),
            ("write", "write"),
        ]
        assert server.output.count("monteq_") == 1

        server.stop()
        server.start()
        server.wait_for_log_event("listening")
        assert "monteq_" not in server.output


def test_key_is_stored_only_as_hash(tmp_path):
    run_cli("migrate", database_url=f"sqlite:///{tmp_path}/m.db")
    key = run_cli("keys", "create", "ci", database_url=f"sqlite:///{tmp_path}/m.db").stdout.strip()
    assert key.startswith("monteq_")
    assert all(key.encode() not in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    [
        "postgres://monteq:{password}@127.0.0.1:{port}/monteq",
        "postgresql://monteq:a@{password}@127.0.0.1:{port}/monteq",
        "postgresql://monteq:{password}/monteq",
        "mysql://monteq:{password}@127.0.0.1:{port}/monteq",
    ],
)
def test_errors_omit_database_password(url):
    result = run_cli("migrate", database_url=url.format(password=PASSWORD, port=find_free_port()))
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert PASSWORD not in result.stdout + result.stderr
