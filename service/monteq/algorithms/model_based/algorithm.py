"""The state of an `empirical_model` learner, and its update on a schedule set by the log alone.

Every batch is counted, and both plans are backed up from its states. When the log has grown by a
few percent, the hyperparameters are refitted. Less often, policy iteration solves the greedy plan
exactly, and its value is recorded for the learning curve. Both intervals grow with the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from monteq.algorithms import totals
from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.base import SizeLimits, UpdateTransaction
from monteq.algorithms.episodes import BatchArrays, deduplicate_indices
from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.model_based import constants, hyperparameters, layout, probability_prior
from monteq.algorithms.model_based.counts import TransitionStatistics, count_steps
from monteq.algorithms.model_based.drift_detection import check_drift
from monteq.algorithms.model_based.layout import GREEDY_ACTION, PlannerSettings, PlannerState
from monteq.algorithms.model_based.planner import find_nonterminating_states, propagate_backups
from monteq.algorithms.model_based.readers import ModelBasedReader
from monteq.algorithms.undo_log import Patch, UndoLog
from monteq.core.arrays import Ints, ensure_c_array
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.spaces import Labels
from monteq.schemas.learners import LearnerSpec


class ModelBasedAlgorithm(AuditedAlgorithm):
    SCRATCH_ARRAYS = "index_scratch", "flag_scratch"
    PER_STATE_ARRAYS = (*AuditedAlgorithm.PER_STATE_ARRAYS, "plan", *SCRATCH_ARRAYS)
    HAS_EXPENSIVE_VALUES = True

    def __init__(self, mdp: Mdp, spec: LearnerSpec, input_policy: FixedPolicy | None) -> None:
        super().__init__(mdp, spec, input_policy, audited=True)
        row_count = len(self.starts)
        self.counts = TransitionStatistics(row_count, mdp.actions.size)
        self.plan = np.zeros((row_count, layout.PLAN_COLUMN_COUNT))
        self.priors = np.zeros(layout.PRIORS_SIZE)
        self.priors[[layout.RETURN_SCALE, layout.HORIZON]] = 1
        self.probability_prior = np.zeros(len(probability_prior.PROBABILITY_GRID))
        self.posterior_table = probability_prior.build_posterior_table(self.probability_prior)
        self.index_scratch = np.zeros(row_count, np.int32)
        self.flag_scratch = np.zeros(row_count, np.int32)
        role = layout.INITIAL_POLICY if spec.initial_policy else layout.NO_INPUT_POLICY
        self._settings = PlannerSettings(
            gamma=spec.discount,
            half_life=float(spec.half_life_steps or 0),
            average_reward=spec.average_reward,
            input_policy_role=layout.BASELINE if spec.baseline else role,
            has_ordered_actions=not isinstance(mdp.actions, Labels),
        )

    def get_planner_state(self) -> PlannerState:
        return PlannerState(
            self._settings,
            self.counts.arrays,
            self.counts.size,
            self.plan,
            self.priors,
            self.posterior_table,
            self.illegal,
            ensure_c_array(self.given_probabilities),
            self.totals,
        )

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.counts.nbytes

    def get_stored_arrays(self) -> dict[str, NDArray[Any]]:
        arrays = super().get_stored_arrays() | self.counts.get_stored_arrays()
        priors = {"priors": self.priors[None], "chances": self.probability_prior[None]}
        return arrays | {"plan": self.plan} | priors

    def write_patches(self, patches: dict[str, Patch]) -> None:
        if "counts" in patches:
            self.counts.write_rows(*patches.pop("counts"))
        old_prior = self.probability_prior.copy()
        super().write_patches(patches)
        if (self.probability_prior != old_prior).any():  # eagerly: `act` must not wait for the JIT
            self.posterior_table = probability_prior.build_posterior_table(self.probability_prior)

    def allocate_state_rows(self, start: int, labels: list[str]) -> None:
        super().allocate_state_rows(start, labels)
        self.counts.reserve_states(len(self.starts))

    def plan_from_counts(self) -> None:
        """Compute the plans and priors in place, if there are counts that were never planned on."""
        if self.counts.size and not self.priors[layout.LAST_HYPERPARAMETER_STEP]:
            self.priors[layout.REWEIGHTING_DISABLED] = 1
            self.priors[layout.LAST_DRIFT_CHECK_STEP] = self.totals[totals.STEPS]
            ModelUpdate(self, self.counts.size).rebuild_plans(run_policy_iteration=True)

    @contextmanager
    def begin_update(self, limits: SizeLimits) -> Iterator[UpdateTransaction]:
        update = ModelUpdate(self, limits.transitions)
        try:
            yield update
        finally:
            update.rollback()

    def create_reader(self) -> ModelBasedReader:
        return ModelBasedReader(self, self.get_planner_state)

    @classmethod
    def get_warmup_specs(cls) -> list[dict[str, Any]]:
        return [{"algorithm": "empirical_model", "gamma": gamma} for gamma in (0.5, 1.0)]

    def copy(self) -> Self:
        duplicate = super().copy()
        duplicate.counts = self.counts.copy()
        return duplicate


class ModelUpdate:
    """An update transaction. It writes in place, and keeps an undo log for `rollback`."""

    def __init__(self, algorithm: ModelBasedAlgorithm, max_transitions: int) -> None:
        self._algorithm, self._max_transitions = algorithm, max_transitions
        self._initial_transition_count = algorithm.counts.size
        self._undo_log = UndoLog(algorithm.get_stored_arrays)
        self._audited_batches: list[BatchArrays] = []
        self._history_points: list[HistoryPoint] = []
        self._latest_estimate: tuple[float, ...] = (
            algorithm.history[-1][3:] if algorithm.history else ()
        )
        self._undo_log.save_rows("totals", "priors", "chances")

    def add_batch(self, sequence: int, batch: Batch) -> None:
        steps = BatchArrays.from_batch(batch)
        algorithm, counts = self._algorithm, self._algorithm.counts
        step_rows = counts.assign_rows(steps, algorithm.spec.bootstraps, self._max_transitions)
        planner, scratch = algorithm.get_planner_state(), algorithm.index_scratch
        rows = deduplicate_indices(step_rows, np.empty(counts.size, np.int32))
        states = deduplicate_indices(steps.states, scratch)[::-1].astype(np.int32)
        has_masks = len(steps.legal_offsets) > 0
        self._undo_log.save_rows("counts", "recent", "times", "ages", "reweighted", rows=rows)
        self._undo_log.save_rows("starts", *(["illegal"] if has_masks else []), rows=states)
        return_sum = count_steps(planner, algorithm.episode_statistics, steps, step_rows, scratch)
        if algorithm.spec.evaluates or has_masks:
            self._audited_batches.append(steps)

        max_abs_reward = np.abs(counts.arrays.counts[rows, layout.REWARD_MEAN]).max()
        self._update_plans(states, len(step_rows), max_abs_reward)
        if check_drift(algorithm, self._undo_log, steps.is_unordered):
            self.rebuild_plans(run_policy_iteration=False)
        self._history_points.append(
            HistoryPoint(sequence, steps.started_episode_count, return_sum, *self._latest_estimate)
        )

    def finalize_update(self) -> tuple[dict[str, Patch], list[HistoryPoint]]:
        patches = self._undo_log.compute_patches()
        patches |= self._algorithm.compute_audit_patches(self._audited_batches)
        return patches, self._history_points

    def rollback(self) -> None:
        self._algorithm.write_patches(self._undo_log.get_original_rows())
        self._algorithm.counts.truncate(self._initial_transition_count)

    def _update_plans(self, states: Ints, batch_steps: int, max_abs_reward: float) -> None:
        """Run backups from a batch's `states`, or rebuild the plans if that is due."""
        algorithm = self._algorithm
        total_steps, size = algorithm.totals[totals.STEPS], algorithm.counts.size
        base_interval = constants.REFIT_GROWTH * total_steps
        interval = max(base_interval, size**2 / constants.LARGE_MODEL_TRANSITIONS)
        is_rescaled = max_abs_reward > 2 * algorithm.priors[layout.MAX_ABS_REWARD]
        if is_rescaled or self._is_due(layout.LAST_HYPERPARAMETER_STEP, interval):
            interval = max(constants.POLICY_ITERATION_GROWTH * total_steps, 2 * size, interval)
            is_due = self._is_due(layout.LAST_POLICY_ITERATION_STEP, interval)
            self.rebuild_plans(run_policy_iteration=is_rescaled or is_due)
            return
        budget = min(constants.SWEEPS * batch_steps, size, constants.LARGE_MODEL_TRANSITIONS)
        budget += int(constants.SMALL_MODEL_TRANSITIONS * min(batch_steps / base_interval, 1))
        if self._run_greedy_backups(states, budget):
            self.rebuild_plans(run_policy_iteration=True)
        elif not algorithm.spec.evaluates:
            self._run_backups(layout.OPTIMISTIC, states, budget)

    def rebuild_plans(self, run_policy_iteration: bool) -> None:
        """Back up every visited state and refit the hyperparameters."""
        algorithm, priors, spec = self._algorithm, self._algorithm.priors, self._algorithm.spec
        states, total_steps = algorithm.counts.list_visited_states(), algorithm.totals[totals.STEPS]
        sweep_cost = 2 * algorithm.counts.size + algorithm.mdp.actions.size * len(states)
        budget = constants.SWEEPS * min(sweep_cost, constants.LARGE_MODEL_TRANSITIONS // 2)
        budget = max(budget, constants.SMALL_MODEL_TRANSITIONS)
        self._undo_log.save_rows("plan", rows=states)
        if not priors[layout.LAST_HYPERPARAMETER_STEP]:  # the first plans need initial priors
            self._run_backups(layout.GREEDY, states, budget)
            self._update_hyperparameters(states)
        has_cycle = self._run_greedy_backups(states, budget)
        # Every backup uses the reward rate, and only policy iteration updates it.
        is_small = algorithm.counts.size <= constants.SMALL_MODEL_TRANSITIONS
        needs_rate = spec.average_reward and is_small
        if (run_policy_iteration or has_cycle or needs_rate) and not spec.evaluates:
            self._solve_greedy_plan(update_estimate=run_policy_iteration)
        self._update_hyperparameters(states)
        if not spec.evaluates:
            self._run_backups(layout.OPTIMISTIC, states, budget)
        priors[layout.LAST_HYPERPARAMETER_STEP] = total_steps

    def _is_due(self, last_step_index: int, interval: float) -> bool:
        """Check if `interval` steps have passed, or the log has doubled, since a task last ran."""
        last_step = self._algorithm.priors[last_step_index]
        return bool(self._algorithm.totals[totals.STEPS] - last_step >= min(interval, last_step))

    def _run_backups(self, plan: int, states: Ints, budget: int) -> Patch:
        planner, flags = self._algorithm.get_planner_state(), self._algorithm.flag_scratch
        original = Patch(*propagate_backups(planner, plan, states, budget, flags))
        self._undo_log.add_original_rows("plan", original)
        return original

    def _run_greedy_backups(self, states: Ints, budget: int) -> bool:
        """Return whether a changed action never terminates, which takes policy iteration to check.

        A model too large for that keeps the previous action until the next scheduled run.
        """
        algorithm, plan = self._algorithm, self._algorithm.plan
        states, original_rows = self._run_backups(layout.GREEDY, states, budget)
        if algorithm.spec.discount <= constants.MAX_PLANNING_GAMMA or algorithm.spec.average_reward:
            return False
        old_actions = original_rows[:, GREEDY_ACTION]
        is_changed = (old_actions != plan[states, GREEDY_ACTION]) & (old_actions > 0)
        if not is_changed.any() or algorithm.priors[layout.EXTRA_DISCOUNT]:
            return False
        if algorithm.totals[totals.TRUNCATED] == algorithm.totals[totals.EPISODES]:
            next_states = algorithm.counts.get_stored_arrays()["counts"][:, layout.NEXT_STATE]
            if not (next_states == layout.TERMINAL_STATE).any():
                return False
        states, old_actions = states[is_changed], old_actions[is_changed]
        planner = algorithm.get_planner_state()
        is_nonterminating = find_nonterminating_states(planner, states, algorithm.flag_scratch)
        if algorithm.counts.size <= constants.SMALL_MODEL_TRANSITIONS:
            return bool(is_nonterminating.any())
        plan[states[is_nonterminating], GREEDY_ACTION] = old_actions[is_nonterminating]
        return False

    def _update_hyperparameters(self, states: Ints) -> None:
        algorithm, planner = self._algorithm, self._algorithm.get_planner_state()
        unvisited_fraction = 1.0 if algorithm.mdp.open else 1 - len(states) / algorithm.states.size
        if algorithm.mdp.binned_axes:  # most combinations of bins are unreachable
            unvisited_fraction = 0.0
        hyperparameters.estimate_hyperparameters(planner, states, unvisited_fraction)
        if (histogram := probability_prior.count_outcome_frequencies(planner, states)).any():
            prior = algorithm.probability_prior
            probability_prior.refit_prior(prior, histogram, probability_prior.compute_likelihoods())
            algorithm.posterior_table = probability_prior.build_posterior_table(prior)

    def _solve_greedy_plan(self, update_estimate: bool) -> None:
        from monteq.algorithms.model_based.empirical_mdp import solve_greedy_plan  # loads SciPy

        algorithm = self._algorithm
        solve_greedy_plan(algorithm, algorithm.get_planner_state())
        if update_estimate:
            algorithm.priors[layout.LAST_POLICY_ITERATION_STEP] = algorithm.totals[totals.STEPS]
            starts = algorithm.starts
            value = starts @ algorithm.plan[:, layout.GREEDY] / max(starts.sum(), 1)
            rate = algorithm.priors[layout.REWARD_RATE]
            self._latest_estimate = (float(rate if algorithm.spec.average_reward else value),)
