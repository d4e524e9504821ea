"""One-time conversion of stored learner state to the current format, run at startup.

To change the stored arrays, increment `schema.STATE_FORMAT` and append a step to
`MIGRATION_STEPS`. A step works on plain arrays and spells out the column indices of its own two
formats, so that later changes to the algorithms cannot alter it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import numpy as np
import structlog

from monteq.algorithms.base import Algorithm
from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.model_based.algorithm import ModelBasedAlgorithm
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.undo_log import Delta, Patch
from monteq.core.arrays import Floats
from monteq.errors import NotFound
from monteq.services import learners
from monteq.services.context import AppContext
from monteq.services.learners import Learner
from monteq.storage import checkpoints, cursors, leases
from monteq.storage.database import Database, retry_while_locked
from monteq.storage.schema import STATE_FORMAT

MAX_ATTEMPTS = 3  # unfinished ones, after which the next start skips the learner
_LEASE_POLL_SECONDS = 0.05
_IMPUTED_RANGE_Z_SCORE = 10  # an unrecorded minimum or maximum, in standard deviations

logger = structlog.get_logger()


class StoredState:
    """A learner's stored state as sparse arrays, independent of any `Algorithm` class."""

    def __init__(self, deltas: Iterable[tuple[int, Delta]]) -> None:
        self.version = 0
        self.labels: list[str] = []
        self.points: list[HistoryPoint] = []
        self.patches: dict[str, list[Patch]] = defaultdict(list)  # by array name, oldest first
        for version, delta in deltas:
            self.version = version
            self.labels += delta.labels
            self.points += delta.points
            for name, patch in delta.patches.items():
                if len(patch.ids):  # format 1 has empty patches of arrays that no longer exist
                    self.patches[name].append(patch)

    def merge_patches(self, name: str) -> Patch:
        """Return the latest contents of the array's written rows, by id. Edits to them persist."""
        ids, rows = map(np.concatenate, zip(*self.patches[name], strict=True))
        unique_ids, indices_from_end = np.unique(ids[::-1], return_index=True)
        self.patches[name] = [Patch(unique_ids, rows[len(ids) - 1 - indices_from_end])]
        return self.patches[name][0]

    def get_single_row(self, name: str, width: int) -> Floats:
        """Return the row of a one-row array, zeros if it was never written. Edits to it persist."""
        self.patches.setdefault(name, [Patch(np.zeros(1, np.int64), np.zeros((1, width)))])
        row: Floats = self.merge_patches(name).rows[0]
        return row


@np.errstate(all="ignore")
def _migrate_format_1(state: StoredState, learner: Learner) -> None:
    """Supply what release 0.1.0 did not store. Any later deltas of the learner are 0.2.0's."""
    totals = state.get_single_row("totals", 12)
    totals[10] = 0  # unused since 0.2.0
    match learner.spec.algorithm:
        case "mc_control":
            if "cells" in state.patches:
                state.patches["cells"] = list(map(_convert_control_cells, state.patches["cells"]))
                _impute_last_state_values(state, learner.mdp.actions.size)
        case "empirical_model":
            if learner.spec.evaluates and "counts" in state.patches:
                _impute_reward_range(state)
        case _:
            _impute_extremes(state.get_single_row("extremes", 12), totals)


def _convert_control_cells(patch: Patch) -> Patch:
    """Convert the narrower Monte Carlo cells of 0.1.0's `mc_control` to 13-column Q(λ) cells."""
    if patch.rows.shape[1] == 13:
        return patch
    q, weight, visits, episodes, tail_discount = patch.rows.T[:5]
    residual_squares, fraction_squares = patch.rows[:, 5], patch.rows[:, 7]
    variance = residual_squares.clip(0) / fraction_squares * episodes / (episodes - 1)
    is_terminal = tail_discount == 0
    cells = np.zeros((len(q), 13))
    cells[:, 0], cells[:, 1], cells[:, 2] = q, weight, visits
    cells[:, 3] = np.where(episodes > 1, variance, 0)
    cells[:, 4] = np.where(is_terminal, -1, -2)  # the outcome: terminal or stochastic
    # The mean reward. It stays missing (inf), because a wrong mean would be detected as drift.
    cells[:, 5] = np.where(is_terminal, q, math.inf)
    cells[:, 6] = visits  # in the current regime
    cells[:, 7] = 1  # the remaining steps
    cells[:, 8] = math.inf  # the state value at the last visit: missing, as 0.2.0 stored it
    cells[visits == 0] = 0
    return Patch(patch.ids, cells)


