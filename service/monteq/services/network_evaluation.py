"""`/evaluation`, `/history` and `/compare` of a `fitted_q` learner."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monteq.algorithms import totals
from monteq.algorithms.history import build_history
from monteq.algorithms.masks import mask_policy
from monteq.algorithms.network_snapshot import NetworkSnapshot, StateArrays, StatePolicy
from monteq.algorithms.update import mark_terminal_episodes
from monteq.core.coordinates import get_state_coordinates
from monteq.core.mdp import SUM_TOLERANCE
from monteq.core.spaces import encode_or_raise
from monteq.errors import Conflict, InvalidInput, MonteqError
from monteq.evaluation import function_approximation
from monteq.evaluation.comparison_result import (
    REASON_NO_EPISODES,
    ComparisonResult,
    SelectedEstimate,
)
from monteq.evaluation.cross_fitting import concatenate_batches
from monteq.evaluation.function_approximation import CrossFittedLog, LogPolicy
from monteq.formats import documents
from monteq.schemas.comparisons import Candidate, CompareRequest, Comparison, LoggedStates
from monteq.schemas.reads import Evaluation, History
from monteq.services import batches, data_leakage, learner_creation, mdps, networks, policies
from monteq.services.context import AppContext, CacheEntry
from monteq.services.inference import check_version
from monteq.services.learners import Learner, LearnerVersion
from monteq.statistics.evaluation_result import EvaluationResult
from monteq.statistics.standard_errors import join_reasons
from monteq.storage import batch_log, blobs, catalog, schema

# Only the latest batches within these limits are scored, which bounds a request's time and memory.
MAX_LOG_BATCHES, MAX_LOG_STEPS, MAX_LOG_CELLS = 20_000, 1_000_000, 20_000_000
_READ_CHUNK_LIMIT = batch_log.LogSize(batches=500, steps=500_000)  # for each transaction
_SERVED = "served"


class _ServedPolicy(NamedTuple):
    """The served policy at one version, and the Monte Carlo means of its segments."""

    snapshot: NetworkSnapshot
    episode_count: int  # of the whole log
    is_interactive: bool
    result: EvaluationResult
    score: EvaluationResult
    episode_length: EvaluationResult
    segment_count: int


class _LogWindow(NamedTuple):
    version: int
    first_sequence: int
    log: CrossFittedLog | None  # None if it has no batch

    @property
    def nbytes(self) -> int:
        return self.log.nbytes if self.log else 0


def _measure_served_policy(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> _ServedPolicy:
    learner = learner_version.learner
    algorithm = networks.get_current_network_state(context, learner_version)
    with algorithm.lock:
        check_version(algorithm.version, version)
        behavior = algorithm.behavior
        statistics = (
            algorithm.baseline_statistics
            if behavior.follows_baseline
            else algorithm.served_statistics
        )
        score = length = EvaluationResult()
        if not behavior.is_continuing:
            score = function_approximation.summarize_segments(statistics.score)
            length = function_approximation.summarize_segments(statistics.length)
        return _ServedPolicy(
            NetworkSnapshot(learner.mdp, algorithm.version, behavior, learner.baseline),
            int(algorithm.totals[totals.EPISODES]),
            algorithm.state.is_interactive,
            function_approximation.evaluate_segments(
                statistics, learner.spec.average_reward, behavior.is_continuing
            ),
            score,
            length,
            round(statistics.count),
        )


def evaluate_learner(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> Evaluation:
    learner = learner_version.learner
    served = _measure_served_policy(context, learner_version, version)
    if not (served.is_interactive or served.segment_count):
        served = _estimate_from_log(context, learner, served)
    reason = served.result.reason
    if served.snapshot.behavior.follows_baseline:
        reason = join_reasons(
            "the baseline is served until a network is shown to be better", reason
        )
    exact_value, optimal_value = _compute_exact_values(context, learner_version, served.snapshot)
    return Evaluation(
        version=served.snapshot.version,
        episodes=served.episode_count,
        exact_value=exact_value,
        optimal_value=optimal_value,
        score=served.score.value,
        score_lower=served.score.lower,
        score_upper=served.score.upper,
        episode_length=served.episode_length.value,
        episode_length_lower=served.episode_length.lower,
        episode_length_upper=served.episode_length.upper,
        evaluated_episodes=served.segment_count,
        **served.result._replace(reason=reason)._asdict(),
    )


def get_history(
    context: AppContext, learner_version: LearnerVersion, version: int | None
) -> History:
    """The values are Monte Carlo means only, since an estimate from a log takes several fits."""
    algorithm = networks.get_current_network_state(context, learner_version)
    with algorithm.lock:
        check_version(algorithm.version, version)
        return build_history(algorithm.version, algorithm.history)


def _estimate_from_log(
    context: AppContext, learner: Learner, served: _ServedPolicy
) -> _ServedPolicy:
    snapshot = served.snapshot
    if snapshot.served_policy is None:
        reason = "the learner has no policy yet"
        if snapshot.follows_external_baseline:
            reason = "only the client can evaluate an external baseline: use /compare"
        return served._replace(result=EvaluationResult(reason))
    with _lock_log_window(context, learner, snapshot.version) as window:
        key = "network evaluation", learner.id, window.first_sequence
        cached: CacheEntry[_ServedPolicy] | None = context.cache.peek(key)
        if cached and cached.value.snapshot.version == snapshot.version:
            return cached.value
        policy, log = None, window.log
        if log and snapshot.behavior.follows_baseline:
            policy = _bind_policy(snapshot.served_policy, log.states)
        scores = _score_candidates(window, {_SERVED: policy})
        served = served._replace(result=scores.to_evaluation(_SERVED))
        if log and not math.isnan(served.result.value):
            score, length = log.estimate_score_and_length(policy)
            served = served._replace(
                score=score, episode_length=length, segment_count=scores.episode_count
            )
        context.cache.put(key, CacheEntry(served))
        return served


def _compute_exact_values(
    context: AppContext, learner_version: LearnerVersion, snapshot: NetworkSnapshot
) -> tuple[float, float]:
    learner, mdp = learner_version.learner, learner_version.learner.mdp
    if not learner.stored_mdp.has_dynamics:
        return math.nan, math.nan
    if (start_weights := mdp.initial) is None:
        starts = networks.get_network_tables(context, learner_version).start_states
        start_weights = np.bincount(starts, minlength=mdp.states.size).astype(float)
    states = StateArrays.from_indices(mdp, np.arange(mdp.states.size))
    rows = states.compute_policy(snapshot.served_policy) if snapshot.served_policy else None
    gamma = learner.spec.gamma
    return mdps.compute_exact_values(context, learner.stored_mdp, gamma, rows, start_weights)


def compare_policies(
    context: AppContext,
    learner_version: LearnerVersion,
    version: int | None,
    request: CompareRequest,
) -> Comparison:
    learner = learner_version.learner
    candidates = request.candidates or {"learned": Candidate(learned=True)}
    # The log is append-only, so any earlier version can be scored.
    listed_versions = [
        item.logged_states.through for item in candidates.values() if item.logged_states
    ]
    version = min(listed_versions, default=None) if version is None else version
    version = learner_version.version if version is None else version
    if version > learner_version.version or set(listed_versions) - {version}:
        raise Conflict(
            f"the learner is at version {learner_version.version}, and all logged_states must be "
            f"of one version up to that, got {sorted({version, *listed_versions})}"
        )
    with _lock_log_window(context, learner, version) as window:
        resolved = {
            name: _resolve_candidate(context, learner, window, name, candidate)
            for name, candidate in candidates.items()
        }
        scores = _score_candidates(window, resolved)
    return Comparison(
        version=version,
        episodes=scores.episode_count,
        logged=scores.summarize_value(scores.logged),
        candidates=scores.score_candidates(),
        pairs=scores.score_pairs(),
        warnings=scores.warnings,
    )


def _score_candidates(
    window: _LogWindow, candidates: dict[str, LogPolicy | SelectedEstimate | None]
) -> ComparisonResult:
    scorable = {
        name: policy
        for name, policy in candidates.items()
        if not isinstance(policy, SelectedEstimate)
    }
    empty = SelectedEstimate(reason=REASON_NO_EPISODES)
    scores = window.log.compare_policies(scorable) if window.log else ComparisonResult({})
    scores.selected_estimates = {
        name: policy
        if isinstance(policy, SelectedEstimate)
        else scores.selected_estimates.get(name, empty)
        for name, policy in candidates.items()
    }
    if (skipped := window.first_sequence - 1) > 0:
        scores.warnings.append(
            f"batches 1 to {skipped} are left out: they were pruned, or are too old"
        )
    return scores


def _resolve_candidate(
    context: AppContext, learner: Learner, window: _LogWindow, name: str, candidate: Candidate
) -> LogPolicy | SelectedEstimate | None:
    """Return the candidate's policy, None for `learned`, or why it cannot be scored."""
    pointer, log = documents.format_json_pointer(["candidates", name]), window.log
    fields = candidate.model_dump(exclude={"learner", "version"})
    if (candidate.learned or candidate.logged_states) and len(fields) > 1:
        raise InvalidInput("expected only one of `learned`, `logged_states` and a policy", pointer)

    def check_leakage(saved_id: int | None) -> SelectedEstimate | None:
        log_version = learner.id, window.version
        reason = data_leakage.detect_candidate_leakage(context, log_version, candidate, saved_id)
        return SelectedEstimate(reason=reason) if reason else None

    if candidate.learned or log is None:
        return None
    if candidate.logged_states:
        listed = candidate.logged_states
        return check_leakage(None) or _bind_listed_rows(log, listed, window, pointer)
    policy: StatePolicy
    states, saved_id = log.states, None
    if candidate.policy and candidate.probabilities is None and candidate.greedy is None:
        with learner_creation.translate_reference_errors(f"{pointer}/policy", MonteqError):
            stored = policies.get_policy_by_name(context, candidate.policy)
            policy, saved_id = stored.network or stored.snapshot.policy.to_fixed_policy(), stored.id
            states = stored.convert_states(log.states, learner.mdp)
    else:
        policy, _ = learner_creation.resolve_policy_input(
            context, candidate, learner.stored_mdp, pointer
        )
    return check_leakage(saved_id) or _bind_policy(policy, states)


