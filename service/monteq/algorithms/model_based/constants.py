"""Every tunable constant of `empirical_model`. None has a unit of reward or of state.

docs/empirical-model.md lists what removing each heuristic costs. The drift test, which all learners
share, and the error bars of `values` and `q` have their own constants.
"""

# Schedule. A task is due when the log has grown by this fraction since it last ran.
REFIT_GROWTH = 0.04  # refitting the hyperparameters, and backing up every state
POLICY_ITERATION_GROWTH = 0.17
# A budget is a number of rows read. Up to this size, a model may be solved ahead of schedule.
SMALL_MODEL_TRANSITIONS = 100_000  # also the minimum budget of a refit
LARGE_MODEL_TRANSITIONS = 500_000  # at this size, refits are one step per transition apart
SWEEPS = 12  # the budget for each transition in a refit, and for each step in a batch
MAX_SEARCHED_STATES = 10_000  # a policy that reaches more states is assumed to terminate

# Tolerances, relative to the return scale.
BACKUP_TOLERANCE = 1e-5  # a smaller change is not propagated
TIE_TOLERANCE = 1e-10

# Undiscounted, a bonus would make any zero-cost cycle optimal. This caps the optimistic plan's γ,
# and discounts a greedy plan that diverges. Above it, backups alone do not correct a cycle's value.
MAX_PLANNING_GAMMA = 0.995

# Posterior.
VARIANCE_PRIOR_SAMPLES = 10  # the weight of the model's variance in a state's, and that in a pair's
UNSEEN_OUTCOME_PRIOR_SAMPLES = 0.25  # per pair, times the fraction of stochastic pairs
# The prior over transition probabilities is applied to pairs within these two limits.
MAX_SHRINKAGE_SAMPLES = 64
MIN_SAMPLES_PER_OUTCOME = 1.5  # below this, too many outcomes are unseen to shrink the others
EM_ITERATIONS = 8  # per refit of that prior, starting from the previous fit

# Greedy plan.
PESSIMISM_WEIGHT = 1.6  # a pair's penalty is this · σ / n
BASELINE_MARGIN = 6.0  # an action must beat the baseline's by this / √n standard errors

# Optimistic plan.
OPTIMISTIC_BONUS = 3.0  # what an untried action may gain over the best value, in return scales
HALF_OPTIMISM_STEPS_PER_PAIR = 1.6  # that bonus is halved at this many steps per pair
STANDARD_ERROR_BONUS = 0.45  # in standard errors of a Q-value, accumulated along the trajectory
# An unseen outcome gets the whole bonus in a table this small, or if most states are unvisited.
SMALL_TABLE_PAIR_COUNT = 10.0
NOVELTY_GROWTH_STEPS_PER_PAIR = 20.0  # beyond this, its bonus grows as √steps
NOVELTY_DECAY_SAMPLES = 10.0  # beyond this n, its probability decays as 1 / n²
# Many transitions that tie for the maximum reward, as wins do, suggest that it is an upper bound.
HALF_OPTIMISM_STEPS_PER_TIE = 10.0  # added to HALF_OPTIMISM_STEPS_PER_PAIR for each tie
HALF_CONFIDENCE_TIE_COUNT = 30.0  # at this many, the confidence in that bound is 1/2
MIN_EXPLORATION_SCALE = 0.06  # at full confidence, what remains of the exploration of tried actions
UNTRIED_ACTION_PENALTY = 0.3  # at full confidence, in standard deviations of Q below the best value

# Behavior policy.
TEMPERATURE = 0.45  # in standard errors of a difference of Q-values
TEMPERATURE_PER_INVERSE_HORIZON = 0.9  # added to it: exploring a short episode costs less
UNTRIED_TEMPERATURE = 0.01  # for the untried actions, relative to the return scale
# A policy is fixed for a whole batch, so it could repeat one exploratory action on every revisit
# of a state. These prevent that, and are multiplied by the fraction of steps that are revisits.
MIN_TRIED_PROBABILITY = 0.5
GREEDY_MIXTURE_WEIGHT = 0.1  # where a state's optimistic value is mostly bonus

# With a `baseline` or an `initial_policy`.
INPUT_POLICY_DECAY_EXPONENT = 0.8  # its weight in the behavior is 1 / (1 + visits ** this)
INPUT_POLICY_EXPLORATION_SCALE = 0.6  # exploration gains less when a good policy is known
# With a `baseline`, exploration is local while the log has fewer steps per pair than this.
LOCAL_EXPLORATION_STEPS_PER_PAIR = 300.0
LOCAL_GREEDY_PROBABILITY = 0.5  # meanwhile, the minimum probability of the greedy action

# Headroom.
HEADROOM_SAMPLES = 39  # posterior samples; the second largest of 39 is a 95% prediction bound
MIN_EXPLORED_STATE_VISITS = 30  # in a stochastic MDP, a state with fewer counts as unexplored

# Counts.
MIN_BEHAVIOR_PROBABILITY = 1e-4  # caps the importance weights
MIN_DECAY_FACTOR = 1e-12  # keeps every transition's weight positive
