"""Evaluation of a learner's own policy, and its learning curve."""

import math

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.history import HistoryPoint, build_history
from monteq.algorithms.model_based.readers import ModelBasedReader
from monteq.algorithms.policy_snapshot import TabularPolicy
from monteq.core.arrays import Floats
from monteq.core.spaces import UNKNOWN_INDEX
from monteq.errors import TooLarge
from monteq.evaluation import importance_sampling
from monteq.schemas.reads import Evaluation, History
from monteq.services import data_leakage, mdps
from monteq.services.comparisons import create_evaluator
from monteq.services.context import AppContext, CacheEntry
from monteq.services.learners import LearnerVersion
from monteq.services.table_reads import lock_tables
from monteq.statistics.evaluation_result import EvaluationResult
from monteq.statistics.standard_errors import join_reasons
from monteq.storage.batch_log import LogSize

# `/evaluation` is polled, so it reads at most this much of the end of a log.
EVALUATION_WINDOW = LogSize(batches=20_000, steps=2_000_000)

type _EvaluationAndHistory = tuple[Evaluation, list[HistoryPoint]]


def evaluate_learner(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> Evaluation:
    return _load_evaluation(context, learner_version, version)[0]


def get_history(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> History:
    """The last point has the current evaluation, if the algorithm records values."""
    spec = learner_version.learner.spec
    if spec.evaluates or spec.traits.stepwise:
        current, points = _load_evaluation(context, learner_version, version)
        version, estimate = (
            current.version,
            np.array([current.value, current.lower, current.upper], float),
        )
        if math.isnan(estimate[0]) and spec.evaluates:  # the earlier values are invalid too
            points = [HistoryPoint(*point[:3]) for point in points]
        elif points:
            points = [*points[:-1], HistoryPoint(*points[-1][:3], *estimate.tolist())]
    else:
        with lock_tables(context, learner_version, version) as policy:
            version, points = policy.algorithm.version, list(policy.algorithm.history)
    return build_history(version, points)


def _load_evaluation(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> _EvaluationAndHistory:
    """Evaluate one version at a time. The requests that wait meanwhile share the result."""
    key = "evaluation", learner_version.learner.id
    with context.cache.get_key_lock(key):
        cached: CacheEntry[_EvaluationAndHistory] | None = context.cache.peek(key)
        cached_version = cached.value[0].version if cached else -1
        if (
            not cached
            or cached_version < learner_version.version
            or version not in (None, cached_version)
        ):
            evaluation, points = _compute_evaluation(context, learner_version, version)
            context.cache.put(key, cached := CacheEntry((evaluation, points), 200 * len(points)))
        return cached.value


def _compute_evaluation(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> _EvaluationAndHistory:
    learner, result, headroom = learner_version.learner, EvaluationResult(), math.nan
    with lock_tables(context, learner_version, version) as policy:
        algorithm = policy.algorithm
        version, counters, points = algorithm.version, algorithm.totals.copy(), algorithm.history[:]
        exact_inputs = learner.stored_mdp.has_dynamics and _get_policy_and_start_weights(policy)
        if importance_sampling.has_running_estimate(algorithm):
            result = importance_sampling.evaluate_start_value(algorithm)
        if (
            needs_log := importance_sampling.needs_log(algorithm)
        ) and not algorithm.HAS_EXPENSIVE_VALUES:
            algorithm = algorithm.copy()  # the others are copies already

    if needs_log:
        try:
            result = create_evaluator(
                context, learner, algorithm, EVALUATION_WINDOW
            ).evaluate_own_policy()
        except TooLarge as error:
            result = result._replace(reason=join_reasons(result.reason, str(error)))
    if reason := data_leakage.detect_data_leakage(context, learner, version):
        result = result.drop_estimates(reason)._replace(logged_value=result.logged_value)
    if isinstance(policy.reader, ModelBasedReader) and points and not learner.spec.evaluates:
        headroom = policy.reader.estimate_headroom()
    # Without the log, the mean return is known only if no episode has a missing tail.
    has_tails = learner.spec.average_reward or (
        learner.spec.bootstraps and counters[totals.TRUNCATED]
    )
    if math.isnan(result.logged_value) and counters[totals.EPISODES] and not has_tails:
        result = result._replace(logged_value=float(counters[totals.RETURN_MEAN]))
    exact_value = optimal_value = math.nan
    if exact_inputs:
        exact_value, optimal_value = mdps.compute_exact_values(
            context, learner.stored_mdp, learner.spec.gamma, *exact_inputs
        )
    evaluation = Evaluation(
        version=version,
        episodes=counters[totals.EPISODES],
        exact_value=exact_value,
        optimal_value=optimal_value,
        **result._replace(headroom=headroom)._asdict(),
    )
    return evaluation, points


def _get_policy_and_start_weights(policy: TabularPolicy) -> tuple[Floats | None, Floats]:
    """Index both by the MDP's states. Without `initial`, use the log's start distribution."""
    algorithm, mdp = policy.algorithm, policy.algorithm.mdp
    states = np.arange(mdp.states.size, dtype=np.int32)
    labels = mdp.states.decode(states) if mdp.open else []
    if mdp.open:
        states = algorithm.states.encode(labels)
    start_weights = algorithm.starts[states] if mdp.initial is None else mdp.initial
    if not algorithm.spec.evaluates:
        is_unknown = (states == UNKNOWN_INDEX)[:, None]
        illegal = policy.get_illegal_mask(states) | is_unknown & mdp.illegal[:-1]
        return policy.compute_probabilities(states, illegal, "greedy", None), start_weights
    if (target := algorithm.input_policy) is None:
        return None, start_weights  # mc_prediction does not know the behavior policy
    return target.get_rows(labels, mdp) if mdp.open else target.probabilities, start_weights
