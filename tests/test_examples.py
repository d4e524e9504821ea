import re
import shutil
import subprocess
import sys

import pytest

from tests.support.doc_runner import ROOT
from tests.support.processes import build_environment
from tests.support.programs import require_program


@pytest.fixture
def run_command(sqlite_server):
    def get_stdout(*command, cwd=ROOT):
        env = build_environment(url=sqlite_server.url)
        result = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return get_stdout


def test_stock_keeping_beats_heuristic_and_saves_policy(run_command):
    output = run_command(sys.executable, "examples/stock_keeping.py")
    heuristic, learned = map(float, re.findall(r"profit a day, .*: (\S+)", output))
    assert learned > heuristic + 1
    assert re.search(r"shop-v\d+ with 1 in stock: order \d+", output)


def test_curl_example_is_idempotent(run_command):
    require_program(shutil.which("curl"), "curl")
    for _ in range(2):
        last_response = run_command("bash", "examples/curl.sh").splitlines()[-1]
        assert '"version":2,"actions":["search","recharge"]' in last_response


def test_typescript_simulator_compiles_and_learns_policy(run_command, cache):
    npm = require_program(shutil.which("npm"), "Node.js")
    checkout = cache.mkdir("typescript")  # keeps node_modules from one run to the next
    example, ignore = "examples/typescript", shutil.ignore_patterns("node_modules")
    shutil.copytree(ROOT / example, checkout / example, ignore=ignore, dirs_exist_ok=True)
    (checkout / "docs").mkdir(exist_ok=True)
    shutil.copy(ROOT / "docs/openapi.json", checkout / "docs")
    run_command(
        npm, "install", "--prefer-offline", "--no-audit", "--no-fund", cwd=checkout / example
    )
    output = run_command(npm, "start", cwd=checkout / example)
    assert "wear 0: run" in output
    assert "wear 4: service" in output


def test_java_simulator_learns_policy_through_step_route(run_command):
    require_program(shutil.which("javac"), "a Java development kit")
    output = run_command("java", "-XX:TieredStopAtLevel=1", "examples/java/Machine.java")
    assert "wear 0.1: run" in output
    assert "wear 0.7: service" in output


def test_simpy_policy_is_significantly_better_than_heuristic(run_command):
    output = run_command(sys.executable, "examples/workshop.py")
    assert float(re.search(r"95% interval: \S+ \((\S+) to", output)[1]) > 0.5
