"""Fault injection and instrumentation that a test installs in a process before it starts."""

import asyncio
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from numba.core import event

from monteq import server
from monteq.algorithms.fitted_q.trainer import Trainer
from monteq.cli import main
from monteq.services import mdps
from monteq.storage import checkpoints
from monteq.worker import apply_batches, scheduler
from tests.support.processes import wait_until

KILL_REWARD, RAISE_REWARD, HANG_REWARD = 666, 667, 668  # a batch's first reward selects the fault
EVENT_LOOP_COMPILE_MESSAGE = "compiled on the event loop"


def set_low_compaction_threshold():
    """Make a few batches trigger a compaction, and store their deltas in chunks."""
    checkpoints.MIN_COMPACTION_BYTES, checkpoints.DELTA_CHUNK_BYTES = 2**18, 2**17


def set_small_chunk_size():
    """Store a delta of a few kilobytes in several chunks."""
    checkpoints.DELTA_CHUNK_BYTES = 2**11


def install_worker_faults():
    compute_delta = apply_batches.compute_delta

    def compute_delta_with_faults(algorithm, batches, limits):
        rewards = {batch.rewards[0] for batch in batches.values()}
        if KILL_REWARD in rewards:
            os.kill(os.getpid(), signal.SIGKILL)
        if RAISE_REWARD in rewards:
            raise MemoryError
        if HANG_REWARD in rewards:
            print("hanging", flush=True)
            time.sleep(3600)
        return compute_delta(algorithm, batches, limits)

    apply_batches.compute_delta, scheduler.RETRY_DELAY_SECONDS = compute_delta_with_faults, 0.01


class _CompilerLockListener(event.Listener):
    """Numba also takes this lock to load a cached kernel, so the test needs no cold cache."""

    def on_start(self, _):
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            print(EVENT_LOOP_COMPILE_MESSAGE, *traceback.format_stack(limit=16), flush=True)

    def on_end(self, _):
        pass


def install_compiler_listener():
    event.register("numba:compiler_lock", _CompilerLockListener())


def serve_without_warmup():
    install_compiler_listener()
    server.warm_up_request_path = threading.Event().wait
    main()


def install_solver_barrier():
    get_solution = mdps.get_solution

    def get_solution_after_barrier(context, name, query):
        print("solving", flush=True)
        while not Path(f"{context.database.sqlite_path}.go").exists():
            time.sleep(0.01)
        return get_solution(context, name, query)

    mdps.get_solution = get_solution_after_barrier


def stall_large_fits():
    """A fit to over 100 steps creates the file `fit-THREAD`, and waits for the file `resume`."""
    refit = Trainer.refit

    def wait_and_refit(trainer, transitions, *arguments):
        if len(transitions.rows) > 100 and threading.current_thread().name.startswith("fit"):
            Path(f"fit-{threading.get_ident()}").touch()
            wait_until(Path("resume").exists)
        return refit(trainer, transitions, *arguments)

    Trainer.refit = wait_and_refit
