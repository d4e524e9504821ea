"""Every constant of `mc_control`. None has a unit of reward or state.

`python -m benchmarks.learning ablation tuning --algorithm mc_control` measures a change to one.
"""

# Step sizes
RECENCY = 8.0  # the n-th bootstrapped target has a step size of about (1 + RECENCY) / n
STALENESS_WEIGHT = 0.16  # the weight of the state value's squared change in the variance of Q
PRIOR_SAMPLES = 1.0  # the weight of the pooled target variance in a pair's variance

# Bootstrap targets and the greedy action
TIE_Z_SCORE = 1.2  # the T-estimator averages the Q within this many standard errors of the best
TIE_BREAK_GAMMA_THRESHOLD = 0.99  # above this γ, a cycle can tie with a path to the goal
TIE_BREAK_STEP_SCALE = 50.0  # among ties, a value that takes this many steps to earn counts half
MAX_TAIL_STEPS = 1000.0  # an unvisited state's imputed value would otherwise take long to decay
RELATIVE_TOLERANCE = 1e-9  # closer values tie, and no exploration bonus is smaller

# Novelty, and the exploration bonus that it earns
UNSEEN_OUTCOME_PSEUDOCOUNT = 0.0375  # a pair's prior samples of an outcome that it has not had
NOVELTY_DECAY = 0.08  # per step
OPTIMISM = 2.5  # by how many spreads an untried pair may exceed its state's best Q, at least
OPTIMISM_PEAK_EPISODES = 50.0  # the optimism grows for this many episodes without a discovery
MIN_STOCHASTIC_STEP_FRACTION = 0.3  # an episode with fewer stochastic steps is no discovery
MAX_SPREAD_SAMPLES = 6  # per pair; later ones would shrink the spread to 0 as the policy converges
CYCLE_WEIGHT = 1.5  # added to NOVELTY_DECAY and BONUS_WEIGHT where a policy can loop forever

# The behavior policy. The first four weigh the terms, added in quadrature, of a gap's uncertainty.
BEST_ACTION_ERROR_WEIGHT = 0.6  # of the most optimistic action's standard error
BONUS_WEIGHT = 0.03  # of the exploration bonus
SPREAD_WEIGHT = 0.03  # of spread / √visits
SMALL_SAMPLE_SPREAD_WEIGHT = 0.4  # of spread / visits: a few samples may be equal by coincidence
TAIL_EXPONENT = 2.0  # weights fall as a power of the gap, so low samples never exclude an action
PRIOR_DECAY_VISITS = 50.0  # the visits per action of a state that add 1 to its prior weights

# Reported standard errors
MIN_TERMINAL_SAMPLES = 10  # with fewer, a pair that has always terminated may still continue
RULE_OF_THREE = 3 / 1.96  # an outcome absent from n samples has a probability of up to 3 / n

# The input of the drift test
DRIFT_GROUP_COUNT = 61  # pairs are pooled into this many groups; a prime, to mix their actions
DRIFT_ALLOWANCE = 0.2  # the shift of a mean reward that is ignored, in standard deviations
