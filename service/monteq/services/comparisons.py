"""Off-policy comparison of candidate policies on a learner's log."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.errors import InvalidInput
from monteq.evaluation.comparison_result import SelectedEstimate
from monteq.evaluation.cross_fitting import EpisodeLog
from monteq.evaluation.importance_sampling import evaluate_start_value, has_running_estimate
from monteq.formats import documents
from monteq.schemas.comparisons import Candidate, CompareRequest, Comparison
from monteq.services import data_leakage, policies
from monteq.services.batches import iter_log_chunks
from monteq.services.context import AppContext
from monteq.services.learner_creation import resolve_policy_input
from monteq.services.learners import Learner, LearnerVersion
from monteq.services.table_reads import lock_tables
from monteq.storage import batch_log, blobs, catalog, schema

if TYPE_CHECKING:  # these load SciPy, which would slow every start
    from monteq.evaluation.learners import LearnerEvaluator
    from monteq.evaluation.policy_comparison import PolicyProvider

READ_CHUNK_LIMIT = batch_log.LogSize(batches=500, steps=500_000)  # for each transaction
_WHOLE_LOG = batch_log.LogSize(batches=2**62, steps=2**62)
_WINDOW_HALF_LIVES = 2 / math.log(2)  # the window with the same mean age as exponential decay
_LEARNED_CANDIDATE = Candidate(learned=True)


def create_evaluator(
    context: AppContext,
    learner: Learner,
    algorithm: TabularAlgorithm,
    limit: batch_log.LogSize = _WHOLE_LOG,
) -> LearnerEvaluator:
    """`algorithm` is a copy. Open the latest batches of its log that are relevant and retained."""
    from monteq.evaluation.learners import LearnerEvaluator, index_batches

    total_steps, changed_at = map(int, algorithm.totals[[totals.STEPS, totals.CHANGED_AT_STEP]])
    relevant_steps, warnings = total_steps - changed_at, []
    if half_life := learner.spec.half_life_steps:
        relevant_steps = min(math.ceil(_WINDOW_HALF_LIVES * half_life), total_steps)
    with context.database.connect() as connection:
        row = catalog.get_by_name(connection, schema.learners, learner.spec.name)
    oldest = max(row.pruned_through, algorithm.version - limit.batches) + 1
    first, max_steps = algorithm.version + 1, min(relevant_steps, limit.steps)
    segment_count = step_count = 0
    while first > oldest and step_count < max_steps:
        with context.database.connect() as connection:
            start = max(first - READ_CHUNK_LIMIT.batches, oldest)
            receipts = batch_log.fetch_receipts(connection, learner.id, start, first - 1)
        first = start
        for receipt in sorted(receipts, key=lambda receipt: -receipt["sequence"]):
            if not receipt["failure"]:
                segment_count += receipt["episodes"]
                step_count += receipt["steps"]
            if step_count >= max_steps:
                first = receipt["sequence"]
                break

    used_steps = min(step_count, max_steps)
    if used_steps < relevant_steps and first == row.pruned_through + 1 > 1:
        warnings.append(f"batches 1 to {row.pruned_through} were pruned, and are left out")
    elif used_steps < relevant_steps:
        warnings.append(f"only the latest {used_steps:,} steps are used: /compare reads them all")
    elif used_steps < total_steps:
        cause = "half_life_steps is set" if half_life else "the environment changed before them"
        warnings.append(f"only the latest {used_steps:,} steps are used, since {cause}")
    sequences = range(first, algorithm.version + 1)
    log = EpisodeLog(
        lambda: index_batches(algorithm, _iter_applied_batches(context, learner, sequences)),
        segment_count,
        used_steps,
        learner.spec.bootstraps,
        step_count - used_steps,
        used_steps / max(relevant_steps, 1),
        tuple(warnings),
    )
    limits = SizeLimits(context.settings.max_cells, context.settings.max_model_transitions)
    return LearnerEvaluator(algorithm, log, limits)


def _iter_applied_batches(
    context: AppContext, learner: Learner, sequences: range
) -> Iterator[Batch]:
    for chunk in iter_log_chunks(context, learner.id, sequences, READ_CHUNK_LIMIT):
        yield from (blobs.unpack_batch(blob) for row, blob in chunk if not row["failure"])


def compare_policies(
    context: AppContext,
    learner_version: LearnerVersion,
    version: int | None,
    request: CompareRequest,
) -> Comparison:
    learner = learner_version.learner
    with lock_tables(context, learner_version, version) as tables:
        algorithm = tables.algorithm
        algorithm = algorithm if algorithm.HAS_EXPENSIVE_VALUES else algorithm.copy()
    evaluator, providers = create_evaluator(context, learner, algorithm), {}
    candidates, rejected, targets = request.candidates or {"learned": _LEARNED_CANDIDATE}, {}, set()
    for name, candidate in candidates.items():
        provider, policy = _resolve_candidate(context, learner, evaluator, name, candidate)
        if isinstance(provider, str):
            rejected[name] = SelectedEstimate(reason=provider)
            continue
        providers[name] = provider
        if policy and has_running_estimate(algorithm) and _is_same_policy(policy, learner.policy):
            targets.add(name)

    result = evaluator.compare_candidates(providers)
    estimates = {**result.selected_estimates, **rejected}
    result.selected_estimates = {name: estimates[name] for name in candidates}
    scores = {score.name: score for score in result.score_candidates()}
    for name in targets:
        # As in `/evaluation`, unless the learner's own estimator has a value without a verdict.
        own = evaluate_start_value(algorithm, max(result.scored_count, 1))
        if own.verdict or math.isnan(own.value):
            scores[name] = result.format_score(name, own, "importance_sampling")
    return Comparison(
        version=algorithm.version,
        episodes=result.episode_count,
        logged=result.summarize_value(result.logged),
        candidates=list(scores.values()),
        pairs=result.score_pairs(),
        warnings=result.warnings,
    )


def _is_same_policy(policy: FixedPolicy, other: FixedPolicy | None) -> bool:
    if other is None or policy.labels != other.labels:
        return False
    return np.array_equal(policy.probabilities, other.probabilities)


def _resolve_candidate(
    context: AppContext,
    learner: Learner,
    evaluator: LearnerEvaluator,
    name: str,
    candidate: Candidate,
) -> tuple[PolicyProvider | str, FixedPolicy | None]:
    """Return the candidate's provider or the reason to reject it, and its table if it is fixed."""
    pointer = documents.format_json_pointer(["candidates", name])
    if candidate.learned:
        if candidate != _LEARNED_CANDIDATE:
            raise InvalidInput("expected `learned` or a policy, not both", pointer)
        return evaluator.build_learned_candidate, None

    policy, saved_id = resolve_policy_input(context, candidate, learner.stored_mdp, pointer)
    log_version = learner.id, evaluator.algorithm.version
    if reason := data_leakage.detect_candidate_leakage(context, log_version, candidate, saved_id):
        return reason, policy
    stored = policies.get_policy_by_name(context, candidate.policy) if candidate.policy else None
    saved = stored.snapshot if stored and stored.stored_mdp.id == learner.stored_mdp.id else None
    return partial(evaluator.build_fixed_candidate, policy, saved, pointer), policy
