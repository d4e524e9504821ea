"""Starts Monteq quickly, by forking a process that has already imported it.

The fork runs the real command and can be killed like any process. Hundreds of forks cost as much
as a few ordinary starts.
"""

import multiprocessing
import os
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tests.faults.preloaded"])


def _run_cli(command, env, cwd, output, startup_hook):
    from monteq.cli import main

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    with output.open("ab") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = command
    if startup_hook:
        startup_hook()
    main()


class _ForkedPopen:
    """The subset of `subprocess.Popen` that the tests use."""

    def __init__(self, *arguments):
        self._process = _CONTEXT.Process(target=_run_cli, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("monteq", seconds)
        return self.poll()


class ForkServerMixin:
    """For a `Process` that runs `monteq`. The new process first calls `startup_hook`."""

    startup_hook = None

    def start(self, from_scratch=False):
        if from_scratch:
            super().start()
        else:
            self._output_path.write_bytes(b"")
            paths = self._temporary_directory.name, self._output_path
            self.popen = _ForkedPopen(self._command, self._env, *paths, type(self).startup_hook)
