"""Every hyperparameter of `fitted_q`. None has a unit of reward or state.

docs/fitted-q.md explains the method. Changing a layer size changes the stored arrays.
"""

# Replay buffer: the most recent rows, one for each step and each truncated episode's final state.
MAX_BUFFER_ROWS = 2**20
MAX_BUFFER_BYTES = 2**27  # of the rows and their encoded features
MIN_BUFFER_ROWS = 2**12
BUFFER_HALF_LIVES = 8  # with `half_life_steps`, older steps are dropped

# Refit schedule. A refit is a number of rounds, each of which recomputes the targets.
REFIT_GROWTH = 0.1  # refit when the step count has grown by this fraction,
MIN_REFIT_STEPS = 100  # and by this many steps (or has doubled),
MAX_REFIT_MEMORY_FRACTION = 0.25  # or by this fraction of the buffer or of the half-life
ROUNDS = 20  # for each growth by REFIT_GROWTH since the last refit
MAX_ROUNDS = 100
BASE_MINIBATCHES = 30  # in a round, plus one for each STEPS_PER_MINIBATCH steps of one growth
STEPS_PER_MINIBATCH = 30
MIN_MINIBATCHES = 8
MAX_MINIBATCHES = 250
MAX_EPOCHS = 4  # in a round, which keeps the refits on few steps cheap

# Networks and their optimizer.
Q_HIDDEN_UNITS = 128
AUXILIARY_HIDDEN_UNITS = 64  # of the dynamics model and the support network
MINIBATCH_SIZE = 128
LEARNING_RATES = (4e-3, 3e-4)  # of the Q-network, at the start and the end of a refit
AUXILIARY_LEARNING_RATE = 2e-3
LEARNING_RATE_NOISE = 0.15  # they are halved at this standardized residual variance
WARMUP_STEPS = 20  # Adam's moments are reset at each refit (Asadi et al. 2023)
WEIGHT_DECAY = 0.1
AUXILIARY_WEIGHT_DECAY = 0.01
AVERAGING_RATE = 0.03  # of the weights that act and compute targets
L2_FACTOR = 30.0  # the L2 penalty is this · standardized residual variance / step count
MAX_RELATIVE_ERROR = 2.0  # a fit has diverged if its error is this many times both the targets'
NEGLIGIBLE_ERROR = 0.01  # standard deviation and this fraction of the magnitude of the values

# Features.
SCALE_QUANTILE = 0.15  # a number's scale is half of the range between this quantile and 1 - it
MIN_RELATIVE_SCALE = 0.2  # and at least this fraction of the range of the central 98%
MAX_RESCALING = 4.0  # a refit preserves the network's outputs up to this change of a scale
MAX_LABEL_FEATURES = 128  # a larger dimension is encoded by its remainders modulo this and this - 1
ACTION_DEGREE = 3  # actions share Legendre polynomials of their index up to this degree,
ACTION_DEGREE_DECAY = 0.5  # scaled by this^degree,
ACTION_OWN_SCALE = 1.5  # and each has its own output, scaled by this / action count,
MIN_LABEL_OWN_SCALE = 0.3  # and by at least this if the actions are labels

# Targets.
TRACE_DECAY = 0.8  # λ, unless the learner sets `trace_decay`
BLOCK_ROWS = 32  # targets are computed on sampled blocks of rows (Daley and Amato 2019),
TRACE_CUTOFF = 0.01  # each extended until the weight of the trace is below this
MAX_DISCOUNT = 0.99  # the mean discount of a step is capped at this, unless λ = 1
HORIZON_PER_ROOT_STEP = 0.125  # average reward: the effective horizon is this · √(step count),
MIN_HORIZON = 10.0  # at least this, and at most that of MAX_DISCOUNT
REWARD_RATE_STEP_SIZE = 0.5  # the fraction of the rate's estimated error that a round corrects
OFF_POLICY_DURATION_WEIGHT = 0.05  # of non-greedy steps, in the mean duration for that estimate
START_VALUE_QUANTILE = 0.1  # below both this quantile of the start values and the median value,
OUTLIER_SPREADS = 2.0  # the loss weight of a state is halved at this many spreads

