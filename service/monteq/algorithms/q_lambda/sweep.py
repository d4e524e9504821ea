"""The update rule of `mc_control`.

Episodes are processed backward, so that one sweep propagates a reward to the start state.
"""

import math
from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.episodes import (
    BatchArrays,
    EpisodeStatistics,
    as_nonnegative_index,
    compute_step_discount,
    get_episode_bounds,
    record_episode,
)
from monteq.algorithms.monte_carlo.config import EVERY_VISIT, FIRST_VISIT, SweepConfig
from monteq.algorithms.monte_carlo.visits import mark_first_visits
from monteq.algorithms.policies import NO_ACTION
from monteq.algorithms.q_lambda.backups import (
    BootstrapTarget,
    compute_bootstrap_target,
    find_max_q_action,
)
from monteq.algorithms.q_lambda.cells import (
    EXPLORATION_COST,
    LAST_REGIME_INDEX,
    LAST_STATE_VALUE,
    MEAN_REWARD,
    MISSING_REWARD,
    NOVELTY,
    OUTCOME,
    REGIME_VISITS,
    REMAINING_STEPS,
    REWARD_VARIANCE,
    STOCHASTIC,
    TERMINAL,
    VARIANCE,
    VISITS,
    C,
    Q,
    compute_q_variance,
    encode_outcome,
)
from monteq.algorithms.q_lambda.constants import (
    CYCLE_WEIGHT,
    MAX_SPREAD_SAMPLES,
    MAX_TAIL_STEPS,
    MIN_STOCHASTIC_STEP_FRACTION,
    NOVELTY_DECAY,
    RECENCY,
    STALENESS_WEIGHT,
    UNSEEN_OUTCOME_PSEUDOCOUNT,
)
from monteq.algorithms.q_lambda.drift_detection import (
    start_pair_regime,
)
from monteq.algorithms.q_lambda.task_statistics import (
    AVERAGES_REWARDS,
    CYCLE_DETECTED,
    EPISODES_WITHOUT_DISCOVERY,
    GREEDY_COUNT,
    GREEDY_TD_ERROR,
    MAX_ABS_REWARD,
    MAX_TERMINAL_RESIDUAL,
    REVISITED_PAIRS,
    SQUARED_SPREAD,
    STOCHASTIC_PAIRS,
    TARGET_VARIANCE,
    UNTRIED_PAIRS,
    TaskStatistics,
    compute_task_statistics,
    update_running_mean,
)
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_inline, compile_kernel, square


class SweepArrays(NamedTuple):
    cells: Floats  # (states, actions, fields)
    discarded: Floats  # (states, actions, fields): the statistics of earlier regimes
    summary: Floats
    episode_statistics: EpisodeStatistics
    first_visits: Ints  # scratch, (states, actions): the step of the episode's first visit


@compile_kernel
def sweep_batch(config: SweepConfig, steps: BatchArrays, arrays: SweepArrays) -> float:
    """Learn from a batch, and return the sum of its logged returns."""
    return_sum, summary, statistics = 0.0, arrays.summary, arrays.episode_statistics
    episode_count = len(steps.finals)
    stride = _find_mixing_stride(episode_count) if steps.is_unordered else 1
    for position in range(episode_count):
        episode = position * stride % episode_count
        return_sum += record_episode(steps, episode, config.gamma, statistics)
        _sweep_episode(config, steps, episode, arrays)
        if summary[UNTRIED_PAIRS] > 0 or _is_deterministic_episode(steps, episode, arrays):
            summary[EPISODES_WITHOUT_DISCOVERY] += 1
        else:
            summary[EPISODES_WITHOUT_DISCOVERY] = 0
    return return_sum


@compile_inline
def _find_mixing_stride(count: int) -> int:
    """Return a stride that visits each of `count` indices once, and any run of them evenly."""
    stride = round(count * (math.sqrt(5) - 1) / 2)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride


@compile_inline
def _is_deterministic_episode(steps: BatchArrays, episode: int, arrays: SweepArrays) -> bool:
    """Return whether an episode of a stochastic, continuing task took few stochastic steps."""
    counts = arrays.episode_statistics.totals
    if counts[totals.TRUNCATED] < counts[totals.EPISODES] or arrays.summary[STOCHASTIC_PAIRS] == 0:
        return False
    (start, stop), stochastic_count = get_episode_bounds(steps, episode), 0
    for t in range(start, stop):
        row = arrays.cells[as_nonnegative_index(steps.states[t])]
        stochastic_count += row[as_nonnegative_index(steps.actions[t]), OUTCOME] == STOCHASTIC
    return stochastic_count < MIN_STOCHASTIC_STEP_FRACTION * (stop - start)


@compile_inline
def _sweep_episode(
    config: SweepConfig, steps: BatchArrays, episode: int, arrays: SweepArrays
) -> None:
    (start, stop), summary = get_episode_bounds(steps, episode), arrays.summary
    for t in range(start, stop):
        summary[MAX_ABS_REWARD] = max(summary[MAX_ABS_REWARD], abs(steps.rewards[t]))
    task = compute_task_statistics(summary)
    tracks_first_visits = config.visit_mode == FIRST_VISIT or not summary[CYCLE_DETECTED]
    if tracks_first_visits:
        mark_first_visits(config, steps, arrays.first_visits, start, stop)

    # `bootstrap` describes the next state, and `trace` is what the λ-return adds to its value.
    # `next_best_q` is that state's best Q before the update of its own step.
    next_state = steps.finals[episode] if config.bootstraps else -1
    bootstrap, trace, next_best_q = BootstrapTarget(0.0, 0.0, 0.0, 0.0), 0.0, 0.0
    if next_state >= 0:
        row, illegal = arrays.cells[next_state], arrays.episode_statistics.illegal[next_state]
        best_action, next_best_q = find_max_q_action(row, illegal)
        if best_action == NO_ACTION:
            bootstrap = _impute_bootstrap_target(config, steps, start, stop, arrays)
        else:
            bootstrap = compute_bootstrap_target(row, illegal, best_action, task, config.gamma)

    for t in range(stop - 1, start - 1, -1):
        state = as_nonnegative_index(steps.states[t])
        action, reward = as_nonnegative_index(steps.actions[t]), steps.rewards[t]
        row, illegal = arrays.cells[state], arrays.episode_statistics.illegal[state]
        cell, gamma = row[action], compute_step_discount(steps, t, config.gamma)
        is_repeat = tracks_first_visits and arrays.first_visits[state, action] != t - start
        target = reward + gamma * (bootstrap.value + trace)
        best_q, step_size = find_max_q_action(row, illegal)[1], 0.0
        if (
            config.visit_mode == EVERY_VISIT
            or t == start
            or (config.visit_mode == FIRST_VISIT and not is_repeat)
        ):
            if cell[LAST_REGIME_INDEX] != task.regime_index:
                start_pair_regime(cell, arrays.discarded[state, action], task.regime_index)
            outcome = encode_outcome(next_state, gamma) if next_state >= 0 else TERMINAL
            _record_outcome(cell, outcome, summary)
            _record_td_errors(cell, reward, gamma, bootstrap.value, next_best_q, best_q, summary)
            if cell[VISITS] == 0:
                _record_first_visit(row, illegal, best_q, summary)
            if cell[OUTCOME] == STOCHASTIC:
                if cell[MEAN_REWARD] != MISSING_REWARD:
                    mean_change = _add_reward(cell, reward, cell[REGIME_VISITS] + 1)
                    if summary[AVERAGES_REWARDS]:  # then only the rest of Q favors recent steps
                        cell[Q] += mean_change
                        target += cell[MEAN_REWARD] - reward
                step_size = _update_q_value(cell, target, best_q, config.recency, task, summary)
            else:
                step_size = 1.0
                _update_mean_reward(cell, reward, config.recency, summary)
                cell[Q] = cell[MEAN_REWARD] + gamma * (bootstrap.value + trace)
                if is_repeat:
                    summary[CYCLE_DETECTED] = 1
            cell[VISITS] += 1
            cell[REGIME_VISITS] += 1
            remaining_steps = 1 + gamma * bootstrap.remaining_steps
            cell[REMAINING_STEPS] += step_size * (remaining_steps - cell[REMAINING_STEPS])
            _update_novelty(cell, bootstrap, gamma, step_size, task)

        next_state, next_best_q, trace = state, best_q, 0.0
        best_action, best_q = find_max_q_action(row, illegal)
        if best_action == NO_ACTION:
            bootstrap = BootstrapTarget(target, 1 + gamma * bootstrap.remaining_steps, 1.0, 0.0)
            continue
        bootstrap = compute_bootstrap_target(row, illegal, best_action, task, config.gamma)
        if step_size > 0:
            cell[LAST_STATE_VALUE] = best_q
        if cell[Q] == best_q and cell[OUTCOME] == STOCHASTIC:  # any other action cuts the trace
            trace = step_size * (target - best_q)  # λ is the step size


