"""The candidates of a tabular learner, and its evaluation as a comparison with one candidate."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from monteq.algorithms.base import SizeLimits
from monteq.algorithms.policies import make_deterministic_policy, select_greedy_actions
from monteq.algorithms.policy_snapshot import TabularPolicy
from monteq.algorithms.registry import create_tabular_algorithm
from monteq.algorithms.saved_policy import SavedPolicySnapshot
from monteq.algorithms.tabular import TabularAlgorithm
from monteq.algorithms.update import compute_delta, mark_terminal_episodes
from monteq.core.arrays import Floats, Ints
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.spaces import UNKNOWN_INDEX
from monteq.errors import InvalidInput, TooLarge, format_value
from monteq.evaluation.comparison_result import ComparisonResult
from monteq.evaluation.cross_fitting import EpisodeLog
from monteq.evaluation.importance_sampling import (
    evaluate_start_value,
    has_running_estimate,
    needs_log,
)
from monteq.evaluation.masked_states import CandidatePolicy
from monteq.evaluation.policy_comparison import PolicyProvider, TaskSpec, evaluate_candidates
from monteq.statistics.evaluation_result import EvaluationResult

TRAINING_CHUNK_STEPS = (
    1_000_000  # batches are merged to this size, as a learner may plan after each
)
_OWN_POLICY = "own"
_NO_LIMITS = SizeLimits(2**62, 2**62)


def index_batches(algorithm: TabularAlgorithm, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Convert stored batches to the learner's state indices."""
    for stored in batches:
        batch = replace(mark_terminal_episodes(algorithm.mdp, stored), measurements={})
        is_open = algorithm.mdp.open
        yield batch.remap_states(algorithm.states.encode(batch.labels), []) if is_open else batch


@dataclass
class LearnerEvaluator:
    """`algorithm` must not change meanwhile. `log` ends at its version."""

    algorithm: TabularAlgorithm
    log: EpisodeLog
    limits: SizeLimits = _NO_LIMITS

    @classmethod
    def from_batches(
        cls, algorithm: TabularAlgorithm, batches: Sequence[Batch]
    ) -> LearnerEvaluator:
        sizes = sum(batch.episodes for batch in batches), sum(batch.steps for batch in batches)
        return cls(
            algorithm,
            EpisodeLog(
                partial(index_batches, algorithm, batches), *sizes, algorithm.spec.bootstraps
            ),
        )

    def compare_candidates(
        self, candidates: Mapping[str, PolicyProvider], as_reward_rate: bool = False
    ) -> ComparisonResult:
        algorithm, mdp = self.algorithm, self.algorithm.mdp
        gamma = None if as_reward_rate else algorithm.spec.gamma
        task = TaskSpec(algorithm.states, mdp.actions, gamma, bool(mdp.binned_axes))
        return evaluate_candidates(self.log, task, candidates, self.limits)

    def evaluate_own_policy(self) -> EvaluationResult:
        """Evaluate the target policy, the greedy policy or, without either, the behavior policy."""
        algorithm, spec = self.algorithm, self.algorithm.spec
        candidates: dict[str, PolicyProvider] = {}
        if not spec.evaluates:
            candidates[_OWN_POLICY] = self.build_learned_candidate
        elif target := algorithm.input_policy:
            candidates[_OWN_POLICY] = partial(self.build_fixed_candidate, target, None, "")
        if has_running_estimate(algorithm):
            result = evaluate_start_value(algorithm)
            if not needs_log(algorithm):
                return result
            scores = self.compare_candidates({})
            if math.isnan(result.difference) and scores.logged:
                result = result._replace(logged_value=scores.evaluate_value(scores.logged).value)
        else:
            scores = self.compare_candidates(candidates)
            result = scores.to_evaluation(_OWN_POLICY)
        rate = result
        if not spec.average_reward:
            if not (scores.is_continuing and spec.bootstraps):
                return result
            scores = self.compare_candidates(candidates, as_reward_rate=True)
            rate = (
                scores.to_evaluation(_OWN_POLICY)
                if candidates
                else scores.evaluate_value(scores.logged)
            )
        return result._replace(
            reward_rate=rate.value, reward_rate_lower=rate.lower, reward_rate_upper=rate.upper
        )

    def build_fixed_candidate(
        self, policy: FixedPolicy, saved: SavedPolicySnapshot | None, pointer: str, states: Ints
    ) -> CandidatePolicy:
        """Select the policy's rows. A `saved` policy adds preferences, for masked best actions."""
        if (mdp := self.algorithm.mdp).open:
            labels = self.algorithm.states.decode(states)
            rows = policy.get_rows(labels, mdp)
            states = (saved.states if saved else policy.states).encode(labels)
            if not policy.is_complete and UNKNOWN_INDEX in states:
                missing = format_value(labels[int(states.argmin())])
                detail = f"leaves out states of the log, such as {missing}: add them, or"
                raise InvalidInput(f'{detail} "otherwise": "uniform"', pointer)
        else:
            rows = policy.probabilities[states]
        preferences = saved.policy.preferences[states] if saved else np.empty((len(rows), 0))
        return CandidatePolicy(rows[None], preferences[None])

    def build_learned_candidate(self, states: Ints) -> CandidatePolicy:
        """Return the served greedy policy, which a saved policy freezes, and those of the folds."""
        algorithms, illegal = (
            [self.algorithm, *self._fold_algorithms],
            self.algorithm.illegal[states, :-1],
        )
        preferences = np.stack([self._get_preferences(each, states) for each in algorithms])
        actions = (select_greedy_actions(table, illegal) for table in preferences)
        rows = [make_deterministic_policy(each, illegal) for each in actions]
        return CandidatePolicy(np.stack(rows), preferences)

    @cached_property
    def _fold_algorithms(self) -> list[TabularAlgorithm]:
        """For each fold, a learner with the same settings that is trained on the other folds."""
        source, mdp = self.algorithm, self.algorithm.mdp
        labels = source.states.decode(np.arange(source.states.size)) if mdp.open else []
        algorithms = [
            create_tabular_algorithm(mdp, source.spec, source.input_policy)
            for _ in range(self.log.fold_count)
        ]
        min_steps = 0 if source.spec.traits.batchwise else TRAINING_CHUNK_STEPS
        for batch, folds, _ in self.log.iter_folded_batches(min_steps):
            for fold, algorithm in enumerate(algorithms):
                if (is_training := folds != fold).any():
                    version = algorithm.version + 1
                    training = {version: replace(batch.select_episodes(is_training), labels=labels)}
                    delta, failures = compute_delta(algorithm, training, self.limits)
                    if failures:
                        raise TooLarge(*failures.values())
                    algorithm.apply_delta(delta, version)
        return algorithms

    def _get_preferences(self, algorithm: TabularAlgorithm, states: Ints) -> Floats:
        input_rows = None
        if (mdp := algorithm.mdp).open:
            labels, input_policy = self.algorithm.states.decode(states), algorithm.input_policy
            input_rows = input_policy.get_rows(labels, mdp) if input_policy else None
            states = algorithm.states.encode(labels)
        return TabularPolicy(algorithm).get_preferences(states, input_rows)
