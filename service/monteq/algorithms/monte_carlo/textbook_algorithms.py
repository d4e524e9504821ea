"""The algorithms of Sutton and Barto's chapter 5, each as the update for one episode.

Each loops over t = T−1, …, 0. Policies are not stored, but derived from Q when they are read.
If steps have durations, each step's γ^duration replaces γ.
"""

from monteq.algorithms import totals
from monteq.algorithms.episodes import BatchArrays, compute_step_discount
from monteq.algorithms.masks import fill_masked_policy, has_mask
from monteq.algorithms.monte_carlo import estimators, extremes
from monteq.algorithms.monte_carlo.cells import (
    STEP_RATIO,
    VISITS,
    Q,
    add_episode_residual,
    get_greedy_action,
    record_ratio,
    update_cell,
    update_tail_recency,
)
from monteq.algorithms.monte_carlo.config import (
    DISCOUNTING_AWARE_ORDINARY,
    DISCOUNTING_AWARE_WEIGHTED,
    DOUBLY_ROBUST,
    ORDINARY,
    PER_DECISION,
    SweepConfig,
)
from monteq.algorithms.monte_carlo.estimators import WeightedSample
from monteq.algorithms.monte_carlo.importance_weights import (
    UNIT_WEIGHT,
    ScaledWeight,
    multiply_weight,
    to_float,
)
from monteq.algorithms.monte_carlo.visits import (
    EpisodeContext,
    SweepArrays,
    Visit,
    add_sample,
    decay_tail_discount,
    get_visit,
    is_first_visit,
    should_count_visit,
    to_state_visit,
)
from monteq.jit import compile_inline, compile_kernel


@compile_inline
def run_on_policy(
    config: SweepConfig, steps: BatchArrays, arrays: SweepArrays, episode: EpisodeContext
) -> None:
    """Average G, for prediction (section 5.1), exploring starts (5.3) and ε-greedy (5.4)."""
    g, tail_discount = episode.bootstrap_value, episode.tail_discount
    for t in range(episode.stop - 1, episode.start - 1, -1):
        visit, gamma = get_visit(steps, episode, t), compute_step_discount(steps, t, config.gamma)
        g = estimators.compute_discounted_return(steps.rewards[t], gamma, g)
        tail_discount = decay_tail_discount(tail_discount, gamma)
        _update_visit_mean(config, arrays, visit, (g, UNIT_WEIGHT), tail_discount)
        if config.is_prediction:
            _update_visit_mean(
                config, arrays, to_state_visit(arrays, visit), (g, UNIT_WEIGHT), tail_discount
            )
    if config.is_prediction and episode.is_new_episode:
        _update_pooled_mean(config, arrays, episode, (g, UNIT_WEIGHT), 1.0, tail_discount)


@compile_inline
def run_off_policy_control(
    config: SweepConfig, steps: BatchArrays, arrays: SweepArrays, episode: EpisodeContext
) -> None:
    """Apply weighted importance sampling with the greedy policy as the target (section 5.7)."""
    g, weight, tail_discount = episode.bootstrap_value, UNIT_WEIGHT, episode.tail_discount
    for t in range(episode.stop - 1, episode.start - 1, -1):
        visit, gamma = get_visit(steps, episode, t), compute_step_discount(steps, t, config.gamma)
        g = estimators.compute_discounted_return(steps.rewards[t], gamma, g)
        tail_discount = decay_tail_discount(tail_discount, gamma)
        _update_visit_mean(
            config, arrays, visit, estimators.make_weighted_sample(g, weight), tail_discount
        )
        if weight[0] > 0:
            # The book exits the loop at a non-greedy action. A weight of 0 gives the same Q, and
            # lets earlier visits add their pending residuals to the standard errors.
            greedy_action, _ = get_greedy_action(
                arrays.cells[visit.state], arrays.episode_statistics.illegal[visit.state]
            )
            weight = multiply_weight(
                weight, 1.0 if visit.column == greedy_action else 0.0, steps.probabilities[t]
            )


@compile_inline
def run_off_policy_prediction(
    config: SweepConfig, steps: BatchArrays, arrays: SweepArrays, episode: EpisodeContext
) -> None:
    """Apply section 5.6 with any estimator. Q uses the later steps' ratios; V also its own."""
    if config.estimator == DOUBLY_ROBUST:
        _record_control_variates(steps, arrays, episode)
    g, weight, tail_discount = episode.bootstrap_value, UNIT_WEIGHT, episode.tail_discount
    ratio_product = UNIT_WEIGHT  # standard errors need it, whatever the estimator
    for t in range(episode.stop - 1, episode.start - 1, -1):
        visit, gamma = get_visit(steps, episode, t), compute_step_discount(steps, t, config.gamma)
        pi, b = arrays.target_policy[visit.state, visit.column], steps.probabilities[t]
        if has_mask(steps, t):
            _mask_target_policy(steps, arrays, t)
            pi = arrays.masked_policy[visit.column]
        tail_discount = decay_tail_discount(tail_discount, gamma)

        g, weight = _apply_reward(config, steps.rewards[t], gamma, g, weight)
        _update_visit_mean(config, arrays, visit, _make_sample(config, g, weight), tail_discount)
        if is_first_visit(config, arrays, visit):
            record_ratio(arrays.cells[visit.state, visit.column], to_float(ratio_product))
            arrays.cells[visit.state, visit.column, STEP_RATIO] = pi / b

        g, weight = _apply_importance_ratio(config, arrays, visit, pi, b, g, weight)
        ratio_product, visit = multiply_weight(ratio_product, pi, b), to_state_visit(arrays, visit)
        _update_visit_mean(config, arrays, visit, _make_sample(config, g, weight), tail_discount)
        if is_first_visit(config, arrays, visit):
            record_ratio(arrays.cells[visit.state, visit.column], to_float(ratio_product))
    if episode.is_new_episode:
        sample, ratio = _make_sample(config, g, weight), to_float(ratio_product)
        _update_pooled_mean(config, arrays, episode, sample, ratio, tail_discount)
        record_ratio(arrays.pooled_cell, ratio)


