"""Statistics of the log that reveal impossible behavior probabilities and varying action masks.

`audit` has shape (states, actions + 1, 2). Its last column describes the state as a whole.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms import totals
from monteq.algorithms.episodes import BatchArrays, find_affected_rows
from monteq.algorithms.masks import has_mask, hash_mask
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.undo_log import Patch, UndoLog
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.spaces import Space
from monteq.errors import format_value
from monteq.jit import compile_kernel
from monteq.schemas.learners import LearnerSpec
from monteq.statistics.importance_ratios import MIN_VARIANCE_SAMPLE_SIZE
from monteq.statistics.log_diagnostics import find_propensity_violation

# Fields of a state-action pair, summed over its steps. b is the behavior probability.
INVERSE_PROBABILITY_SUM = 0  # Σ 1 / b
VARIANCE_SUM = 1  # Σ (1 − b) / b²
# Fields of a state:
VISITS = 0  # steps with a logged b
MASK_HASH = 1  # `hash_mask` of its legal actions
MULTIPLE_MASKS = -1.0  # replaces the hash once two different masks have been logged


class AuditedAlgorithm(TabularAlgorithm):
    PER_STATE_ARRAYS: tuple[str, ...] = (*TabularAlgorithm.PER_STATE_ARRAYS, "audit")

    def __init__(
        self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None, audited: bool
    ) -> None:
        super().__init__(mdp, spec, input_policy)
        self.is_audited = audited
        self.audit = np.zeros((len(self.starts), mdp.actions.size + 1 if audited else 0, 2))
        self.reward_range = np.zeros(3)  # 1 once a reward is recorded, the minimum, the maximum

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {"audit": self.audit.reshape(-1, 2), "rewards_seen": self.reward_range[None]}
        return super().get_stored_arrays() | arrays

    def compute_audit_patches(self, batches: Collection[BatchArrays]) -> dict[str, Patch]:
        """Return the audit rows that `batches` change, leaving the state unchanged."""
        if not self.is_audited or not batches:
            return {}
        bounds = list(self.reward_range[1:]) if self.reward_range[0] else []
        for steps in batches:
            bounds += steps.rewards.min(), steps.rewards.max()
        range_patch = Patch(np.zeros(1, np.int64), np.array([[1, min(bounds), max(bounds)]]))

        batches = [
            steps for steps in batches if len(steps.probabilities) or len(steps.legal_offsets)
        ]
        if not batches:
            return {"rewards_seen": range_patch}
        undo_log = UndoLog(self.get_stored_arrays)
        scratch = np.empty(self.audit.shape[:2], np.int32)
        undo_log.save_rows("audit", rows=find_affected_rows(batches, scratch, True)[0])
        try:
            for steps in batches:
                accumulate_audit_statistics(steps, steps.states, self.audit)
        finally:
            patches = undo_log.rollback()
        return patches | {"rewards_seen": range_patch}

    def diagnose_logged_probabilities(self) -> str | None:
        """Return why the logged probabilities are impossible. A short log is not tested."""
        if not self.is_audited or self.totals[totals.EPISODES] < MIN_VARIANCE_SAMPLE_SIZE:
            return None
        states = np.flatnonzero(self.audit[:, -1, VISITS])
        return diagnose_probabilities(self.audit[states], states, self.states, self.mdp.actions)

    def has_varying_masks(self, states: Ints) -> Bools:
        if not self.is_audited:
            return np.zeros(len(states), bool)
        return np.asarray(self.audit[states, -1, MASK_HASH] == MULTIPLE_MASKS)


@compile_kernel
def accumulate_audit_statistics(steps: BatchArrays, rows: Ints, audit: Floats) -> None:
    """Add each step t to row `rows[t]` of `audit`."""
    state_column = audit.shape[1] - 1
    for t, probability in enumerate(steps.probabilities):
        if probability > 0:  # NaN where it was not logged
            inverse = 1 / probability
            audit[rows[t], steps.actions[t], INVERSE_PROBABILITY_SUM] += inverse
            audit[rows[t], steps.actions[t], VARIANCE_SUM] += inverse * (inverse - 1)
            audit[rows[t], state_column, VISITS] += 1
    for t in range(len(steps.legal_offsets) - 1):
        if has_mask(steps, t):
            mask_hash, previous_hash = hash_mask(steps, t), audit[rows[t], state_column, MASK_HASH]
            is_same = previous_hash in (0.0, mask_hash)
            audit[rows[t], state_column, MASK_HASH] = mask_hash if is_same else MULTIPLE_MASKS


def diagnose_probabilities(
    audit: Floats, states: Ints, state_space: Space, action_space: Space
) -> str | None:
    """Return why `audit` contradicts the logged probabilities. Its row i describes `states[i]`."""
    pairs = audit[:, :-1]
    violation = find_propensity_violation(
        pairs[..., INVERSE_PROBABILITY_SUM], pairs[..., VARIANCE_SUM], audit[:, -1, VISITS]
    )
    if violation is None:
        return None
    action, location = action_space.decode(np.array([violation.action]))[0], ""
    if violation.state is not None:
        location = f" in state {format_value(state_space.decode(states[[violation.state]])[0])}"
    return (
        f"the logged probabilities are impossible: action {format_value(action)} was taken"
        f"{location} {violation.factor:.3g} times as often as they allow. Log the chance of the "
        "action that was taken, and keep every row"
    )