def _bind_policy(policy: StatePolicy, states: StateArrays) -> LogPolicy:
    return lambda steps: states.select(steps).compute_policy(policy)


def _bind_listed_rows(
    log: CrossFittedLog, listed: LoggedStates, window: _LogWindow, pointer: str
) -> LogPolicy:
    """`listed` ends with the window's steps, and may begin before them."""
    pointer, actions, step_count = f"{pointer}/logged_states", log.mdp.actions, log.batch.steps
    extra_count = len(listed.actions or listed.probabilities or ()) - step_count
    is_ambiguous = listed.actions and listed.probabilities
    if is_ambiguous or extra_count < 0 or (extra_count and window.first_sequence == 1):
        detail = f"expected either actions or probabilities, for each of {step_count:,} steps"
        raise InvalidInput(f"{detail}, got {step_count + extra_count:,}", pointer)
    if listed.actions:
        indices = encode_or_raise(actions, listed.actions, f"{pointer}/actions")[extra_count:]
        rows = 1.0 * (indices[:, None] == np.arange(actions.size))
    else:
        for index, row in enumerate(listed.probabilities or ()):
            if len(row) != actions.size or abs(sum(row) - 1) > SUM_TOLERANCE:
                detail = f"expected {actions.size} probabilities that add up to 1"
                raise InvalidInput(detail, f"{pointer}/probabilities/{index}")
        rows = np.array(listed.probabilities)[extra_count:]
    return lambda steps: mask_policy(rows[steps], log.states.illegal[steps])


