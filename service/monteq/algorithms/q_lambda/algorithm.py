"""The state of an `mc_control` learner."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms import totals
from monteq.algorithms.base import SizeLimits, UpdateTransaction
from monteq.algorithms.episodes import BatchArrays, find_affected_rows
from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.monte_carlo.config import SweepConfig
from monteq.algorithms.monte_carlo.transaction import SweepTransaction
from monteq.algorithms.q_lambda import task_statistics
from monteq.algorithms.q_lambda.cells import CELL_SIZE
from monteq.algorithms.q_lambda.constants import DRIFT_GROUP_COUNT
from monteq.algorithms.q_lambda.drift_detection import (
    DISCARDED_SIZE,
    WINDOW_SIZE,
    DriftArrays,
    check_drift,
)
from monteq.algorithms.q_lambda.readers import QLambdaReader
from monteq.algorithms.q_lambda.sweep import SweepArrays, sweep_batch
from monteq.algorithms.q_lambda.task_statistics import MAX_DISCOUNT, MAX_REWARD, MIN_REWARD
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.undo_log import UndoLog
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec


class QLambdaAlgorithm(TabularAlgorithm):
    PER_STATE_ARRAYS = (*TabularAlgorithm.PER_STATE_ARRAYS, "cells", "discarded", "first_visits")
    SCRATCH_ARRAYS = ("first_visits",)

    def __init__(self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None) -> None:
        super().__init__(mdp, spec, input_policy)
        self.config = SweepConfig.from_spec(spec)
        self.cells = np.zeros((len(self.starts), mdp.actions.size, CELL_SIZE))
        self.discarded = np.zeros((*self.cells.shape[:2], DISCARDED_SIZE))
        self.drift_window = np.zeros((2, DRIFT_GROUP_COUNT, WINDOW_SIZE))
        self.summary = np.zeros(task_statistics.SUMMARY_SIZE)
        self.first_visits = np.zeros(self.cells.shape[:2], np.int32)

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {
            "cells": self.cells.reshape(-1, CELL_SIZE),
            "discarded": self.discarded.reshape(-1, DISCARDED_SIZE),
            "drift_window": self.drift_window.reshape(-1, WINDOW_SIZE),
            "summary": self.summary[None],
        }
        return arrays | super().get_stored_arrays()

    def begin_update(self, limits: SizeLimits) -> AbstractContextManager[UpdateTransaction]:
        summary_keys = "summary", "drift_window"
        return nullcontext(
            SweepTransaction(self, self._sweep_batches, lambda: self.first_visits, summary_keys)
        )

    def create_reader(self) -> QLambdaReader:
        return QLambdaReader(self, self.cells, self.summary)

    @classmethod
    def get_warmup_specs(cls) -> list[dict[str, Any]]:
        return [{"algorithm": "mc_control"}]

    def _sweep_batches(
        self, batches: dict[int, BatchArrays], undo_log: UndoLog
    ) -> list[HistoryPoint]:
        stored, summary, scratch = self.get_stored_arrays(), self.summary, self.first_visits
        arrays = SweepArrays(self.cells, self.discarded, summary, self.episode_statistics, scratch)
        drift_arrays = DriftArrays(
            stored["cells"], stored["discarded"], self.drift_window, summary, self.totals, scratch
        )
        points = []
        for sequence, steps in batches.items():
            self._record_reward_range(steps)
            check_drift(drift_arrays, steps, undo_log)
            if summary[task_statistics.REGIME_INDEX]:
                undo_log.save_rows("discarded", rows=find_affected_rows([steps], scratch, False)[0])
            return_sum = sweep_batch(self.config, steps, arrays)
            points.append(HistoryPoint(sequence, steps.started_episode_count, return_sum))
        return points

    def _record_reward_range(self, steps: BatchArrays) -> None:
        summary = self.summary
        if not self.totals[totals.STEPS]:
            summary[MIN_REWARD], summary[MAX_REWARD] = np.inf, -np.inf
        summary[MIN_REWARD] = steps.rewards.min(initial=summary[MIN_REWARD])
        summary[MAX_REWARD] = steps.rewards.max(initial=summary[MAX_REWARD])
        min_duration = steps.durations.min() if len(steps.durations) else 1
        summary[MAX_DISCOUNT] = max(summary[MAX_DISCOUNT], self.config.gamma**min_duration)
