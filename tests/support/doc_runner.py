"""Run the code blocks of a documentation page in order.

`python` blocks share one interpreter, `sh` blocks run in bash, and other blocks are skipped. The
default service URL is replaced with that of the test's server.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

from tests.support.processes import (
    MONTEQ_EXECUTABLE,
    Process,
    build_environment,
    find_free_port,
    wait_until,
)

ROOT = Path(__file__).parents[2]
SERVE_COMMAND_PATTERN = re.compile(r"monteq (serve|demo)\b|make run\b")
# Setup commands are not run: the test environment has already done them, or cannot.
SETUP_COMMAND_PATTERN = re.compile(
    r"(git clone|cd|python3? -m venv|source|\.|(\S*/)?pip install|docker|make) "
)
INTERPRETER_SCRIPT = """
import contextlib, json, sys
program = {"__name__": "__main__"}
for block in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr):
        exec(json.loads(block), program)
    print("done", flush=True)
"""


def extract_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


class DocRunner(ExitStack):
    """Runs pages in `working_directory`. Without `url`, the page must start the service itself."""

    def __init__(self, working_directory, url=None):
        super().__init__()
        port = find_free_port()
        self._working_directory, self._url = working_directory, url or f"http://127.0.0.1:{port}"
        self._env = build_environment(url=self._url, port=port)
        self._env["PATH"] = f"{Path(MONTEQ_EXECUTABLE).parent}{os.pathsep}{self._env['PATH']}"
        self._service = self._python = None
        self._transcript = working_directory / ".transcript"
        self._log = self.enter_context(self._transcript.open("ab", buffering=0))

    def run_page(self, page):
        """Run `page` and return its combined stdout and stderr."""
        for language, code in extract_code_blocks(page):
            code = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", self._url, code)
            if language == "python":
                self._run_python(code)
            elif language in ("sh", "bash", "shell"):
                self._run_commands(code)
        return self._transcript.read_text()

    def _run_python(self, code):
        if self._python is None:
            self._python = self.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", INTERPRETER_SCRIPT],
                    cwd=self._working_directory,
                    env=self._env,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    text=True,
                )
            )
        print(json.dumps(code), file=self._python.stdin, flush=True)
        assert self._python.stdout.readline(), f"{code}\n{self._transcript.read_text()}"

    def _run_commands(self, code):
        script = []
        for line in code.splitlines():
            if SERVE_COMMAND_PATTERN.match(line):
                self._run_script(script)
                self._start_server(line.partition("#")[0])
                script = []
            elif SETUP_COMMAND_PATTERN.match(line):
                _check_setup_command(line)
            else:
                script.append(line)
        self._run_script(script)

    def _run_script(self, lines):
        script = "\n".join(lines)
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self._working_directory,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            timeout=300,
        )
        assert result.returncode == 0, f"{script}\n{self._transcript.read_text()}"

    def _start_server(self, line):
        if line.startswith("make"):  # `make run` would install into the checkout and serve from it
            assert "serve" in _get_make_commands("run")
            line = "monteq serve"
        if self._service:
            self._service.stop()
        command = ["bash", "-c", f"exec {line}"]
        service = self._service = self.enter_context(
            Process(command, self._env, self._working_directory)
        )
        service.wait_for_log_event("listening")
        if "demo" in line:
            wait_until(lambda: "Still serving" in service.output or service.popen.poll())
            assert service.popen.poll() is None, service.output


def _check_setup_command(line):
    for target in re.findall(r"\bmake ([\w-]+)", line.partition("#")[0]):
        assert _get_make_commands(target)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for requested_extras in re.findall(r"pip install .*\.\[([\w,]+)\]", line):
        assert set(requested_extras.split(",")) <= extras.keys()


def _get_make_commands(target):
    return subprocess.check_output(["make", "--dry-run", target], cwd=ROOT, text=True)
