"""A `fitted_q` learner's policy and values by state index, where the states can be listed."""

import numpy as np

from monteq.algorithms.fitted_q import transitions as columns
from monteq.algorithms.network_snapshot import NetworkSnapshot, StateArrays
from monteq.algorithms.policies import NO_ACTION
from monteq.algorithms.readers import ValueEstimates
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.spaces import Labels, Range, Space, get_axes
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.reads import PolicyKind

REASON_NETWORK_VALUES = (
    "these are a network's predictions, which have no standard error: `evaluation` has the "
    "policy's measured value"
)


class NetworkTables:
    """The counterpart of `TabularPolicy`. Visits are counted among the replay buffer's `rows`."""

    def __init__(self, snapshot: NetworkSnapshot, spec: LearnerSpec, rows: Floats) -> None:
        self.mdp, self.spec, self.version = snapshot.mdp, spec, snapshot.version
        self.states, self.reader, self._snapshot = self.mdp.states, self, snapshot
        rows = rows[rows[:, columns.ACTION] != columns.NO_ACTION]
        states = _index_coordinates(self.states, rows[:, columns.FIRST_COORDINATE :])
        actions = rows[:, columns.ACTION].astype(np.int64)
        self.start_states = states[rows[:, columns.IS_START] > 0]
        self._sorted_cells = np.sort(states * self.mdp.actions.size + actions)

    @property
    def nbytes(self) -> int:
        return int(self._sorted_cells.nbytes + self.start_states.nbytes)

    def get_illegal_mask(self, states: Ints) -> Bools:
        return self.mdp.illegal[states]

    def get_input_policy_rows(self, states: Ints) -> Floats:
        if (baseline := self._snapshot.baseline) is None:
            return np.zeros((len(states), self.mdp.actions.size))
        return StateArrays.from_indices(self.mdp, states).compute_policy(baseline)

    def get_greedy_actions(self, states: Ints, illegal: Bools) -> Ints:
        arrays = StateArrays.from_indices(self.mdp, states)._replace(illegal=illegal)
        return self._snapshot.select_served_actions(arrays)

    def compute_probabilities(
        self, states: Ints, illegal: Bools, kind: PolicyKind, epsilon: float | None
    ) -> Floats:
        arrays = StateArrays.from_indices(self.mdp, states)._replace(illegal=illegal)
        return self._snapshot.compute_policy_rows(arrays, kind, epsilon)

    def get_state_visits(self, states: Ints) -> Floats:
        return self._count_cells(states, np.array([0, self.mdp.actions.size]))[:, 0].astype(float)

    def compute_action_values(self, states: Ints) -> ValueEstimates:
        q = StateArrays.from_indices(self.mdp, states).compute_q(self._snapshot.q_network)
        q[self.mdp.terminal[states]] = np.nan
        visits = self._count_cells(states, np.arange(self.mdp.actions.size + 1))
        return ValueEstimates(q, np.full_like(q, np.nan), visits, REASON_NETWORK_VALUES)

    def compute_state_values(self, states: Ints) -> ValueEstimates:
        q, errors, visits, reason = self.compute_action_values(states)
        greedy = self.get_greedy_actions(states, self.get_illegal_mask(states))
        values = np.where(greedy == NO_ACTION, np.nan, q[np.arange(len(q)), greedy])
        values[self.mdp.terminal[states]] = 0
        return ValueEstimates(values, errors[:, 0], visits.sum(axis=1), reason)

    @np.errstate(divide="ignore")
    def get_cumulative_weights(self, states: Ints) -> tuple[Floats, Floats]:
        weights = self._count_cells(states, np.arange(self.mdp.actions.size + 1)).astype(float)
        return weights, np.log(weights)

    def _count_cells(self, states: Ints, action_bounds: Ints) -> Ints:
        """Count each state's visits with an action between consecutive `action_bounds`."""
        bounds = states.astype(np.int64)[:, None] * self.mdp.actions.size + action_bounds
        return np.asarray(np.diff(self._sorted_cells.searchsorted(bounds)))


def _index_coordinates(space: Space, coordinates: Floats) -> Ints:
    axes = [Range(axis.size) if isinstance(axis, Labels) else axis for axis in get_axes(space)]
    indices = [
        axis.encode_numbers(column) for axis, column in zip(axes, coordinates.T, strict=True)
    ]
    return np.asarray(np.ravel_multi_index(indices, [axis.size for axis in axes]))
