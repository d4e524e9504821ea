"""The readiness check and the backlog metrics."""

import math
import time

from prometheus_client import generate_latest

from monteq import metrics
from monteq.errors import Unavailable
from monteq.services.context import AppContext
from monteq.storage import batch_log, cursors, disk_space, migration


def check_ready(context: AppContext) -> None:
    migration.check_schema_current(context.database)
    disk_space.check_writable(context.database)


def render_metrics(context: AppContext) -> bytes:
    """Render Prometheus's text format. If the database is unavailable, only its gauges are NaN."""
    try:
        with context.database.connect() as connection:
            batch_count, step_count, oldest_at = batch_log.get_total_backlog(connection)
            set_aside_count: float = cursors.count_set_aside(connection)
    except Unavailable:
        batch_count = step_count = oldest_at = set_aside_count = math.nan
    metrics.LEARNERS_SET_ASIDE.set(set_aside_count)
    metrics.BACKLOG_BATCHES.set(batch_count or 0)
    metrics.BACKLOG_STEPS.set(step_count or 0)
    metrics.BACKLOG_AGE_SECONDS.set(time.time() - oldest_at if oldest_at else 0)
    return generate_latest()
