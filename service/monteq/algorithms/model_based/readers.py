"""Reads of `empirical_model`: policies come from the plans, and values are solved on demand."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.model_based.exploration import compute_behavior_policy
from monteq.algorithms.model_based.layout import PlannerState
from monteq.algorithms.model_based.posterior import compute_visits_and_weights
from monteq.algorithms.model_based.safe_improvement import compute_greedy_preferences
from monteq.algorithms.readers import ValueEstimates
from monteq.core.arrays import Bools, Floats, Ints, ensure_c_array

if TYPE_CHECKING:  # these load SciPy, which would slow start-up
    from monteq.algorithms.model_based.empirical_mdp import EmpiricalMdp
    from monteq.algorithms.model_based.value_tables import ValueTables


class ModelBasedReader:
    def __init__(
        self, algorithm: AuditedAlgorithm, get_planner: Callable[[], PlannerState]
    ) -> None:
        """`get_planner` is called on each read, since an update may reallocate the arrays."""
        self._algorithm, self._get_planner = algorithm, get_planner

    def get_preferences(self, states: Ints) -> Floats:
        if self._algorithm.spec.evaluates:
            return self._tables.q[self._model.local_indices[states]]
        return compute_greedy_preferences(self._get_planner(), _to_int32(states))

    def get_state_visits(self, states: Ints) -> Floats:
        return np.asarray(self._count_visits(states).sum(axis=1))

    def compute_behavior_policy(self, states: Ints, illegal: Bools) -> Floats:
        planner = self._get_planner()
        return compute_behavior_policy(planner, _to_int32(states), ensure_c_array(illegal))

    def compute_action_values(self, states: Ints) -> ValueEstimates:
        indices, tables = self._model.local_indices[states], self._tables
        errors, q = tables.standard_errors[1][indices], tables.q[indices]
        return self._build_estimates(q, errors, self._count_visits(states))

    def compute_state_values(self, states: Ints) -> ValueEstimates:
        indices, tables = self._model.local_indices[states], self._tables
        errors, values = tables.standard_errors[0][indices], tables.values[indices]
        return self._build_estimates(values, errors, self.get_state_visits(states))

    def get_cumulative_weights(self, states: Ints) -> tuple[Floats, Floats]:
        _, weights = compute_visits_and_weights(self._get_planner(), _to_int32(states))
        weights[weights == 0] = np.nan
        return weights, np.log(weights)

    def estimate_headroom(self) -> float:
        from monteq.algorithms.model_based.headroom import estimate_headroom

        return estimate_headroom(self._algorithm, self._get_planner())

    @cached_property
    def _model(self) -> EmpiricalMdp:
        from monteq.algorithms.model_based.empirical_mdp import EmpiricalMdp

        return EmpiricalMdp(self._algorithm, self._get_planner())

    @cached_property
    def _tables(self) -> ValueTables:
        from monteq.algorithms.model_based.value_tables import ValueTables

        return ValueTables(self._model)

    def _count_visits(self, states: Ints) -> Floats:
        return compute_visits_and_weights(self._get_planner(), _to_int32(states))[0]

    def _build_estimates(self, values: Floats, errors: Floats, visits: Floats) -> ValueEstimates:
        errors = np.where(np.isnan(values), np.nan, errors)
        reason = self._tables.reason if (np.isnan(errors) & (visits > 0)).any() else None
        return ValueEstimates(values, errors, visits.astype(np.int64), reason)


def _to_int32(states: Ints) -> Ints:
    """Convert to one array type, so that Numba compiles each loop only once."""
    return ensure_c_array(states.astype(np.int32, copy=False))