@compile_inline
def _impute_bootstrap_target(
    config: SweepConfig, steps: BatchArrays, start: int, stop: int, arrays: SweepArrays
) -> BootstrapTarget:
    """Value an unvisited final state as the previous state, or else as a constant reward stream.

    That reward is the episode's maximum if half of its steps earned it, since the others were then
    mistakes, and otherwise its mean. A value of 0 would make learning depend on a reward offset.
    """
    state = as_nonnegative_index(steps.states[stop - 1])
    row = arrays.cells[state]
    best_action, best_q = find_max_q_action(row, arrays.episode_statistics.illegal[state])
    if best_action != NO_ACTION:
        return BootstrapTarget(best_q, row[best_action, REMAINING_STEPS], 1.0, 0.0)
    mean_reward, mean_gamma, max_reward, max_count = 0.0, 0.0, -math.inf, 0
    for t in range(start, stop):
        reward = steps.rewards[t]
        mean_reward += (reward - mean_reward) / (t - start + 1)
        mean_gamma += (compute_step_discount(steps, t, config.gamma) - mean_gamma) / (t - start + 1)
        if reward >= max_reward:
            max_reward, max_count = reward, 1 if reward > max_reward else max_count + 1
    typical_reward = max_reward if 2 * max_count >= stop - start else mean_reward
    remaining_steps = min(1 / (1 - mean_gamma), MAX_TAIL_STEPS) if config.gamma < 1 else 0.0
    return BootstrapTarget(remaining_steps * typical_reward, remaining_steps, 1.0, 0.0)


@compile_inline
def _record_outcome(cell: Floats, outcome: float, summary: Floats) -> None:
    if cell[VISITS] == 0:
        cell[OUTCOME] = outcome
    elif cell[VISITS] == 1:
        summary[REVISITED_PAIRS] += 1
    if cell[OUTCOME] != outcome and cell[OUTCOME] != STOCHASTIC:
        cell[OUTCOME] = STOCHASTIC
        summary[STOCHASTIC_PAIRS] += 1


@compile_inline
def _record_first_visit(row: Floats, illegal: Bools, best_q: float, summary: Floats) -> None:
    if best_q == -math.inf:  # the state is new too
        for action in range(len(row)):
            summary[UNTRIED_PAIRS] += not illegal[action]
    summary[UNTRIED_PAIRS] = max(summary[UNTRIED_PAIRS] - 1, 0)
    summary[EPISODES_WITHOUT_DISCOVERY] = 0


@compile_inline
def _record_td_errors(
    cell: Floats,
    reward: float,
    gamma: float,
    next_value: float,
    next_best_q: float,
    best_q: float,
    summary: Floats,
) -> None:
    """Add the step's TD errors to `summary`. Call this before the update, which would bias them."""
    td_error = reward + gamma * next_value - best_q
    if best_q > -math.inf and cell[REGIME_VISITS] < MAX_SPREAD_SAMPLES:
        update_running_mean(summary, SQUARED_SPREAD, square(td_error))
    if cell[REGIME_VISITS] > 0 and cell[Q] == best_q and next_best_q > -math.inf:
        greedy_error = reward + gamma * next_best_q - best_q
        if cell[OUTCOME] != STOCHASTIC:
            greedy_error = reward - cell[MEAN_REWARD]
        summary[GREEDY_COUNT] += 1
        step_size = 2 / (summary[GREEDY_COUNT] + 1)
        summary[GREEDY_TD_ERROR] += step_size * (greedy_error - summary[GREEDY_TD_ERROR])


