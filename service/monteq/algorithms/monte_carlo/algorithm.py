"""The state of a Monte Carlo learner: a cell for each pair, and in prediction for each state."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.base import SizeLimits, UpdateTransaction
from monteq.algorithms.episodes import BatchArrays
from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.monte_carlo import extremes
from monteq.algorithms.monte_carlo.cells import BASE_CELL_SIZE, EXPONENT, STEP_RATIO, get_estimate
from monteq.algorithms.monte_carlo.config import (
    DOUBLY_ROBUST,
    EVERY_VISIT,
    OFF_POLICY_CONTROL,
    OFF_POLICY_PREDICTION,
    ON_POLICY,
    SweepConfig,
)
from monteq.algorithms.monte_carlo.diagnostics import CoverageDiagnosis, diagnose_coverage
from monteq.algorithms.monte_carlo.readers import MonteCarloReader
from monteq.algorithms.monte_carlo.standard_errors import SummaryStatistics
from monteq.algorithms.monte_carlo.sweep import sweep_batch
from monteq.algorithms.monte_carlo.transaction import SweepTransaction
from monteq.algorithms.monte_carlo.visits import SweepArrays
from monteq.algorithms.undo_log import Patch, UndoLog
from monteq.core.arrays import ensure_c_array
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec

_CELL_SIZES = {
    ON_POLICY: BASE_CELL_SIZE,
    OFF_POLICY_CONTROL: EXPONENT + 1,
    OFF_POLICY_PREDICTION: STEP_RATIO + 1,
}


class MonteCarloAlgorithm(AuditedAlgorithm):
    PER_STATE_ARRAYS = (*AuditedAlgorithm.PER_STATE_ARRAYS, "cells", "first_visits")
    SCRATCH_ARRAYS = ("first_visits",)

    def __init__(self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None) -> None:
        self.config = SweepConfig.from_spec(spec)
        audited = self.config.variant == OFF_POLICY_PREDICTION
        super().__init__(mdp, spec, input_policy, audited)
        shape = len(self.starts), mdp.actions.size + spec.evaluates
        self.pooled_cell = np.zeros(_CELL_SIZES[self.config.variant])
        self.cells = np.zeros((*shape, len(self.pooled_cell)))
        self.first_visits = np.zeros(shape, np.int32)
        self.extremes = np.zeros(extremes.SIZE)
        self._diagnosis: CoverageDiagnosis | None = None

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        cells = self.cells.reshape(-1, len(self.pooled_cell))
        arrays = {"cells": cells, "pooled": self.pooled_cell[None], "extremes": self.extremes[None]}
        return arrays | super().get_stored_arrays()

    def write_patches(self, patches: dict[str, Patch]) -> None:
        super().write_patches(patches)
        self._diagnosis = None

    def begin_update(self, limits: SizeLimits) -> AbstractContextManager[UpdateTransaction]:
        summary_keys = "pooled", "extremes"
        return nullcontext(
            SweepTransaction(self, self._sweep_batches, lambda: self.first_visits, summary_keys)
        )

    def create_reader(self) -> MonteCarloReader:
        summary = SummaryStatistics(self.config, self.pooled_cell, self.extremes, self.totals)
        return MonteCarloReader(self.cells, self.illegal, summary, self._get_diagnosis)

    @classmethod
    def get_warmup_specs(cls) -> list[dict[str, Any]]:
        return [{"algorithm": "mc_epsilon_greedy", "epsilon_decay": 1}]

    def _get_diagnosis(self) -> CoverageDiagnosis:
        """Cache the diagnosis until the state changes, since it reads every visited state."""
        if self._diagnosis is None:
            self._diagnosis = diagnose_coverage(self, self.cells, self.pooled_cell)
        return self._diagnosis

    def _sweep_batches(self, batches: dict[int, BatchArrays], _: UndoLog) -> list[HistoryPoint]:
        max_episode_length, points = 0, []
        if self.config.visit_mode == EVERY_VISIT or self.config.estimator == DOUBLY_ROBUST:
            lengths = (np.diff(steps.offsets).max() for steps in batches.values())
            max_episode_length = max(lengths, default=0)
        arrays = SweepArrays(
            self.cells,
            self.pooled_cell,
            self.extremes,
            self.episode_statistics,
            ensure_c_array(self.given_probabilities),
            self.first_visits,
            is_reset=np.zeros((0, 0), bool),
            pending_residuals=np.zeros((max_episode_length, 2, 3)),
            control_variates=np.zeros((max_episode_length, 2)),
            masked_policy=np.zeros(self.mdp.actions.size),
        )
        for sequence, steps in batches.items():
            if self.config.resets_each_batch:
                arrays = arrays._replace(is_reset=np.zeros(self.first_visits.shape, bool))
            return_sum = sweep_batch(self.config, steps, arrays)
            value = get_estimate(self.pooled_cell)
            points.append(HistoryPoint(sequence, steps.started_episode_count, return_sum, value))
        return points
