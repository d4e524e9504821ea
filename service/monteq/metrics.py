"""The Prometheus metrics of a process."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

STEPS_ACCEPTED = Counter("monteq_steps_accepted", "Steps that this process committed to a log.")
STEPS_APPLIED = Counter("monteq_steps_applied", "Steps that this process applied to tables.")
BATCHES_FAILED = Counter("monteq_batches_failed", "Batches that this process marked as failed.")
REQUEST_SECONDS = Histogram(
    "monteq_request_seconds", "Time to answer.", ["operation", "status"], buckets=_LATENCY_BUCKETS
)
APPLY_SECONDS = Histogram(
    "monteq_apply_seconds",
    "Time to read, sweep and commit a group of batches.",
    buckets=_LATENCY_BUCKETS,
)
BACKLOG_BATCHES = Gauge("monteq_backlog_batches", "Batches that await a worker, in all logs.")
BACKLOG_STEPS = Gauge("monteq_backlog_steps", "Steps that await a worker, in all logs.")
LEARNERS_SET_ASIDE = Gauge("monteq_learners_set_aside", "Learners that await an admin.")
BACKLOG_AGE_SECONDS = Gauge("monteq_backlog_age_seconds", "How long the oldest of them has waited.")


@cache  # `labels` validates and locks, which is measurable on the fast path
def get_request_histogram(operation_id: str, status: int) -> Histogram:
    return REQUEST_SECONDS.labels(operation_id, status)
