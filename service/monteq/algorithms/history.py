"""A learning curve of bounded length: adjacent points are merged as the log grows."""

import math
from itertools import accumulate
from typing import NamedTuple

from monteq.schemas.reads import History

MAX_POINTS = 512


class HistoryPoint(NamedTuple):
    """A summary of the batches since the previous point."""

    version: float
    episodes: float
    return_sum: float
    value: float = math.nan  # the policy's estimated value at `version`, and its 95% interval
    lower: float = math.nan
    upper: float = math.nan


def add_point(points: list[HistoryPoint], point: HistoryPoint) -> None:
    stride = _compute_stride(point)
    pending = [point]
    if points and _compute_stride(points[-1]) != stride:
        pending = [*points, point]
        points.clear()
    for new in pending:
        if points and (points[-1].version - 1) // stride == (new.version - 1) // stride:
            old = points.pop()
            new = new._replace(
                episodes=old.episodes + new.episodes, return_sum=old.return_sum + new.return_sum
            )
        points.append(new)


def _compute_stride(latest: HistoryPoint) -> int:
    """Return the number of versions per point."""
    return 1 << (int(latest.version - 1) // MAX_POINTS).bit_length()


def build_history(version: int, points: list[HistoryPoint]) -> History:
    return History.model_construct(
        version=version,
        versions=[int(point.version) for point in points],
        episodes=list(accumulate(int(point.episodes) for point in points)),
        mean_returns=[
            point.return_sum / point.episodes if point.episodes else None for point in points
        ],
        values=[point.value for point in points],
        lower=[point.lower for point in points],
        upper=[point.upper for point in points],
    )