@compile_inline
def _mask_target_policy(steps: BatchArrays, arrays: SweepArrays, t: int) -> None:
    """Write π(· | S_t), restricted to step t's legal actions, to `arrays.masked_policy`."""
    policy, no_preferences = arrays.target_policy[steps.states[t]], arrays.masked_policy[:0]
    fill_masked_policy(steps, t, policy, no_preferences, arrays.masked_policy)


@compile_inline
def _apply_reward(
    config: SweepConfig, reward: float, gamma: float, g: float, weight: ScaledWeight
) -> tuple[float, ScaledWeight]:
    if config.estimator in (DISCOUNTING_AWARE_WEIGHTED, DISCOUNTING_AWARE_ORDINARY):
        return estimators.compute_discounting_aware_return(reward, gamma, g, weight)
    return estimators.compute_discounted_return(reward, gamma, g), weight


@compile_inline
def _apply_importance_ratio(
    config: SweepConfig,
    arrays: SweepArrays,
    visit: Visit,
    pi: float,
    b: float,
    g: float,
    weight: ScaledWeight,
) -> tuple[float, ScaledWeight]:
    """Multiply π / b into the return (per-decision, doubly robust) or else into the weight."""
    if config.estimator == PER_DECISION:
        return estimators.compute_per_decision_return(g, pi, b), weight
    if config.estimator == DOUBLY_ROBUST:
        q, v = arrays.control_variates[visit.step, 0], arrays.control_variates[visit.step, 1]
        return estimators.compute_doubly_robust_return(g, pi, b, q, v), weight
    return g, multiply_weight(weight, pi, b)


@compile_inline
def _make_sample(config: SweepConfig, g: float, weight: ScaledWeight) -> WeightedSample:
    if config.estimator in (ORDINARY, DISCOUNTING_AWARE_ORDINARY):
        return estimators.make_ordinary_sample(g, weight)
    return estimators.make_weighted_sample(g, weight)


@compile_inline
def _update_visit_mean(
    config: SweepConfig,
    arrays: SweepArrays,
    visit: Visit,
    sample: WeightedSample,
    tail_discount: float,
) -> None:
    """Add the sample to its cell, if the visit mode counts this visit."""
    if should_count_visit(config, arrays, visit):
        cell = arrays.cells[visit.state, visit.column]
        if config.resets_each_batch and not arrays.is_reset[visit.state, visit.column]:
            arrays.is_reset[visit.state, visit.column] = True
            for field in range(len(cell)):
                cell[field] = 0
        add_sample(config, arrays, visit, sample, update_tail_recency(cell, sample, tail_discount))


@compile_inline
def _update_pooled_mean(
    config: SweepConfig,
    arrays: SweepArrays,
    episode: EpisodeContext,
    sample: WeightedSample,
    ratio: float,
    tail_discount: float,
) -> None:
    """Add the sample of the episode's first step to the cell that pools all start states."""
    pooled = arrays.pooled_cell
    fraction, q_change = update_cell(
        pooled, sample, update_tail_recency(pooled, sample, tail_discount), config
    )
    if sample[1][0] > 0:
        add_episode_residual(pooled, fraction, fraction * (sample[0] - pooled[Q]), config)
        totals.update_paired_covariance(
            arrays.episode_statistics.totals, fraction, q_change, episode.logged_return
        )
    bootstrapped_return = episode.logged_return + tail_discount * episode.bootstrap_value
    extremes.record_start_sample(
        arrays.extremes, bootstrapped_return, ratio, sample[0], to_float(sample[1]), pooled[Q]
    )


@compile_kernel
def _record_control_variates(
    steps: BatchArrays, arrays: SweepArrays, episode: EpisodeContext
) -> None:
    """Read Q̂ and V̂ before the update, since control variates must not depend on the episode."""
    for t in range(episode.start, episode.stop):
        row, policy = arrays.cells[steps.states[t]], arrays.target_policy[steps.states[t]]
        if has_mask(steps, t):
            _mask_target_policy(steps, arrays, t)
            policy = arrays.masked_policy
        state_value = 0.0
        for action in range(len(policy)):
            if policy[action] > 0 and row[action, VISITS] > 0:
                state_value += policy[action] * row[action, Q]
        arrays.control_variates[t - episode.start, 0] = row[steps.actions[t], Q]
        arrays.control_variates[t - episode.start, 1] = state_value
