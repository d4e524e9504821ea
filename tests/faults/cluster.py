"""Service processes on one database, with helpers to query it and to suspend them."""

import random
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import psutil
import psycopg

from tests.faults.batch_tracker import TIMEOUT_SECONDS
from tests.faults.forkserver import ForkServerMixin
from tests.faults.startup_hooks import set_low_compaction_threshold
from tests.support.processes import Server, Worker

MAX_BACKLOG_BATCHES, MAX_INCOMING_BYTES = 20, 2**20  # the limits of the shared clusters' second API
_STOPPED_STATUSES = psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE


class _CurrentPortTransport(httpx.HTTPTransport):
    """Connects to the server's current port, and fails while the server is down.

    Retries a 503, except for batches, whose retries `BatchTracker` counts.
    """

    def __init__(self, server):
        super().__init__(limits=httpx.Limits(max_connections=None), verify=False)
        self._server = server

    def handle_request(self, request):
        if (port := self._server.port) is None:
            raise httpx.ConnectError("the server is down")
        request.url = request.url.copy_with(port=port)
        deadline = time.monotonic() + (
            0 if "Idempotency-Key" in request.headers else TIMEOUT_SECONDS
        )
        while (response := super().handle_request(request)).status_code == 503:
            if time.monotonic() >= deadline:
                break
            response.close()
            time.sleep(0.05)
        return response


class _ClusterProcess(ForkServerMixin):
    """A process that may be suspended, or killed and restarted, and must log no traceback."""

    is_suspended = False

    def suspend(self):
        self.popen.send_signal(signal.SIGSTOP)
        with suppress(psutil.NoSuchProcess):
            threads = [psutil.Process(task.id) for task in psutil.Process(self.popen.pid).threads()]
            while not all(thread.status() in _STOPPED_STATUSES for thread in threads):
                time.sleep(0.0001)
        self.is_suspended = True

    def resume(self):
        self.popen.send_signal(signal.SIGCONT)
        self.is_suspended = False

    def suspend_when(self, condition):
        """Run the process about a millisecond at a time, and stop it when `condition` holds."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            if not self.is_suspended:
                self.suspend()
            if result := condition():
                return result
            self.resume()
            assert time.monotonic() < deadline, "`condition` never held before the timeout"
            time.sleep(random.uniform(0, 0.002))

    def restart(self, from_scratch=False):
        self.stop()
        self.assert_no_traceback()
        self.is_suspended = False
        self.start(from_scratch)

    def assert_no_traceback(self):
        assert "Traceback" not in self.output, self.output[-6000:]


class ApiProcess(_ClusterProcess, Server):
    def __init__(self, database_url, **settings):
        self.port = None
        super().__init__(database_url, **settings)
        self.client = httpx.Client(
            base_url="http://127.0.0.1",
            transport=_CurrentPortTransport(self),
            timeout=TIMEOUT_SECONDS,
        )

    def wait_until_ready(self):
        self.port = httpx.URL(self.url).port

    def stop(self, *arguments):
        self.port = None
        return super().stop(*arguments)

    def __exit__(self, *error):
        self.client.close()
        super().__exit__(*error)


class WorkerProcess(_ClusterProcess, Worker):
    startup_hook = set_low_compaction_threshold

    def wait_until_ready(self):
        self.wait_for_log_event("working")


class Cluster(ExitStack):
    """Leaving the `with` block kills the processes."""

    def __init__(self, database_url):
        super().__init__()
        self.database_url = database_url
        self.is_sqlite = database_url.startswith("sqlite")
        self.apis, self.workers = [], []

    def add_api(self, **settings):
        self.apis.append(self.enter_context(ApiProcess(self.database_url, **settings)))
        return self.apis[-1]

    def add_worker(self):
        self.workers.append(self.enter_context(WorkerProcess(self.database_url)))
        return self.workers[-1]

    @property
    def processes(self):
        return self.apis + self.workers

    @property
    def clients(self):
        return [api.client for api in self.apis]

    def wait_until_ready(self):
        for process in self.processes:
            process.resume()
            process.wait_until_ready()

    def assert_no_tracebacks(self):
        for process in self.processes:
            process.assert_no_traceback()

    def connect(self, timeout=TIMEOUT_SECONDS):
        if self.is_sqlite:
            path = self.database_url.removeprefix("sqlite:///")
            connection = sqlite3.connect(path, timeout=timeout, isolation_level=None)
        else:
            connection = psycopg.connect(self.database_url, autocommit=True)
        return closing(connection)

    @contextmanager
    def open_transaction(self, *statements):
        """Hold a transaction open, as another program would."""
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement)
            yield connection

    @contextmanager
    def open_scalar_reader(self):
        """Yield a function that returns a query's first value, or None while SQLite is locked."""
        with self.connect(timeout=0) as connection:

            def query_scalar(query):
                with suppress(sqlite3.OperationalError):
                    if self.is_sqlite:
                        connection.executescript("BEGIN EXCLUSIVE; ROLLBACK")
                    return next(iter(connection.execute(query).fetchall()), [None])[0]

            yield query_scalar

    def suspend_outside_transaction(self, *processes):
        """Suspend each process while it holds no lock on the database."""
        with self.open_scalar_reader() as query_scalar:
            for process in processes:
                process.suspend_when(lambda: query_scalar("SELECT 1"))
