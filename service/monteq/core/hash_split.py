"""Partitioning of a log by a stable hash, for training and held-out evaluation."""

from typing import NamedTuple

import numpy as np

from monteq.core.arrays import Bools, Floats
from monteq.jit import compile_function


class HashRange(NamedTuple):
    """The episodes whose hash lies in [low, high)."""

    low: float = 0.0
    high: float = 1.0

    def get_subrange(self, inner: HashRange) -> HashRange:
        """Map `inner` from [0, 1) onto this range."""
        return HashRange(*(self.low * (1 - bound) + self.high * bound for bound in inner))

    def contains(self, hashes: Floats) -> Bools:
        return (self.low <= hashes) & (hashes < self.high)


@compile_function
def hash_episodes(first_episode: int, count: int) -> Floats:
    """Hash each episode's index in its original log to a number in [0, 1).

    Hashing the contents would put all identical episodes in one partition. SplitMix64 is
    implemented here because saved policies require a stable stream, which numpy does not guarantee.
    """
    hashes = np.empty(count)
    for episode in range(count):
        bits = np.uint64(first_episode + episode + 1) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[episode] = np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53
    return hashes
