"""Decides when a recorder flushes: each batch costs a round trip, but yields a newer policy."""

import math
from collections import Counter

from monteq.client.connection import JsonObject
from monteq.client.tables import Element
from monteq.core import stepping
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerInfo

MAX_BATCH_STEPS = 100_000
# A policy download follows each batch, and must not cost more than the simulation. So a batch has
# at least one step per this many downloaded state-action cells.
CELLS_PER_STEP = 100
# A learner that keeps only the last batch's means needs larger batches than the others.
MIN_BATCHWISE_STEPS = 200
# Visits are counted for this many steps. After that, the growth threshold alone is large enough.
VISIT_TRACKING_STEPS = 20_000
# `fitted_q` refits and selects its policy after a batch, so its batches are smaller: this fraction
# of its steps, and at least MIN_NETWORK_BATCH_STEPS. Until it has EARLY_NETWORK_STEPS steps, each
# segment of the minimum length is sent at once, since one return can reject a challenger.
NETWORK_BATCH_GROWTH = 0.03
MIN_NETWORK_BATCH_STEPS = 50
EARLY_NETWORK_STEPS = 50_000


class BatchScheduler:
    """Flushes when the learner's step or episode count has grown by `POLICY_REFRESH_GROWTH`.

    That applies while the recorder follows the learner's current policy. With a fixed policy an
    early flush gains nothing, so batches have `MAX_BATCH_STEPS` steps.
    """

    def __init__(self, learner: LearnerInfo, mdp: Mdp, batch_steps: int | None) -> None:
        self._learner, self._mdp, self._batch_steps = learner, mdp, batch_steps
        self._downloaded_cells: int | None = None  # None until a policy has been downloaded
        self._visit_counts: Counter[Element] = Counter()
        self._tracked_episodes = self._tracked_steps = 0
        self._episodes_per_revisit = 0
        self._is_network = learner.algorithm == "fitted_q"
        self.sync_totals(learner)

    @property
    def follows_policy(self) -> bool:
        return self._downloaded_cells is not None

    def sync_totals(self, learner: LearnerInfo) -> None:
        self._total_steps, self._total_episodes = learner.steps, learner.episodes
        self._update_thresholds()

    def record_batch(self, episodes: list[JsonObject]) -> None:
        step_count = sum(len(episode["rewards"]) for episode in episodes)
        self._total_steps += step_count
        self._total_episodes += len(episodes)
        can_revisit = not (self._mdp.measured_axes or self._is_network)
        if episodes and can_revisit and self._tracked_steps < VISIT_TRACKING_STEPS:
            self._tracked_steps += step_count
            self._track_visits(episodes)
        self._update_thresholds()

    def record_policy_download(self, state_count: int) -> None:
        self._downloaded_cells = min(state_count, self._total_steps) * self._mdp.actions.size
        self._update_thresholds()

    def should_flush(
        self, episode_count: int, step_count: int, last_segment_steps: int, is_unfinished: bool
    ) -> bool:
        """Test the buffer's size. `is_unfinished`: its last segment's episode is still running."""
        if self._is_network and self.follows_policy and not self._batch_steps:
            is_early = self._total_steps < EARLY_NETWORK_STEPS
            growth_steps = min(NETWORK_BATCH_GROWTH * self._total_steps, MAX_BATCH_STEPS)
            return (is_early and last_segment_steps >= MIN_NETWORK_BATCH_STEPS) or (
                step_count >= max(growth_steps, MIN_NETWORK_BATCH_STEPS)
            )
        if step_count >= self._segment_step_threshold and is_unfinished:
            return True
        if self._batch_steps or not self.follows_policy:
            return step_count >= (self._batch_steps or MAX_BATCH_STEPS)
        if step_count < self._min_batch_steps:
            return False
        has_grown = step_count >= self._step_threshold or episode_count >= self._episode_threshold
        expects_revisit = episode_count >= self._episodes_per_revisit
        return (has_grown and expects_revisit) or step_count >= MAX_BATCH_STEPS

    def get_segment_steps(self, elapsed_steps: int) -> float:
        return min(stepping.compute_max_chunk_steps(self._learner, elapsed_steps), MAX_BATCH_STEPS)

    def _track_visits(self, episodes: list[JsonObject]) -> None:
        """Estimate the number of episodes between visits to the most visited state.

        A newer policy helps only when a state of the last batch is revisited. That takes one
        episode with a fixed start state, and about twenty in a card game.
        """
        self._tracked_episodes += len(episodes)
        self._visit_counts.update(state for episode in episodes for state in episode["states"])
        self._episodes_per_revisit = self._tracked_episodes // max(self._visit_counts.values())

    def _update_thresholds(self) -> None:
        growth_steps = self._step_threshold = min(
            math.ceil(stepping.POLICY_REFRESH_GROWTH * self._total_steps), MAX_BATCH_STEPS
        )
        self._episode_threshold = math.floor(stepping.POLICY_REFRESH_GROWTH * self._total_episodes)
        self.first_segment_steps = max(
            stepping.compute_max_chunk_steps(self._learner, 0), growth_steps
        )
        self._min_batch_steps = (self._downloaded_cells or 0) // CELLS_PER_STEP
        if self._learner.traits.batchwise:
            self._min_batch_steps = max(
                self._min_batch_steps, MIN_BATCHWISE_STEPS, 5 * growth_steps
            )
        self._segment_step_threshold = self._batch_steps or max(growth_steps, self._min_batch_steps)
