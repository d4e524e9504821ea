"""Process setup and shutdown: database, executors, worker, API and signals."""

import asyncio
import ctypes
import gc
import os
import platform
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import structlog
import uvicorn
from threadpoolctl import threadpool_limits

from monteq.api.app import create_app
from monteq.api.executors import Executors
from monteq.api.http_protocol import Http11Protocol
from monteq.api.runtime import Runtime
from monteq.errors import MonteqError, Unavailable
from monteq.logging_config import configure_logging
from monteq.services import api_keys
from monteq.services.context import AppContext
from monteq.services.state_migration import migrate_learner_states
from monteq.settings import MIB, Settings
from monteq.storage import disk_space
from monteq.storage.migration import check_database_exists, migrate_database
from monteq.worker.apply_batches import VersionCallback
from monteq.worker.jit_warmup import warm_up_request_path
from monteq.worker.scheduler import Worker

# Their sum is below the 10 s after which Docker sends SIGKILL.
REQUEST_GRACE_SECONDS, WORKER_GRACE_SECONDS, ATTEMPT_CLEANUP_TIMEOUT_SECONDS = 5, 2, 1
KEEP_ALIVE_SECONDS = 75  # longer than clients' timeouts, so that clients close connections first

log = structlog.get_logger()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, runtime: Runtime, worker: Worker) -> None:
        super().__init__(config)
        self._runtime, self._worker = runtime, worker
        self._loop: asyncio.AbstractEventLoop | None = None

    def publish_version(self, learner_id: int, version: int) -> None:
        if self._loop and not self.should_exit:
            self._loop.call_soon_threadsafe(
                self._runtime.version_waiter.record_version, learner_id, version
            )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._runtime.version_waiter.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(super().shutdown(sockets), REQUEST_GRACE_SECONDS)
        # Exiting drops the open connections, which clients retry. uvicorn would send them a 500.
        _stop_worker_and_exit(self._worker)


def open_context(settings: Settings, *, existing: bool = False) -> AppContext:
    """Open and migrate the database. With `existing`, fail instead of creating one."""
    configure_logging(settings)
    _configure_malloc()
    threadpool_limits(1, "blas")  # the service has its own threads, and spinning ones starve them
    context = AppContext(settings)
    if existing:
        check_database_exists(context.database)
    if migrate_database(context.database):
        log.info("migrated the database", database=context.database.location)
    migrate_learner_states(context)
    return context


def _open_and_check_context(settings: Settings) -> AppContext:
    context = open_context(settings)
    log.info("opened the database", database=context.database.location)
    try:
        disk_space.check_writable(context.database)
    except Unavailable as error:  # reads still work, and deletions may free space
        log.warning("not ready", reason=str(error))
    return context


def run_server(settings: Settings, on_listening: Callable[[str], None] | None = None) -> NoReturn:
    """Serve the API, and run a worker unless `settings.no_worker` is set."""
    _set_signal_handler(_exit_process)
    listener = _create_listener(settings.host, settings.port)
    context = _open_and_check_context(settings)
    executors = Executors()
    worker = _create_worker(context, executors, lambda *commit: server.publish_version(*commit))
    runtime = Runtime(context, executors, None if settings.no_worker else worker.notify)
    server = _create_server(runtime, worker, health_only=False)
    if runtime.authorizer and (key := api_keys.create_initial_admin_key(context)):
        print(f"This service needs a key. Here is an admin key, shown only now:\n{key}", flush=True)

    def warm_up() -> None:
        warm_up_request_path()
        runtime.warmup_complete.set()
        log.info("warmed up")

    if not settings.no_worker:
        worker.start()
    threading.Thread(target=warm_up, daemon=True).start()
    if on_listening:
        on_listening(_get_listener_url(listener))
    _serve_until_shutdown(server, listener, worker)


def run_worker(settings: Settings) -> NoReturn:
    """Run a standalone worker, with health checks and metrics on `settings.metrics_port` if set."""
    _set_signal_handler(_exit_process)
    listener = None
    if settings.metrics_port is not None:
        listener = _create_listener(settings.host, settings.metrics_port)
    context = _open_and_check_context(settings)
    executors = Executors()
    worker = _create_worker(context, executors, None)
    worker.start()
    if listener:
        server = _create_server(Runtime(context, executors, None), worker, health_only=True)
        _serve_until_shutdown(server, listener, worker)
    _set_signal_handler(lambda *_: _stop_worker_and_exit(worker))
    # Poll, because a signal delivered to another thread does not wake this one to handle it.
    while worker.is_alive():
        worker.join(0.2)
    _stop_worker_and_exit(worker)


def _create_worker(
    context: AppContext, executors: Executors, on_commit: VersionCallback | None
) -> Worker:
    return Worker(
        context,
        on_commit,
        fast_executor=executors.fast_job,
        slow_executor=executors.slow_job,
        large_executor=executors.large_job,
        fit_executor=executors.fit_job,
    )


def _configure_malloc() -> None:
    """Stop glibc from returning each batch's memory to the kernel, only to page-fault it back."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 8 * MIB)
        ctypes.CDLL(None).mallopt(trim_threshold, 48 * MIB)


def _set_signal_handler(handler: Callable[..., None]) -> None:
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, handler)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise MonteqError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _create_server(runtime: Runtime, worker: Worker, *, health_only: bool) -> _Server:
    config = uvicorn.Config(
        create_app(runtime, health_only=health_only),
        http=Http11Protocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return _Server(config, runtime, worker)


def _serve_until_shutdown(server: _Server, listener: socket.socket, worker: Worker) -> NoReturn:
    gc.freeze()  # otherwise each full collection would traverse all imported modules
    _set_signal_handler(server.handle_exit)
    log.info("listening", url=_get_listener_url(listener))
    server.run([listener])
    _stop_worker_and_exit(worker)


def _stop_worker_and_exit(worker: Worker) -> NoReturn:
    worker.stop()
    if worker.is_alive():
        worker.join(WORKER_GRACE_SECONDS)
    cleanup_thread = threading.Thread(target=worker.retry_tracker.cancel_open_attempts)
    cleanup_thread.start()
    cleanup_thread.join(ATTEMPT_CLEANUP_TIMEOUT_SECONDS)
    log.info("stopped")
    _exit_process()


def _exit_process(*_: object) -> NoReturn:
    sys.stdout.flush()
    os._exit(0)  # does not wait for planning, compilation or migration, which are safe to abort
