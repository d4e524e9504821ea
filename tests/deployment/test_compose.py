"""compose.yaml as parsed by Compose, with its services run as plain processes, without Docker."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.support.api import Api, expect_problem, make_episode
from tests.support.postgres import PASSWORD, find_postgres_bin_directory
from tests.support.processes import MONTEQ_EXECUTABLE, Process, build_environment, find_free_port
from tests.support.programs import require_program

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    plugin = shutil.which("docker") and subprocess.run(
        ["docker", "compose", "version"], capture_output=True
    )
    standalone = shutil.which("docker-compose")
    compose = require_program(
        ["docker", "compose"] if plugin and not plugin.returncode else standalone and [standalone],
        "Compose",
    )
    env = build_environment() | {"POSTGRES_PASSWORD": PASSWORD}
    config = subprocess.check_output([*compose, "config", "--format", "json"], cwd=ROOT, env=env)
    return json.loads(config)["services"]


def test_only_api_port_is_published_and_only_on_loopback(services):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert {name: [port["host_ip"] for port in ports] for name, ports in published.items()} == {
        "api": ["127.0.0.1"]
    }
    assert [volume["type"] for volume in services["db"]["volumes"]] == ["volume"]
    assert "container_name" not in services["worker"]  # which would forbid --scale


def test_service_commands_and_health_checks_work_together(services, postgres):
    host, database = postgres.create_database().split("@")[1].split("/")
    assert "MONTEQ_HOST=0.0.0.0" in (ROOT / "docker/Dockerfile").read_text()

    def substitute_addresses(arguments, port):
        """Substitute distinct local ports, since these processes share one network namespace."""
        return [
            argument.replace("8000", str(port)).replace("db:5432/monteq", f"{host}/{database}")
            for argument in arguments
        ]

    database_check = [
        argument.replace("5432", str(postgres.port))
        for argument in services["db"]["healthcheck"]["test"][1:]
    ]
    subprocess.run(
        [find_postgres_bin_directory() / database_check[0], *database_check[1:]],
        check=True,
        capture_output=True,
    )

    with ExitStack() as stack:
        started = []
        for name in "api", "worker", "worker":
            service, port = services[name], find_free_port()
            values = substitute_addresses(service["environment"].values(), port)
            env = build_environment(host="0.0.0.0")
            env.update(zip(service["environment"], values, strict=True))
            process = stack.enter_context(
                Process([MONTEQ_EXECUTABLE, *substitute_addresses(service["command"], port)], env)
            )
            started.append(
                (process, port, substitute_addresses(service["healthcheck"]["test"][2:], port))
            )
        for process, _, health_check in started:
            process.wait_for_log_event("listening")
            proxy_env = {"http_proxy": f"http://127.0.0.1:{find_free_port()}"}
            subprocess.run([sys.executable, *health_check], env=proxy_env, check=True)

        (server, port, _), *workers = started
        [key] = re.findall(r"monteq_\S+", server.output)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=180) as http:
            expect_problem(http.get("/v1/mdps"), 401)
            http.headers["Authorization"] = f"Bearer {key}"
            api = Api(http)
            learner = api.create_learner(api.create_mdp(1, 1), "mc_prediction")
            learner.post([make_episode([0], [0], [3])])
            assert learner.get("values")["values"] == [3]
            pages = [http.get(f"http://127.0.0.1:{port}/metrics").text for _, port, _ in workers]
            assert sum("monteq_steps_applied_total 1.0" in page for page in pages) == 1
        for process, _, _ in started:
            assert process.stop(signal.SIGTERM) == 0
            assert PASSWORD not in process.output


def test_dockerfile_warmup_script_runs():
    [script] = re.findall(r'^RUN python -c "(.*)"$', (ROOT / "docker/Dockerfile").read_text(), re.M)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
