"""Incremental planning: Bellman backups that propagate backward from states with new data."""

import numpy as np

from monteq.algorithms.model_based import constants, layout, posterior
from monteq.algorithms.model_based.counts import get_first_row
from monteq.algorithms.model_based.exploration import compute_optimistic_q, select_optimistic_action
from monteq.algorithms.model_based.layout import GREEDY, GREEDY_ACTION, NO_ROW, PlannerState
from monteq.algorithms.model_based.safe_improvement import (
    compute_pessimistic_q,
    select_greedy_action,
)
from monteq.algorithms.policies import NO_ACTION
from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_function, compile_inline

_QUEUED, _SAVED = 1, 2  # bits of `flags`


@compile_function
def propagate_backups(
    planner: PlannerState, plan: int, initial_states: Ints, budget: int, flags: Ints
) -> tuple[Ints, Floats]:
    """Back up the distinct `initial_states`, then predecessors of changed states, in FIFO order.

    `budget` limits the number of rows read. `flags` is scratch space, all 0 before and after.
    Return the states that were backed up, and their original rows of `planner.plan`.
    """
    transitions, action_count = planner.transitions, planner.transitions.pair_heads.shape[1]
    capacity = min(len(flags), len(initial_states) + budget)
    queue, saved_states = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    saved_rows = np.empty((capacity, layout.PLAN_COLUMN_COUNT))
    action_statistics = np.zeros((action_count, posterior.ACTION_STATISTIC_COUNT))
    tolerance = constants.BACKUP_TOLERANCE * planner.priors[layout.RETURN_SCALE]
    for index, state in enumerate(initial_states):
        queue[index], flags[state] = state, _QUEUED
    head, tail, saved_count = 0, len(initial_states), 0
    while head < tail:
        state, head = queue[head % capacity], head + 1
        flags[state] &= ~_QUEUED
        if budget <= 0 and head > len(initial_states):
            continue
        if not flags[state] & _SAVED:
            flags[state] |= _SAVED
            saved_states[saved_count] = state
            for column in range(layout.PLAN_COLUMN_COUNT):
                saved_rows[saved_count, column] = planner.plan[state, column]
            saved_count += 1
        change, rows_read = _apply_bellman_backup(planner, plan, state, action_statistics)
        budget -= rows_read
        row = transitions.predecessor_heads[state] - 1 if change > tolerance else NO_ROW
        while row != NO_ROW and budget > 0:
            predecessor = int(transitions.counts[row, layout.PAIR]) // action_count
            if not flags[predecessor] & _QUEUED:
                flags[predecessor] |= _QUEUED
                queue[tail % capacity], tail = predecessor, tail + 1
            row, budget = transitions.predecessor_links[row], budget - 1
    for index in range(saved_count):
        flags[saved_states[index]] = 0
    return saved_states[:saved_count], saved_rows[:saved_count]


@compile_inline
def _apply_bellman_backup(
    planner: PlannerState, plan: int, state: int, action_statistics: Floats
) -> tuple[float, int]:
    """Return |Δ value| + |Δ standard error| of the state, and the number of rows read."""
    plan_row, variance_column = planner.plan[state], plan + layout.VARIANCE_OFFSET
    if plan == GREEDY:
        rows_read = compute_pessimistic_q(planner, state, action_statistics)
        action = select_greedy_action(planner, state, action_statistics)
        is_new, plan_row[GREEDY_ACTION] = not plan_row[GREEDY_ACTION], action + 1
        if action == NO_ACTION:
            return 0.0, rows_read
        entry = action_statistics[action]
        value = entry[posterior.ADJUSTED_Q]
        variance = entry[posterior.PROPAGATED_VARIANCE] + entry[posterior.STANDARD_ERROR] ** 2
        if is_new:
            plan_row[layout.OPTIMISTIC] = planner.priors[layout.UNTRIED_ACTION_VALUE]
            plan_row[GREEDY] = np.inf  # so that the change always propagates
    else:
        rows_read = compute_optimistic_q(planner, state, action_statistics)
        entry = action_statistics[select_optimistic_action(planner, state, action_statistics)]
        value, variance = entry[posterior.OUTCOME_MEAN], entry[posterior.PROPAGATED_VARIANCE]
    error_change = abs(np.sqrt(variance) - np.sqrt(plan_row[variance_column]))
    change = abs(value - plan_row[plan]) + error_change
    plan_row[plan], plan_row[variance_column] = value, variance
    return change, rows_read


@compile_function
def find_nonterminating_states(planner: PlannerState, states: Ints, flags: Ints) -> Bools:
    """Flag the `states` from which the greedy plan can never terminate, by breadth-first search."""
    transitions = planner.transitions
    queue = np.empty(min(len(flags), constants.MAX_SEARCHED_STATES), np.int32)
    is_nonterminating = np.zeros(len(states), np.bool_)
    for index, start in enumerate(states):
        queue[0], flags[start], head, tail, terminates = start, _QUEUED, 0, 1, False
        while head < tail and not terminates:
            action = int(planner.plan[queue[head], GREEDY_ACTION]) - 1
            row = NO_ROW if action == NO_ACTION else get_first_row(transitions, queue[head], action)
            head, terminates = head + 1, row == NO_ROW
            while row != NO_ROW and not terminates:
                state = int(transitions.counts[row, layout.NEXT_STATE])
                terminates = state == layout.TERMINAL_STATE or tail == len(queue)
                if not terminates and not flags[state]:
                    queue[tail], flags[state], tail = state, _QUEUED, tail + 1
                row = transitions.pair_links[row]
        for position in range(tail):
            flags[queue[position]] = 0
        is_nonterminating[index] = not terminates
    return is_nonterminating
