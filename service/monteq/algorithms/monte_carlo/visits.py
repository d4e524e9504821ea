"""First-visit, every-visit and initial-visit sampling of an episode's steps."""

from typing import NamedTuple

from monteq.algorithms.episodes import BatchArrays, EpisodeStatistics, as_nonnegative_index
from monteq.algorithms.monte_carlo.cells import Q, add_episode_residual, update_cell
from monteq.algorithms.monte_carlo.config import EVERY_VISIT, INITIAL_VISIT, SweepConfig
from monteq.algorithms.monte_carlo.estimators import WeightedSample
from monteq.algorithms.monte_carlo.extremes import record_residual
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_inline

MIN_TAIL_DISCOUNT = 1e-30  # a smaller discount is flushed to 0: subnormal floats are slow


class SweepArrays(NamedTuple):
    """The arrays of a sweep. In prediction, a state's cell for V follows its cells for Q."""

    cells: Floats  # (states, columns, fields)
    pooled_cell: Floats  # V over all start states
    extremes: Floats
    episode_statistics: EpisodeStatistics
    target_policy: Floats  # (states, actions): π
    # Scratch:
    first_visits: Ints  # (states, columns): the step of the episode's first visit
    is_reset: Bools  # (states, columns): already cleared by this batch
    pending_residuals: Floats  # (first-visit step, Q or V, 3): W_e, R_e, whether it has a sample
    control_variates: Floats  # (steps, 2): Q̂(s, a) and Σ π Q̂(s, ·) before the episode
    masked_policy: Floats  # (actions,): π under one step's mask


class EpisodeContext(NamedTuple):
    start: int
    stop: int
    final_state: int  # negative unless the episode was truncated in a known state
    bootstrap_value: float  # the estimated return after the last step
    tail_discount: float  # 1 if the episode is bootstrapped, else 0
    logged_return: float
    is_new_episode: bool  # False for a segment that continues an episode


class Visit(NamedTuple):
    state: int
    column: int  # the action, or one past the last action for the state's own cell
    step: int  # from the start of the episode


@compile_inline
def get_visit(steps: BatchArrays, episode: EpisodeContext, t: int) -> Visit:
    state, action = as_nonnegative_index(steps.states[t]), as_nonnegative_index(steps.actions[t])
    return Visit(state, action, t - episode.start)


@compile_inline
def to_state_visit(arrays: SweepArrays, visit: Visit) -> Visit:
    """Return the same step as a visit to the state's cell for V."""
    return Visit(visit.state, arrays.first_visits.shape[1] - 1, visit.step)


@compile_inline
def decay_tail_discount(tail_discount: float, gamma: float) -> float:
    return tail_discount * gamma if tail_discount > MIN_TAIL_DISCOUNT else 0.0


@compile_inline
def mark_first_visits(
    config: SweepConfig, steps: BatchArrays, first_visits: Ints, start: int, stop: int
) -> None:
    """Write the step of each cell's first visit. In reverse order, that is the last write."""
    for t in range(stop - 1, start - 1, -1):
        state = as_nonnegative_index(steps.states[t])
        first_visits[state, as_nonnegative_index(steps.actions[t])] = t - start
        if config.is_prediction:
            first_visits[state, first_visits.shape[1] - 1] = t - start


@compile_inline
def is_first_visit(config: SweepConfig, arrays: SweepArrays, visit: Visit) -> bool:
    """Test the book's "unless S_t, A_t appears in S_0, A_0, …, S_{t−1}, A_{t−1}".

    With INITIAL_VISIT, only step 0 is a first visit.
    """
    if config.visit_mode == INITIAL_VISIT:
        return visit.step == 0
    return bool(visit.step == arrays.first_visits[visit.state, visit.column])


@compile_inline
def should_count_visit(config: SweepConfig, arrays: SweepArrays, visit: Visit) -> bool:
    return config.visit_mode == EVERY_VISIT or is_first_visit(config, arrays, visit)


@compile_inline
def add_sample(
    config: SweepConfig,
    arrays: SweepArrays,
    visit: Visit,
    sample: WeightedSample,
    min_recency: float,
) -> None:
    """Update the cell's mean, and at the episode's first visit its standard error sums too."""
    cell = arrays.cells[visit.state, visit.column]
    fraction, q_change = update_cell(cell, sample, min_recency, config)
    residual = fraction * (sample[0] - cell[Q])
    has_sample = sample[1][0] > 0
    if has_sample:
        record_residual(arrays.extremes, sample[0] - cell[Q])
    if config.visit_mode == EVERY_VISIT:
        # The visits of an episode are correlated, so they count as one sample of the error.
        first_step = arrays.first_visits[visit.state, visit.column]
        is_state_cell = visit.column == arrays.episode_statistics.illegal.shape[1] - 1
        pending = arrays.pending_residuals[first_step, 1 if is_state_cell else 0]
        residual += (1 - fraction) * (pending[1] - q_change * pending[0])
        fraction += (1 - fraction) * pending[0]
        has_sample = has_sample or pending[2] > 0
        if visit.step != first_step:
            pending[0], pending[1], pending[2] = fraction, residual, has_sample
            return
        pending[0], pending[1], pending[2] = 0, 0, 0
    if has_sample:
        add_episode_residual(cell, fraction, residual, config)
