"""All thread pools of a process. Each kind of work has its own, so none can starve another."""

from concurrent.futures import ThreadPoolExecutor

COMPUTE_THREAD_COUNT = 4


class Executors:
    """Threads start on first use, so a process does not pay for pools that it never uses."""

    def __init__(self) -> None:
        # Service calls in general. They may wait for a learner's lock, or read whole pages.
        self.operation = ThreadPoolExecutor(32, "operation")
        # One or two queries: keys, names and versions. Ingest and `act` depend on their latency.
        self.lookup = ThreadPoolExecutor(8, "lookup")
        # Work that may take minutes: exact solutions and comparisons.
        self.compute = ThreadPoolExecutor(COMPUTE_THREAD_COUNT, "compute")

        # Request bodies. A second thread would gain little, and take the GIL from the event loop.
        self.decode = ThreadPoolExecutor(1, "decode")
        # CSV and JSON Lines are slow to parse, but mostly release the GIL.
        self.text_decode = ThreadPoolExecutor(2, "text-decode")
        # Large bodies of any format, so that small ones do not queue behind them.
        self.large_decode = ThreadPoolExecutor(1, "large-decode")

        # Group commits, one at a time: the batches that arrive meanwhile form the next group.
        self.commit = ThreadPoolExecutor(1, "commit")
        # Commits of large batches, so that small ones do not queue behind them.
        self.large_commit = ThreadPoolExecutor(1, "large-commit")

        # The worker's jobs that are expected to be short.
        self.fast_job = ThreadPoolExecutor(4, "fast-job")
        # Jobs of learners whose previous job was slow, and JIT compilation.
        self.slow_job = ThreadPoolExecutor(2, "slow-job")
        # Jobs of `fitted_q` learners. A fit takes seconds, and mostly releases the GIL.
        self.fit_job = ThreadPoolExecutor(4, "fit-job")
        # Large jobs and purging. A single thread bounds their memory use.
        self.large_job = ThreadPoolExecutor(1, "large-job")
