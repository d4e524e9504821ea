"""The regression targets of one round: λ-returns, and advantages of alternative actions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.dynamics import DynamicsModel
from monteq.algorithms.fitted_q.q_function import QFunction, Targets
from monteq.algorithms.fitted_q.returns import compute_lambda_returns
from monteq.algorithms.fitted_q.trainable_network import CHUNK_ROWS
from monteq.algorithms.fitted_q.transitions import unpack_masks
from monteq.core.arrays import Floats, Ints

_ERROR_SAMPLE_ROWS = 1024
_START_SAMPLE_ROWS = 128


class _RowValues(NamedTuple):
    values: Floats  # of the greedy policy
    maskless_values: Floats  # the same, by the estimator that `_predict_maskless_values` uses
    taken_q: Floats
    greedy_actions: Ints


@dataclass
class TargetBuilder:
    data: Dataset
    q_function: QFunction
    trace_decay: float

    def __post_init__(self) -> None:
        self._has_masks = bool(self.data.masks.any())
        self._action_count = len(self.q_function.basis)

    def build_targets(
        self, step_count: int, model: DynamicsModel, model_weight: float
    ) -> tuple[Ints, Targets]:
        """Return about `step_count` sampled steps and their targets."""
        data = self.data
        rows, is_complete, positions = data.sample_blocks(step_count, self.trace_decay)
        current = self._evaluate_rows(rows)
        traces, controls = np.where(is_complete, self.trace_decay, 0.0), current.values
        if self.trace_decay < 1:
            traces, controls = (
                traces * (current.greedy_actions == data.actions[rows]),
                current.taken_q,
            )
        rewards, discounts = data.rewards[rows], data.discounts[rows]
        returns = compute_lambda_returns(
            rewards, discounts, current.values, controls, traces, *data.return_bounds
        )[positions]
        steps, state_values = rows[positions], current.values[positions]
        values = np.column_stack([returns, np.zeros(len(steps)), state_values])
        weights = np.tile([1.0, 0.0, self._has_masks], (len(steps), 1))
        actions = np.column_stack([data.actions[steps]] * 2)
        if model_weight:
            actions[:, 1] = self._draw_alternatives(steps, current.greedy_actions[positions])
            effects, effect_weights = model.predict_effects(data, steps, actions[:, 1])
            has_next = data.has_next[steps]
            next_values = current.maskless_values[positions + has_next]
            other_values = self._predict_maskless_values(steps + has_next, effects.feature_changes)
            advantages = effects.rewards + data.discounts[steps] * (other_values - next_values)
            values[:, 1] = has_next * advantages
            weights[:, 1] = model_weight * effect_weights * has_next
        if self.trace_decay < 1 and data.discounts.any():
            start_values = self._evaluate_rows(data.sample_starts(_START_SAMPLE_ROWS)).values
            weights *= _compute_outlier_weights(state_values, start_values, returns)[:, None]
        return steps, Targets(data.features[steps], actions, values, weights)

    def compute_model_weight(self, model: DynamicsModel) -> float:
        """Weight the counterfactual targets by how well the model predicts one-step targets.

        The weight is 0 if the model is much worse than the Q-network. It also fades as the steps
        grow, unless the model is far better, so that its bias does not persist on noisy tasks.
        """
        data = self.data
        rows = data.sample_rows(np.flatnonzero(data.has_next), _ERROR_SAMPLE_ROWS)
        actual = data.rewards[rows] + data.discounts[rows] * self._predict_maskless_values(rows + 1)
        outcomes = model.predict_outcomes(data, rows)
        predicted = outcomes.rewards + data.discounts[rows] * self._predict_maskless_values(
            rows, outcomes.feature_changes
        )
        q_error = np.square(actual - self._evaluate_rows(rows).taken_q).sum()
        if not q_error > 0:
            return 0.0
        ratio = np.square(actual - predicted).sum() / q_error
        fading = 1 + data.effective_step_count * min(ratio, 1) / hp.MODEL_FADE_STEPS
        weight = np.interp(ratio, hp.MODEL_ERROR_RATIOS, (hp.COUNTERFACTUAL_WEIGHT, 0)) / fading
        return float(weight)

    def center_values(self) -> float:
        """Shift Q so that a typical state has value 0, and return the change of the reward rate.

        This is relative value iteration. If episodes terminate, the start states are the typical
        ones, since a new episode follows. A round's drift of the values is the error of the rate,
        summed over the duration that a λ-return spans.
        """
        data = self.data
        rows = data.sample_rows(data.steps, CHUNK_ROWS)
        current = self._evaluate_rows(rows)
        drift = float(np.median(current.values))
        if data.is_terminal.any():
            drift = float(self._evaluate_rows(data.sample_starts(CHUNK_ROWS)).values.mean())
        self.q_function.offset -= drift
        # The greedy policy's mean duration, shrunk towards the log's in case it is rarely logged.
        is_greedy = current.greedy_actions == data.actions[rows]
        weights = is_greedy + hp.OFF_POLICY_DURATION_WEIGHT
        duration = np.average(data.durations[rows], weights=weights)
        traces = self.trace_decay * (is_greedy | (self.trace_decay == 1))
        duration /= 1 - (traces * data.discounts[rows]).mean()
        return float(hp.REWARD_RATE_STEP_SIZE * drift / duration) if duration else 0.0

    def _evaluate_rows(self, rows: Ints) -> _RowValues:
        chunks = [
            self._evaluate_chunk(rows[start : start + CHUNK_ROWS])
            for start in range(0, len(rows), CHUNK_ROWS)
        ]
        return _RowValues(*map(np.concatenate, zip(*chunks, strict=True)))

    def _evaluate_chunk(self, rows: Ints) -> _RowValues:
        data, positions = self.data, np.arange(len(rows))
        q, state_values = self.q_function.predict(data.features[rows])
        actions = data.actions[rows]
        taken_q = q[positions, actions]
        if self._has_masks:
            q[unpack_masks(data.masks[rows], self._action_count)] = -np.inf
        greedy = q.argmax(axis=1)
        values = maskless_values = q[positions, greedy]
        if self._has_masks:
            maskless_values = state_values
            if data.has_logged_masks:  # which a final state lacks
                values = np.where(data.is_step[rows], values, state_values)
        return _RowValues(values, maskless_values, taken_q, greedy)

    def _predict_maskless_values(self, rows: Ints, changes: Floats | None = None) -> Floats:
        """Return the values of the states of `rows` plus `changes`, whose masks are unknown."""
        features = self.data.features[rows]
        if changes is not None:
            features += changes
        chunks = []
        for start in range(0, len(rows), CHUNK_ROWS):
            q, state_values = self.q_function.predict(features[start : start + CHUNK_ROWS])
            chunks.append(state_values if self._has_masks else q.max(axis=1))
        return np.concatenate(chunks)

    def _draw_alternatives(self, steps: Ints, greedy_actions: Ints) -> Ints:
        """Draw another allowed action for each step, or the logged one if there is none."""
        data, action_count, radius = self.data, self._action_count, hp.NEIGHBOR_ACTIONS
        logged, count = data.actions[steps], len(steps)
        alternatives = (logged + data.random.integers(1, action_count, count)) % action_count
        if action_count > 2 * radius:
            neighbors = greedy_actions + data.random.integers(-radius, radius + 1, count)
            is_near = data.random.random(count) < 0.5
            alternatives = np.where(is_near, np.clip(neighbors, 0, action_count - 1), alternatives)
        for start in range(0, count * self._has_masks, CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            is_excluded = unpack_masks(data.masks[steps[chunk]], action_count)
            priorities, positions = data.random.random(is_excluded.shape), range(len(is_excluded))
            priorities[positions, alternatives[chunk]] = 1
            priorities[is_excluded] = -2
            priorities[positions, logged[chunk]] = -1
            alternatives[chunk] = priorities.argmax(axis=1)
        return alternatives


def _compute_outlier_weights(state_values: Floats, start_values: Floats, returns: Floats) -> Floats:
    """Downweight states whose values are far below the median and the start states.

    A good policy avoids them, and their large errors would dominate the loss. A weight depends only
    on the state, so it does not bias the state's targets.
    """
    median, upper = np.quantile(state_values, [0.5, 0.9])
    pivot = min(median, np.quantile(start_values, hp.START_VALUE_QUANTILE))
    spread = max(upper - pivot, 1.5 * np.median(np.abs(returns - state_values)))
    if not spread > 0:
        return np.ones(len(returns))
    distances = np.clip((pivot - state_values) / (hp.OUTLIER_SPREADS * spread), 0, 1e3)
    weights: Floats = 1 / (1 + distances**2)
    return weights / weights.mean()
