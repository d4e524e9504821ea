"""Whether the log of `off_policy_prediction` covers its target policy, and in which cells."""

from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.masks import mask_policy
from monteq.algorithms.monte_carlo.cells import RATIO_COUNT, STEP_RATIO
from monteq.algorithms.monte_carlo.standard_errors import get_ratio_statistics
from monteq.core.arrays import Bools, Floats, Ints
from monteq.statistics.importance_ratios import MIN_VARIANCE_SAMPLE_SIZE
from monteq.statistics.log_diagnostics import ActionCoverage

_MAX_RATIO_Z_SCORE = 2  # standard errors between the mean importance ratio and 1


class CoverageDiagnosis(NamedTuple):
    coverage: float = 1.0
    reason: str | None = None  # why the target's value is not reported
    # If the reason is missing coverage: the states with unsupported actions, and the start states.
    affected_states: Ints | None = None

    def find_reliable_cells(self, states: Ints, cells: Floats) -> Bools:
        """Return which `cells` of `states` have importance ratios that show no missing weight."""
        if self.affected_states is None:
            return np.full(cells.shape[:-1], self.reason is None)
        ratios, is_unaffected = get_ratio_statistics(cells), ~np.isin(states, self.affected_states)
        is_unbiased = ratios.supports_standard_error() & (ratios.z_score <= _MAX_RATIO_Z_SCORE)
        return ratios.is_nearly_on_policy | (is_unbiased.T & is_unaffected).T


def diagnose_coverage(
    algorithm: AuditedAlgorithm, cells: Floats, pooled_cell: Floats
) -> CoverageDiagnosis:
    if not algorithm.is_audited:
        return CoverageDiagnosis()
    visited = np.flatnonzero(cells[: algorithm.states.size, -1, RATIO_COUNT])
    if not len(visited):
        return CoverageDiagnosis()
    ratios = get_ratio_statistics(pooled_cell)
    target = mask_policy(algorithm.given_probabilities[visited], algorithm.illegal[visited, :-1])
    coverage = ActionCoverage(
        cells[visited, :-1, RATIO_COUNT], target, cells[visited, :-1, STEP_RATIO]
    )
    diagnosis = CoverageDiagnosis(
        1 - coverage.unsupported_fraction, algorithm.diagnose_logged_probabilities()
    )
    if diagnosis.reason or ratios.episode_count < MIN_VARIANCE_SAMPLE_SIZE:
        return diagnosis
    # A rarely legal action loses much less weight than its target probability suggests.
    if algorithm.has_varying_masks(visited).any() and ratios.z_score <= _MAX_RATIO_Z_SCORE:
        return diagnosis
    mean_episode_length = algorithm.totals[totals.STEPS] / ratios.episode_count
    if not coverage.has_significant_gap(ratios, mean_episode_length):
        return diagnosis
    is_affected = (coverage.unsupported_probability > 0) | (algorithm.starts[visited] > 0)
    return diagnosis._replace(
        reason=f"the target policy takes actions that the log never shows: the mean weight is "
        f"{ratios.mean:.3g} where it should be 1. Log with a policy that covers the target",
        affected_states=visited[is_affected],
    )