# Counterfactual targets.
COUNTERFACTUAL_WEIGHT = 2.0
MODEL_UPDATE_RATIO = 1.0  # minibatches of the dynamics model for each of the Q-network
MODEL_PHASES = 3  # the residuals that weight the model's outputs are measured this often in a refit
MODEL_VARIANCE_FLOOR = 0.05  # added to a standardized residual variance before inverting it
MODEL_HUBER_THRESHOLD = 0.5  # in residual standard deviations
MODEL_L2_FACTOR = 0.5  # the L2 penalty of the model is this / step count
MAX_LABEL_CHANGE = 0.03  # the weight is halved if the action changes a label's probability by this,
MAX_TIMING_CHANGE = 0.1  # or that of termination, or the relative duration, by this
MODEL_ERROR_RATIOS = (1.25, 2.5)  # the weight falls from 1 to 0 between these ratios of the
# model's squared error to the Q-network's
MODEL_WEIGHT_ROUNDS = 5  # the ratio is measured once in this many rounds
MODEL_FADE_STEPS = 200_000  # the weight is halved at this many steps / that ratio
NEIGHBOR_ACTIONS = 2  # half of the alternative actions are within this of the greedy action

# One-step episodes.
MIN_STACKING_STEPS = 200  # with fewer, the Q-network is fitted to the rewards directly
FOLD_COUNT = 3
LINEAR_PENALTIES = (3.0, 30.0, 300.0)  # on the differences between actions; cross-validated
SHARED_LINEAR_PENALTY = 1.0
MIN_RANGE_STEPS = 30  # an action with fewer steps uses the range of all rewards
RESIDUAL_L2_FACTOR = 20.0  # in place of L2_FACTOR
MAX_STACKING_WEIGHT = 1.5  # above 1, since the penalty shrinks the residual networks

# Support of a log.
SUPPORT_FACTOR = 2.0  # a supported action has at least this / √(step count) of the probability
SUPPORT_RATIOS = (0.005, 0.3)  # of the most likely action, within these bounds
SUPPORT_UPDATE_RATIO = 0.5
SUPPORT_L2_FACTOR = 3.0  # the support network's L2 penalty is this / step count

# Exploration.
MIN_EPSILON = 0.1
MAX_BASELINE_EPSILON = 0.3  # while a baseline is followed
EPSILON_DECAY_STEPS = 1000  # ε falls linearly from 1 over this many steps
REPEAT_START_FACTOR = 1 / 3  # a repeated action starts with this · ε, since it lasts several steps
ACTION_BIAS_SCALES = (0.5, 5.0)  # log-uniform, in median gaps between the two best actions
REPEAT_OFFSET = 1.5  # an action used k times is repeated with probability k / (k + this)
MAX_REPEAT_COUNT = 100
MAX_CONTINUING_REPEAT_COUNT = 8  # since no reset ends the damage, unless novelty is the reward
MIN_INFORMATIVE_STEPS = 3  # novelty is the reward until this many steps end or pay differently
NOVELTY_GRIDS = 8  # random two-dimensional grids that count visits,
NOVELTY_CELLS_PER_SCALE = 2.0  # with this resolution

# Segments.
MIN_SEGMENT_STEPS = 100
SEGMENT_FRACTION = 0.01  # a segment of an endless run has this fraction of the steps so far
MAX_SEGMENT_STEPS = 2000  # a task whose episodes never end and are longer than this is continuing
BURN_IN_FRACTION = 0.25  # of a continued segment, which its reward rate leaves out
SERVED_FRACTION = 0.12  # of the segments
CHALLENGER_FRACTION = 0.35
UNCHALLENGED_SERVED_FRACTION = 0.35

# Model selection.
MIN_SCORE_DISCOUNT = 0.98  # from this mean discount of a step, compare undiscounted scores
MIN_TEST_SEGMENTS = 3  # before a promotion, unless the served policy has fewer
MIN_TEST_FRACTION = 0.03  # a challenger plays this fraction of the steps so far before promotion,
MAX_TEST_FRACTION = 0.12  # and at most this fraction if there is a newer network
PROMOTION_Z = 1.0  # standard errors by which a challenger must be better, or clear the margin
BASELINE_Z = 2.5  # the same against a baseline, which has no margin
MIN_BASELINE_SEGMENTS = 8  # of both the baseline and the challenger
REJECTION_Z = 1.25  # a challenger that is worse by this many gives way to a newer network
TIE_Z = 1.0  # a challenger within the margin may be worse by this many
ANCHOR_Z = 1.0  # the margin starts at the best lower bound, with this many, of any served policy
NONINFERIORITY_MARGIN = 0.05  # as a fraction of the improvement since the first measured policy,
NOISE_MARGIN = 0.25  # and at least this many standard deviations of one segment
PRIOR_VARIANCE_RATE = 0.5  # of the moving average of the tested policies' variances
