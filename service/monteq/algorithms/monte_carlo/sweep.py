"""The loop that all textbook methods share: it processes a batch's episodes in log order."""

import math

from monteq.algorithms import totals
from monteq.algorithms.episodes import BatchArrays, get_episode_bounds, is_continued, record_episode
from monteq.algorithms.monte_carlo import extremes, textbook_algorithms
from monteq.algorithms.monte_carlo.cells import FRACTION_SQUARES, compute_state_value
from monteq.algorithms.monte_carlo.config import (
    FIRST_VISIT,
    OFF_POLICY_CONTROL,
    OFF_POLICY_PREDICTION,
    ON_POLICY,
    SweepConfig,
)
from monteq.algorithms.monte_carlo.visits import EpisodeContext, SweepArrays, mark_first_visits
from monteq.jit import compile_inline, compile_kernel


@compile_kernel
def sweep_batch(config: SweepConfig, steps: BatchArrays, arrays: SweepArrays) -> float:
    """Learn from a batch, and return the sum of its logged returns.

    Every branch runs the same loop. Passing a branch's known settings as constants lets the
    compiler remove the other methods' code from that copy, which saves a third of the time.
    """
    if len(steps.durations) == 0:
        if config.variant == OFF_POLICY_PREDICTION:
            specialized = _specialize_config(config, OFF_POLICY_PREDICTION, config.visit_mode)
            return _sweep_episodes(specialized, steps, arrays)
        is_uncommon = config.is_prediction or config.resets_each_batch or config.step_size > 0
        if config.variant == ON_POLICY and config.visit_mode == FIRST_VISIT and not is_uncommon:
            return _sweep_episodes(
                _specialize_config(config, ON_POLICY, FIRST_VISIT), steps, arrays
            )
    return _sweep_episodes(config, steps, arrays)


@compile_inline
def _specialize_config(config: SweepConfig, variant: int, visit_mode: int) -> SweepConfig:
    return SweepConfig(
        variant=variant,
        gamma=config.gamma,
        visit_mode=visit_mode,
        estimator=config.estimator,
        recency=config.recency,
        step_size=0.0,
        bootstraps=config.bootstraps,
        is_prediction=variant == OFF_POLICY_PREDICTION,
        resets_each_batch=False,
        epsilon=config.epsilon,
        epsilon_decay=config.epsilon_decay,
    )


@compile_inline
def _sweep_episodes(config: SweepConfig, steps: BatchArrays, arrays: SweepArrays) -> float:
    return_sum = 0.0
    arrays.extremes[extremes.STEPS] += len(steps.states)
    for index in range(len(steps.finals)):
        logged_return = record_episode(steps, index, config.gamma, arrays.episode_statistics)
        return_sum += logged_return
        (start, stop), final_state = get_episode_bounds(steps, index), steps.finals[index]
        mark_first_visits(config, steps, arrays.first_visits, start, stop)

        bootstrap_value, tail_discount = 0.0, 0.0
        is_new = not is_continued(steps, index)
        if config.bootstraps and final_state >= 0:
            bootstrap_value, tail_discount = (
                _compute_bootstrap_value(config, arrays, final_state),
                1.0,
            )
            arrays.extremes[extremes.TRUNCATED_CONTINUATIONS] += not is_new
        episode = EpisodeContext(
            start, stop, final_state, bootstrap_value, tail_discount, logged_return, is_new
        )
        if math.isnan(bootstrap_value):
            arrays.episode_statistics.totals[totals.SKIPPED] += 1
        elif config.variant == ON_POLICY:
            textbook_algorithms.run_on_policy(config, steps, arrays, episode)
        elif config.variant == OFF_POLICY_CONTROL:
            textbook_algorithms.run_off_policy_control(config, steps, arrays, episode)
        else:
            textbook_algorithms.run_off_policy_prediction(config, steps, arrays, episode)
    return return_sum


@compile_inline
def _compute_bootstrap_value(config: SweepConfig, arrays: SweepArrays, final_state: int) -> float:
    """Return the bootstrap value of a truncated episode, or NaN if it must be skipped.

    A final state without a value counts as 0, except at γ = 1, where that would favor cycles.
    """
    row = arrays.cells[final_state]
    value = compute_state_value(row, arrays.episode_statistics.illegal[final_state], config)
    if math.isnan(value) and config.gamma == 1:
        return value
    if config.is_prediction:
        variance_factor = row[len(row) - 1, FRACTION_SQUARES]
        variance_factor = variance_factor if variance_factor > 0 else 1.0
        arrays.episode_statistics.totals[totals.TAIL_VARIANCE_FACTOR_SUM] += variance_factor
    return 0.0 if math.isnan(value) else value
