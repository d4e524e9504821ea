"""Monteq subprocesses, started through the installed command."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

MONTEQ_EXECUTABLE = str(Path(sys.executable).with_name("monteq"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(predicate, timeout=120, description="the condition"):
    """Poll `predicate` and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {description}"
        time.sleep(0.02)
    return result


def build_environment(**settings):
    """Copy the environment without MONTEQ_* and add `settings`: max_cells is MONTEQ_MAX_CELLS."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("MONTEQ_")
    }
    return inherited | {f"MONTEQ_{name.upper()}": str(value) for name, value in settings.items()}


class Process:
    """A running command, with its output in a file. Leaving the `with` block kills it."""

    def __init__(self, command, env=None, cwd=None):
        self._command, self._env, self._cwd = command, env, cwd
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="monteq-process-")
        self._output_path = Path(self._temporary_directory.name, "output")
        self.start()

    def start(self):
        with self._output_path.open("wb") as output:
            self.popen = subprocess.Popen(
                self._command,
                env=self._env,
                cwd=self._cwd or self._temporary_directory.name,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._output_path.read_text()

    def wait_for_log_event(self, event):
        """Wait for a log line with `event` and return its fields."""

        def find_event():
            is_running = self.popen.poll() is None
            for line in self.output.splitlines(keepends=True):
                if f'"event": "{event}"' in line and line.endswith("\n"):
                    return json.loads(line)
            assert is_running, f"the process ended:\n{self.output}"
            return None

        return wait_until(find_event, description=f"the log line {event!r}")

    def stop(self, signal_number=signal.SIGKILL, timeout=30):
        """Send `signal_number`, wait for the process to exit and return its exit code."""
        self.popen.send_signal(signal_number)
        return self.popen.wait(timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._temporary_directory.cleanup()


class Server(Process):
    """`monteq serve`. Keyword arguments are settings; by default it binds a free port."""

    def __init__(self, database_url, program=MONTEQ_EXECUTABLE, **settings):
        self.database_url = database_url
        settings = {"port": 0, "database_url": database_url} | settings
        super().__init__([program, "serve"], build_environment(**settings))

    @property
    def url(self):
        """The base URL. Blocks until the server is listening."""
        return self.wait_for_log_event("listening")["url"].replace("0.0.0.0", "127.0.0.1")

    def create_http_client(self, **options):
        return httpx.Client(base_url=self.url, timeout=180, trust_env=False, **options)


class Worker(Process):
    """`monteq worker`."""

    def __init__(self, database_url, **settings):
        super().__init__(
            [MONTEQ_EXECUTABLE, "worker"], build_environment(database_url=database_url, **settings)
        )