@contextmanager
def _lock_log_window(context: AppContext, learner: Learner, version: int) -> Iterator[_LogWindow]:
    """Both routes share one window and its fold models, so that they agree."""
    key = "log window", learner.id
    with context.cache.get_key_lock(key):
        with context.database.connect() as connection:
            row = catalog.get_by_name(connection, schema.learners, learner.spec.name)
        window: _LogWindow | None = context.cache.peek(key)
        # `prune` shortens the log without changing the version.
        if not window or window.version != version or window.first_sequence <= row.pruned_through:
            window = _read_log_window(context, learner, version, row.pruned_through)
            context.cache.put(key, window)
        yield window


def _read_log_window(
    context: AppContext, learner: Learner, version: int, pruned_through: int
) -> _LogWindow:
    mdp = learner.mdp
    max_steps = min(MAX_LOG_STEPS, MAX_LOG_CELLS // (mdp.actions.size + len(mdp.state_dimensions)))
    if half_life := learner.spec.half_life_steps:  # the same mean age as under exponential decay
        max_steps = min(max_steps, math.ceil(2 * half_life / math.log(2)))
    with context.database.connect() as connection:
        first = max(pruned_through, version - MAX_LOG_BATCHES) + 1
        receipts = batch_log.fetch_receipts(connection, learner.id, first, version)
    step_counts = np.cumsum([receipt["steps"] for receipt in reversed(receipts)])
    batch_count = min(int(step_counts.searchsorted(max_steps)) + 1, len(receipts))
    sequences = range(version - batch_count + 1, version + 1)
    parts = [
        mark_terminal_episodes(mdp, blobs.unpack_batch(blob))
        for chunk in batches.iter_log_chunks(context, learner.id, sequences, _READ_CHUNK_LIMIT)
        for batch_row, blob in chunk
        if not batch_row["failure"]
    ]
    if not parts:
        return _LogWindow(version, sequences.start, None)
    coordinates = zip(*(get_state_coordinates(mdp, part) for part in parts), strict=True)
    measurements = {
        name: np.concatenate(arrays)[:, mdp.measured_axes]
        for name, arrays in zip(("states", "finals"), coordinates, strict=True)
        if mdp.measured_axes
    }
    batch = replace(concatenate_batches(parts), measurements=measurements)
    return _LogWindow(version, sequences.start, CrossFittedLog(mdp, learner.spec, batch))
