"""The rows of one refit as arrays, and sampling from them."""

import math

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q import transitions as columns
from monteq.algorithms.fitted_q.features import encode_rows
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.network import FeatureEncoding


class Dataset:
    """Each array has an entry for each row. A refit replaces `rewards`, `discounts` and `masks`."""

    def __init__(
        self,
        transitions: Transitions,
        encoding: FeatureEncoding,
        half_life_steps: float | None,
        random: np.random.Generator,
    ) -> None:
        rows, self.masks = transitions
        self.random, self.row_count = random, len(rows)
        self.features = encode_rows(encoding, transitions.coordinates)
        self.is_step = rows[:, columns.ACTION] != columns.NO_ACTION
        self.steps = np.flatnonzero(self.is_step)
        self.actions = np.maximum(rows[:, columns.ACTION], 0).astype(np.int64)
        self.rewards, self.durations = rows[:, columns.REWARD], rows[:, columns.DURATION]
        self.is_terminal: Bools = rows[:, columns.IS_TERMINAL] > 0
        self._starts = np.flatnonzero(rows[:, columns.IS_START])
        self.has_next: Bools = self.is_step & ~self.is_terminal
        self.discounts: Floats = self.has_next.astype(float)
        self.has_logged_masks = bool(self.masks.any())
        self.return_bounds = -math.inf, math.inf
        self.recency_weights: Floats | None = None
        self.effective_step_count = float(len(self.steps))
        if half_life_steps:
            ages = len(self.steps) - np.cumsum(self.is_step)
            self.recency_weights = np.exp2(-np.minimum(ages / half_life_steps, 1000))
            self.effective_step_count = float(self.recency_weights[self.steps].sum())

    def set_rewards(self, rewards: Floats) -> None:
        """Also bound the returns by what these rewards allow under `discounts`."""
        self.rewards = rewards
        if (max_discount := self.discounts.max()) < 1:
            recurring = rewards[self.has_next] / (1 - max_discount)
            terminal = rewards[self.is_terminal]
            self.return_bounds = (
                recurring.min(initial=0) + terminal.min(initial=0),
                recurring.max(initial=0) + terminal.max(initial=0),
            )

    def sample_rows(self, candidates: Ints, count: int) -> Ints:
        """Draw with replacement, in proportion to the recency weights."""
        if self.recency_weights is None:
            return candidates[self.random.integers(len(candidates), size=count)]
        weights = self.recency_weights[candidates]
        return self.random.choice(candidates, count, p=weights / weights.sum())

    def sample_starts(self, count: int) -> Ints:
        """Draw rows that start an episode, or any steps if the buffer holds no start."""
        return self.sample_rows(self._starts if len(self._starts) else self.steps, count)

    def sample_blocks(self, step_count: int, trace_decay: float) -> tuple[Ints, Bools, Ints]:
        """Draw runs of consecutive rows that hold about `step_count` steps, or take all rows.

        Return the rows, whether each is a step that is followed by its next state if it has one,
        and the positions of the steps that are far enough from the end of their run to train on.
        """
        lookahead = math.inf
        if trace_decay < 1:
            lookahead = math.ceil(math.log(hp.TRACE_CUTOFF, max(trace_decay, hp.TRACE_CUTOFF)))
        length = max(hp.BLOCK_ROWS, lookahead)
        if not self.discounts.any():
            length, lookahead = 1, 0
        block_count = math.ceil(step_count / length * self.row_count / len(self.steps))
        if lookahead < math.inf and block_count * (length + lookahead) < self.row_count:
            offsets = np.arange(int(length + lookahead))
            starts = self.random.integers(1 - int(length), self.row_count, size=block_count)
            rows = starts[:, None] + offsets
            is_valid = (rows >= 0) & (rows < self.row_count)
            rows, offsets = rows[is_valid], np.broadcast_to(offsets, rows.shape)[is_valid]
            is_complete = self.is_step[rows] & (
                (offsets < length + lookahead - 1) | self.is_terminal[rows]
            )
            if len(positions := np.flatnonzero(is_complete & (offsets < length))):
                return rows, is_complete, positions
        return np.arange(self.row_count), self.is_step, self.steps

    def shuffle(self, rows: Ints, count: int) -> Ints:
        """Return `count` positions in `rows`: whole epochs, or a sample weighted by recency."""
        if self.recency_weights is None:
            epochs = [self.random.permutation(len(rows)) for _ in range(-(-count // len(rows)))]
            return np.concatenate(epochs)[:count]
        weights = self.recency_weights[rows]
        return self.random.choice(len(rows), count, p=weights / weights.sum())

    def compute_mean(self, values: Floats, rows: Ints) -> float:
        weights = None if self.recency_weights is None else self.recency_weights[rows]
        return float(np.average(values[rows], weights=weights))