def _impute_last_state_values(state: StoredState, action_count: int) -> None:
    """Set each missing last state value to the current one: the maximum Q of legal tried pairs."""
    pairs, cells = state.merge_patches("cells")
    q, visits, last_state_values = cells[:, 0], cells[:, 2], cells[:, 8]
    is_candidate = visits > 0
    if "illegal" in state.patches:
        masked_states, masks = state.merge_patches("illegal")
        mask_indices, actions = np.nonzero(masks[:, :action_count])
        is_candidate &= ~np.isin(pairs, masked_states[mask_indices] * action_count + actions)
    states, state_indices = np.unique(pairs // action_count, return_inverse=True)
    state_values = np.full(len(states), -math.inf)
    np.fmax.at(state_values, state_indices[is_candidate], q[is_candidate])
    values = np.where(np.isfinite(state_values[state_indices]), state_values[state_indices], q)
    np.copyto(last_state_values, values, where=last_state_values == math.inf)


def _impute_reward_range(state: StoredState) -> None:
    """Widen the range of the pairs' mean rewards by a multiple of their pooled deviation."""
    reward_range = state.get_single_row("rewards_seen", 3)  # is known, minimum, maximum
    if reward_range[0]:
        return
    pairs, _, counts, rewards, squared_deviations = state.merge_patches("counts").rows.T
    pair_indices = np.unique(pairs, return_inverse=True)[1]
    probabilities = counts / np.bincount(pair_indices, counts)[pair_indices]
    means = np.bincount(pair_indices, probabilities * rewards)
    sum_of_squares = (counts * (rewards - means[pair_indices]) ** 2 + squared_deviations).sum()
    margin = _IMPUTED_RANGE_Z_SCORE * math.sqrt(sum_of_squares / counts.sum())
    reward_range[:] = 1, means.min() - margin, means.max() + margin


def _impute_extremes(extremes: Floats, totals: Floats) -> None:
    """Derive a Monte Carlo learner's `extremes` from the mean and variance of its returns.

    Recorded extremes are kept if they cover at least half of the steps.
    """
    episode_count, step_count, mean, squared_deviations = totals[[0, 1, 5, 6]]
    if 2 * extremes[3] >= step_count:
        return
    deviation = math.sqrt(squared_deviations / max(episode_count, 1))
    margin = _IMPUTED_RANGE_Z_SCORE * deviation
    # Σ d² and Σ |d|³ such that the outlier magnitude, 1.5 Σ |d|³ / Σ d², equals `deviation`.
    extremes[0:2] = squared_deviations, squared_deviations * deviation / 1.5
    extremes[3:5] = step_count, episode_count
    extremes[5:7] = mean - margin, mean + margin  # the minimum and maximum return


def _migrate_control_drift_state(state: StoredState, learner: Learner) -> None:
    """Replace `mc_control`'s control chart and TD error means by the drift test's inputs."""
    if learner.spec.algorithm != "mc_control" or "cells" not in state.patches:
        return
    cells = state.merge_patches("cells").rows
    cells[:, 12] = cells[:, 3]  # the targets' variance stands in for the rewards'
    summary = np.zeros(26)
    summary[:16] = state.get_single_row("summary", 20)[:16]
    summary[8:10] = -math.inf, math.inf  # the range of the rewards is unknown
    summary[[19, 21]] = state.get_single_row("totals", 12)[
        1
    ]  # the window's start, and the last test
    state.patches["summary"] = [Patch(np.zeros(1, np.int64), summary[None])]


# The step at index i converts format i + 1 to format i + 2, in place.
MIGRATION_STEPS: list[Callable[[StoredState, Learner], None]] = [
    _migrate_format_1,
    _migrate_control_drift_state,
]


def migrate_learner_states(context: AppContext) -> None:
    """Store every outdated learner in the current format. Safe in many processes at once.

    A learner that fails keeps its old state, answers 503, and is tried again at the next start.
    """

    def list_outdated_learners() -> Iterable[int]:
        with context.database.connect() as connection:
            return cursors.list_outdated_learners(connection)

    for learner_id in retry_while_locked(list_outdated_learners):
        try:
            with suppress(NotFound):
                while not retry_while_locked(partial(_try_migrate_learner, context, learner_id)):
                    time.sleep(_LEASE_POLL_SECONDS)
        except Exception:
            logger.exception("learner state migration failed", learner_id=learner_id)


def _try_migrate_learner(context: AppContext, learner_id: int) -> bool:
    """Return False if another process interfered, so that the learner must be checked again."""
    database = context.database
    with leases.acquire_lease(database, learner_id) as lease:
        cursor, deltas = checkpoints.read_state(database, learner_id)
        if cursor.state_format >= STATE_FORMAT:
            return True
        if lease is None:
            return False
        # A process that is killed here, for lack of memory say, leaves its attempt counted.
        # Skipping the learner then lets the service start, and the start after that tries again.
        if cursor.migration_attempts >= MAX_ATTEMPTS:
            _adjust_attempts(database, learner_id, -1)
            logger.error(
                "learner state migration skipped",
                learner_id=learner_id,
                reason=f"{cursor.migration_attempts} earlier attempts did not finish",
            )
            return True
        learner = learners.load_learner(context, learner_id)
        _adjust_attempts(database, learner_id, 1)
        try:
            state = StoredState(deltas)
            with lease.keep_alive():
                algorithm = _convert_state(state, cursor.state_format, learner)
            parts = algorithm.iter_snapshot_deltas()
            is_replaced = checkpoints.replace_state(database, cursor, state.version, parts)
        except Exception:
            # The process that won a race deletes old rows and appends deltas in the new format.
            if checkpoints.read_state(database, learner_id)[0].state_format < STATE_FORMAT:
                raise
            return True
        finally:
            _adjust_attempts(database, learner_id, -1)
    if is_replaced:
        logger.info("migrated learner state", learner=learner.spec.name, format=STATE_FORMAT)
    return is_replaced


def _convert_state(state: StoredState, state_format: int, learner: Learner) -> Algorithm:
    for step in MIGRATION_STEPS[state_format - 1 :]:
        step(state, learner)
    algorithm = create_algorithm(learner.mdp, learner.spec, learner.policy)
    patches = {name: state.merge_patches(name) for name in state.patches}
    algorithm.apply_delta(Delta(state.labels, patches, state.points), state.version)
    # Release 0.1.0 stored counts and no plan. Planning needs the current format, so it comes last.
    if isinstance(algorithm, ModelBasedAlgorithm):
        algorithm.plan_from_counts()
    return algorithm


def _adjust_attempts(database: Database, learner_id: int, increment: int) -> None:
    def write() -> None:
        with database.begin_write() as connection:
            cursors.adjust_migration_attempts(connection, learner_id, increment)

    retry_while_locked(write)
