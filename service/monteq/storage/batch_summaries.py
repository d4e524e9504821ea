"""Narrow queries over a log's receipts, for its overview."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy import Connection, select

from monteq.core.arrays import Floats
from monteq.storage.schema import batches


def fetch_reward_ranges(connection: Connection, learner_id: int, first: int, last: int) -> Floats:
    """Return the minimum and maximum reward of each batch, with shape (batches, 2)."""
    query = (
        select(batches.c.min_reward, batches.c.max_reward)
        .where(batches.c.learner_id == learner_id, batches.c.sequence.between(first, last))
        .order_by(batches.c.sequence)
    )
    return np.array(list(map(tuple, connection.execute(query))), float).reshape(-1, 2)


def list_failed_sequences(connection: Connection, learner_id: int, last: int) -> Sequence[int]:
    query = select(batches.c.sequence).where(
        batches.c.learner_id == learner_id,
        batches.c.sequence <= last,
        batches.c.failure.is_not(None),
    )
    return connection.scalars(query).all()
