"""Headroom: the 95% posterior quantile of the greedy policy's regret, by posterior sampling.

A pair's outcome probabilities have a Dirichlet posterior. With a probability of order 1 / n, it
also has a pseudo-outcome that its n samples have missed, which is as good as its state's greedy
action. A transition's mean reward has a Normal-Gamma posterior. In each sampled MDP, the regret
is the optimal value less the greedy policy's.
"""

import math

import numpy as np
from scipy.sparse import csr_array
from scipy.special import stdtrit

from monteq.algorithms.audit import AuditedAlgorithm
from monteq.algorithms.model_based import constants, layout
from monteq.algorithms.model_based.empirical_mdp import EmpiricalMdp
from monteq.algorithms.model_based.layout import PlannerState
from monteq.core.arrays import Bools, Floats
from monteq.planning.average_reward import GainBiasEvaluation, solve_average_reward
from monteq.planning.dynamics import Dynamics
from monteq.planning.policy_iteration import evaluate_policy, solve_mdp

_CONFIDENCE = 0.95
_MIN_SAMPLE_COUNT = 3  # Student's t has no mean with fewer


def estimate_headroom(algorithm: AuditedAlgorithm, planner: PlannerState) -> float:
    """Bound the regret from the start states, or return NaN if the counts cannot bound it."""
    if not planner.priors[layout.MAX_ABS_REWARD]:
        return math.nan
    model = EmpiricalMdp(algorithm, planner)
    size = len(model.counts) + model.legal.size
    reach_probability = _bound_reach_probability(model, _find_unexplored_pairs(model), size)
    if reach_probability > 1 - _CONFIDENCE or not (model.visits > 1).any():
        return math.nan
    sample_count = min(constants.HEADROOM_SAMPLES, constants.SMALL_MODEL_TRANSITIONS // size)
    regrets = _sample_regrets(model, max(sample_count, _MIN_SAMPLE_COUNT))
    unexplored_gain = reach_probability * planner.priors[layout.RETURN_SCALE]
    return float(_compute_prediction_bound(np.maximum(regrets, 0)) + unexplored_gain)


def _compute_prediction_bound(samples: Floats) -> float:
    """Bound one more sample: by an order statistic, or by Student's t if there are too few."""
    n = len(samples)
    if (rank := math.ceil(_CONFIDENCE * (n + 1))) <= n and np.isfinite(samples).all():
        return float(np.sort(samples)[rank - 1])
    margin = stdtrit(n - 1, _CONFIDENCE) * samples.std(ddof=1) * math.sqrt(1 + 1 / n)
    return float(samples.mean() + margin)


def _find_unexplored_pairs(model: EmpiricalMdp) -> Bools:
    """Find the untried pairs and, in a stochastic MDP, all pairs of rarely visited states."""
    is_unexplored = model.legal & ~model.dynamics.available
    has_branching = len(model.pairs) > np.count_nonzero(model.visits)
    if has_branching or model.reward_squared_deviations.any():
        state_visits = model.visits.sum(axis=1, keepdims=True)
        is_unexplored |= model.legal & (state_visits < constants.MIN_EXPLORED_STATE_VISITS)
    is_unexplored[-1] = False
    return is_unexplored


def _bound_reach_probability(model: EmpiricalMdp, is_goal: Bools, size: int) -> float:
    """Maximize the discounted probability of reaching a goal pair over all policies."""
    is_large = size > constants.LARGE_MODEL_TRANSITIONS
    if not is_goal.any() or is_large or model.algorithm.spec.average_reward:
        return float(is_goal.any())
    matrix = csr_array(model.dynamics.transition_matrix.multiply(~is_goal.reshape(-1, 1)))
    matrix.eliminate_zeros()
    dynamics = Dynamics(matrix, is_goal.astype(float), model.legal)
    solution = solve_mdp(dynamics, min(model.gamma, constants.MAX_PLANNING_GAMMA))
    return float(model.start_distribution @ solution.values)


def _sample_regrets(model: EmpiricalMdp, sample_count: int) -> Floats:
    rng, starts = np.random.default_rng(0), model.start_distribution
    actions = np.maximum(model.get_greedy_actions(), 0)
    if not model.algorithm.spec.average_reward:
        dynamics, actions = (
            _sample_dynamics(model, sample_count, rng),
            np.tile(actions, sample_count),
        )
        # Undiscounted, one sampled gain in a cycle would make the optimal value infinite.
        # The discount that replaces 1 reduces an episode's last reward by about 5%.
        gamma = model.gamma
        if model.unit_gamma == 1:
            gamma = 1 - (1 - _CONFIDENCE) / model.planner.priors[layout.HORIZON]
        values = evaluate_policy(dynamics, gamma, dynamics.make_epsilon_greedy_policy(actions))
        regrets = solve_mdp(dynamics, gamma, initial_actions=actions).values - values
        return np.asarray(regrets.reshape(sample_count, -1) @ starts)
    regrets = np.empty(sample_count)
    for index in range(sample_count):
        dynamics = _sample_dynamics(model, 1, rng).to_continuing_task(starts)
        policy = dynamics.make_epsilon_greedy_policy(np.append(actions, 0))
        rate = GainBiasEvaluation(dynamics, policy).rates[-1]
        regrets[index] = solve_average_reward(dynamics).rates[-1] - rate
    return regrets


def _sample_dynamics(model: EmpiricalMdp, sample_count: int, rng: np.random.Generator) -> Dynamics:
    """Sample MDPs as the disjoint blocks of one, so that a single solve serves all of them."""
    priors, (state_count, action_count) = model.planner.priors, model.legal.shape
    offsets, pair_count = np.arange(sample_count)[:, None], sample_count * model.legal.size
    pairs = model.pairs + offsets * model.legal.size
    weights = rng.gamma(model.counts, size=pairs.shape)
    pseudocount = priors[layout.UNSEEN_OUTCOME_PSEUDOCOUNT]
    unseen_probabilities = np.tile(pseudocount / (model.visits.ravel() + pseudocount), sample_count)
    has_unseen_outcome = rng.random(pair_count) < unseen_probabilities
    unseen_weights = rng.exponential(size=pair_count) * has_unseen_outcome + np.finfo(float).tiny
    state_values = model.planner.plan[model.states, layout.GREEDY]
    unseen_values = np.tile(np.repeat(state_values, action_count), sample_count)
    totals = np.bincount(pairs.ravel(), weights.ravel(), pair_count) + unseen_weights
    probabilities = weights / totals[pairs]

    def compute_expectation(values: Floats | float, unseen_value: Floats | float) -> Floats:
        sums = np.bincount(pairs.ravel(), (probabilities * values).ravel(), pair_count)
        return (sums + unseen_weights / totals * unseen_value).reshape(-1, action_count)

    is_average_reward = model.algorithm.spec.average_reward
    rewards = (
        _sample_mean_rewards(model, sample_count, rng) + model.discounts * model.imputed_values
    )
    discounts = 1.0 if is_average_reward or model.duration_statistics is None else model.discounts
    continues = model.is_nonterminal & (probabilities * discounts > 0)
    next_states = model.next_states + offsets * state_count
    entries = (probabilities * discounts)[continues], (pairs[continues], next_states[continues])
    return Dynamics(
        csr_array(entries, shape=(pair_count, sample_count * state_count)),
        # The pseudo-outcome ends the episode, and pays the value of all that would follow.
        compute_expectation(rewards, unseen_values - priors[layout.RESTART_VALUE]),
        np.tile(model.dynamics.available, (sample_count, 1)),
        compute_expectation(model.durations, 1.0),
    )


def _sample_mean_rewards(
    model: EmpiricalMdp, sample_count: int, rng: np.random.Generator
) -> Floats:
    """Sample from Student's t. Terminal and other transitions each pool their own variance."""
    deviations, groups = model.reward_squared_deviations, model.is_nonterminal.astype(int)
    degrees_of_freedom = np.maximum(model.counts - 1, 0)
    pooled = np.bincount(groups, deviations) / np.maximum(
        np.bincount(groups, degrees_of_freedom), 1
    )
    degrees_of_freedom += constants.VARIANCE_PRIOR_SAMPLES
    variances = (
        deviations + constants.VARIANCE_PRIOR_SAMPLES * pooled[groups]
    ) / degrees_of_freedom
    noise = rng.standard_t(degrees_of_freedom, (sample_count, len(groups)))
    return np.asarray(model.rewards + np.sqrt(variances / np.maximum(model.counts, 1)) * noise)
