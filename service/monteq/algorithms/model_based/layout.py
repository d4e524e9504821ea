"""The arrays that the compiled loops share, and their column indices.

Stored rows keep their width, so no index of a stored array may change.
"""

from typing import NamedTuple

from monteq.core.arrays import Bools, Floats, Ints

# Columns of `counts`, which has a row for each distinct transition:
PAIR = 0  # state · action_count + action
NEXT_STATE = 1  # or TERMINAL_STATE
COUNT = 2  # after decay
REWARD_MEAN = 3
REWARD_SQUARED_DEVIATIONS = 4  # Σ (reward − mean)²
# `recent` and `reweighted` have the last three of those columns under other weights w, and:
SUM_SQUARED_WEIGHTS = 1  # Σ w²
# Columns of `ages`:
DECAYED_COUNT = 0  # what decay has removed from COUNT
LAST_DECAY_STEP = 1  # with a half-life, the step up to which the row has been decayed
# Columns of `times`, which stay 0 while every duration is 1:
DURATION_OFFSET = 0  # mean duration − 1
DISCOUNT_OFFSET = 1  # mean of γ^duration, − γ
DURATION_SQUARED_DEVIATIONS = 2  # Σ (duration − mean)²
DURATION_REWARD_COMOMENT = 3  # Σ (duration − mean) (reward − mean)

TERMINAL_STATE = -1
NO_ROW = -1

# Columns of `plan`, which has a row for each state. A plan is identified by its value's column.
GREEDY = 0  # the pessimistic value, which the `greedy` policy maximizes
OPTIMISTIC = 2  # the optimistic value, which the `behavior` policy follows
VARIANCE_OFFSET = 1  # added to either, the column of that value's variance
GREEDY_ACTION = 4  # the greedy action + 1, or 0 if no legal action has been tried
PLAN_COLUMN_COUNT = 5

# Entries of `priors`. `estimate_hyperparameters` writes these:
RETURN_SCALE = 0  # the magnitude of a return, or 1 while every reward has been 0
MEAN_STATE_VALUE = 1  # imputed for a state with no data
UNTRIED_ACTION_VALUE = 2  # the optimistic value of an untried action
UNSEEN_OUTCOME_VALUE = 3  # the optimistic value of an outcome that a tried action has not had
UNSEEN_OUTCOME_PSEUDOCOUNT = 4  # prior samples of such outcomes, per pair
GREEDY_POOLED_VARIANCE = 5  # the variance of a pair's outcomes, pooled over all pairs
OPTIMISTIC_POOLED_VARIANCE = 6
EXPLORES_LOCALLY = 7  # 1 while the behavior policy stays near a baseline
HORIZON = 8  # the effective number of steps in an episode
EXPLORATION_SCALE = 9  # multiplies all exploration of tried actions
MAX_ABS_REWARD = 10
# `solve_greedy_plan` writes these:
EXTRA_DISCOUNT = 11  # γ is multiplied by 1 − this where values would otherwise diverge
REWARD_RATE = 12  # average reward only: the greedy policy's gain
RESTART_VALUE = 13  # average reward only: the value of starting a new episode
# Counters and flags:
REVISIT_CHECK_COUNT = 14  # steps checked for revisiting a state within their episode
REVISIT_COUNT = 15  # those that did
REWEIGHTING_DISABLED = 16  # 1 once `reweighted` lacks some steps
REWEIGHTING_ACTIVE = 17  # 1 while `reweighted` replaces `counts`
LAST_HYPERPARAMETER_STEP = 18  # the total step count when each periodic task last ran
LAST_POLICY_ITERATION_STEP = 19
LAST_DRIFT_CHECK_STEP = 20  # where `recent` starts
HAS_ACCEPTED_CHANGE = 24  # 1 while `counts` is decayed and `undecayed` is kept
DRIFT_DETECTOR = 25  # the first entry of the DriftDetector's state
PRIORS_SIZE = 32  # includes spare entries

# `posterior_table[n, count]` describes the probability of an outcome seen count times in n:
POSTERIOR_MEAN = 0
POSTERIOR_VARIANCE_RATIO = 1  # the posterior variance / the variance of count / n

NO_INPUT_POLICY, INITIAL_POLICY, BASELINE = range(3)


class TransitionArrays(NamedTuple):
    """A transition has the same row index in each array. Only `counts` is always written."""

    counts: Floats
    recent: Floats  # the steps in the drift test's window
    reweighted: Floats  # the steps weighted by 1 / behavior probability
    undecayed: Floats  # while a change is accepted, all steps before `recent` at full weight
    ages: Floats
    times: Floats
    # Linked lists of rows, newest first. A head holds row + 1, so that zeros are empty lists.
    pair_heads: Ints  # (S, A): the transitions of a pair
    pair_links: Ints
    predecessor_heads: Ints  # (S,): the transitions into a state
    predecessor_links: Ints


class PlannerSettings(NamedTuple):
    gamma: float
    half_life: float  # in steps; 0 disables decay
    average_reward: bool
    input_policy_role: int  # NO_INPUT_POLICY, INITIAL_POLICY or BASELINE
    has_ordered_actions: bool  # whether actions with adjacent indices are likely to be similar


class PlannerState(NamedTuple):
    """References to a learner's arrays, valid until it adds a state or a transition."""

    settings: PlannerSettings
    transitions: TransitionArrays
    transition_count: int
    plan: Floats  # (S, PLAN_COLUMN_COUNT)
    priors: Floats
    posterior_table: Floats  # empty until the prior over probabilities has been fitted
    illegal: Bools
    input_policy: Floats  # (S, A)
    totals: Floats