@compile_inline
def _add_reward(cell: Floats, reward: float, count: float) -> float:
    """Add a reward to the pair's moments with weight 1 / `count`, and return the mean's change."""
    residual = reward - cell[MEAN_REWARD]
    change = residual / count
    cell[MEAN_REWARD] += change
    cell[REWARD_VARIANCE] += (residual * (residual - change) - cell[REWARD_VARIANCE]) / count
    return np.float64(change)


@compile_inline
def _update_mean_reward(cell: Floats, reward: float, recency: float, summary: Floats) -> None:
    """Update a pair with a deterministic transition, where only the reward needs averaging."""
    if cell[REGIME_VISITS] == 0:
        cell[C], cell[MEAN_REWARD] = 1, reward
        return
    residual = reward - cell[MEAN_REWARD]
    cell[C] = 1 + cell[C] * cell[REGIME_VISITS] / (cell[REGIME_VISITS] + recency)
    _add_reward(cell, reward, cell[C])
    _update_variance(cell, residual, 1 / cell[C], summary)
    if cell[OUTCOME] == TERMINAL:
        summary[MAX_TERMINAL_RESIDUAL] = max(summary[MAX_TERMINAL_RESIDUAL], abs(residual))


@compile_inline
def _update_q_value(
    cell: Floats,
    target: float,
    best_q: float,
    recency: float,
    task: TaskStatistics,
    summary: Floats,
) -> float:
    """Move Q toward `target`. Return the step size, which grows if Q is stale."""
    recency = max(RECENCY, recency)
    decayed_count = cell[C] * cell[REGIME_VISITS] / (cell[REGIME_VISITS] + recency)
    value_change = best_q - cell[LAST_STATE_VALUE] if cell[Q] != best_q else 0.0
    if value_change != 0:
        variance = compute_q_variance(cell, task.target_variance)
        decayed_count /= 1 + STALENESS_WEIGHT * square(value_change) / variance
    cell[C] = 1 + decayed_count
    td_error, step_size = target - cell[Q], 1 / cell[C]
    cell[Q] += step_size * td_error
    _update_variance(cell, td_error, step_size, summary)
    return np.float64(step_size)


@compile_inline
def _update_variance(cell: Floats, residual: float, step_size: float, summary: Floats) -> None:
    squared_deviation = square(residual) * (1 - step_size)
    cell[VARIANCE] += (squared_deviation - cell[VARIANCE]) / max(cell[C] - 1, 1.0)
    update_running_mean(summary, TARGET_VARIANCE, squared_deviation)


@compile_inline
def _update_novelty(
    cell: Floats, bootstrap: BootstrapTarget, gamma: float, step_size: float, task: TaskStatistics
) -> None:
    """Back up the novelty: the probability of an unseen outcome here or, discounted, later."""
    prior = UNSEEN_OUTCOME_PSEUDOCOUNT
    own_novelty = 0.0 if cell[OUTCOME] == TERMINAL else prior / (prior + cell[REGIME_VISITS])
    cycle_decay = 0.0 if cell[OUTCOME] == STOCHASTIC else CYCLE_WEIGHT * task.cycle_risk
    discount = (1 - own_novelty) * gamma / (1 + (NOVELTY_DECAY + cycle_decay))
    cell[NOVELTY] += step_size * (own_novelty + discount * bootstrap.novelty - cell[NOVELTY])
    cost = discount * bootstrap.exploration_cost
    cell[EXPLORATION_COST] += step_size * (cost - cell[EXPLORATION_COST])
