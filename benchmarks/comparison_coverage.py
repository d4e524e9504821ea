"""Coverage and error rates of /compare: the `compare` section of `benchmarks/coverage.py`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.interval_statistics import IntervalStatistics, print_table
from benchmarks.learning import tasks
from benchmarks.learning.dynamics import Floats
from benchmarks.synthetic_logs import RandomGenerator, sample_task_batch, sample_uniform_decisions
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.registry import create_tabular_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.evaluation.learners import LearnerEvaluator
from monteq.schemas.comparisons import CandidateScore
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

LIMITS = SizeLimits(10**9, 10**9)


class ComparisonCase(NamedTuple):
    """A generator of logs under the uniform behavior policy, with known true values."""

    name: str
    sample_batch: Callable[[RandomGenerator], Batch]
    compute_value: Callable[[Floats], float]
    gamma: float
    fixed_policy: Floats  # compared with the `learned` candidate
    run_multiplier: int = 2  # multiplies `--runs`


def _create_bandit_case(name: str, row_count: int, success_rates: Floats) -> ComparisonCase:
    sample_batch = partial(sample_uniform_decisions, row_count, success_rates)
    first_action_policy = np.eye(success_rates.shape[1])[np.zeros(len(success_rates), int)]
    return ComparisonCase(
        name,
        sample_batch,
        lambda policy: (policy * success_rates).sum(axis=1).mean(),
        1.0,
        first_action_policy,
        run_multiplier=10,
    )


def _create_episodic_case(name: str, episode_count: int, time_limit: int) -> ComparisonCase:
    task = replace(tasks.load_task(name), time_limit=time_limit)
    uniform_policy = task.build_uniform_policy()
    optimal_actions = task.optimal_q[: task.state_count].argmax(axis=1)
    mixed_policy = (uniform_policy + task.build_greedy_policy(optimal_actions)) / 2
    sample_batch = partial(sample_task_batch, task, uniform_policy, episode_count)
    return ComparisonCase(
        f"{name}, {episode_count:,} episodes",
        sample_batch,
        task.evaluate_policy,
        task.gamma,
        mixed_policy,
    )


def generate_cases() -> Iterator[ComparisonCase]:
    yield _create_bandit_case("No gain: 2,000 rows, 2 actions", 2000, np.full((1, 2), 0.3))
    yield _create_bandit_case(
        "No gain: 2,000 rows, 20 actions, 99% succeed", 2000, np.full((1, 20), 0.99)
    )
    yield _create_bandit_case(
        "No gain: 10,000 rows, 80 actions, 0.38%", 10_000, np.full((1, 80), 0.0038)
    )
    yield _create_bandit_case(
        "No gain: 8,000 rows, 40 states, 5 actions", 8000, np.full((40, 5), 0.3)
    )
    yield _create_bandit_case(
        "One of 4 actions succeeds 36% against 30%", 8000, 0.3 + 0.06 * np.eye(1, 4)
    )
    success_rates = np.random.default_rng(0).uniform(0.2, 0.5, (10, 4))
    yield _create_bandit_case("10 states, 4 actions, 20% to 50% succeed", 6000, success_rates)
    yield _create_episodic_case("Blackjack-v1", 20_000, 100)
    yield _create_episodic_case("FrozenLake-v1", 10_000, 1000)
    yield _create_episodic_case("machine", 300, 20)
    yield _create_episodic_case("inventory", 1000, 40)
    yield _create_episodic_case("noise", 500, 50)


def score_candidates(
    batch: Batch, gamma: float, fixed_policy: Floats
) -> tuple[list[CandidateScore], Floats]:
    """Return the scores of `fixed` and `learned`, and the policy learned from the whole batch."""
    states, actions = ({"size": size} for size in fixed_policy.shape)
    mdp = Mdp(MdpSpec(name="task", gamma=gamma, states=states, actions=actions))
    algorithm = create_tabular_algorithm(mdp, LearnerSpec(name="learner", mdp="task"))
    algorithm.apply_delta(compute_delta(algorithm, {1: batch}, LIMITS)[0], 1)
    evaluator = LearnerEvaluator.from_batches(algorithm, [batch])
    fixed = partial(evaluator.build_fixed_candidate, FixedPolicy(fixed_policy, [], True), None, "")
    comparison = evaluator.compare_candidates(
        {"fixed": fixed, "learned": evaluator.build_learned_candidate}
    )
    learned = evaluator.build_learned_candidate(np.arange(len(fixed_policy), dtype=np.int32))
    return comparison.score_candidates(), learned.probabilities[0]


def measure_comparison_coverage(run_count: int, rng: RandomGenerator) -> None:
    """Print coverage and power for each case. Odd runs omit the behavior probabilities."""
    rows = []
    for case in generate_cases():
        value_statistics = IntervalStatistics(), IntervalStatistics()
        difference_statistics = IntervalStatistics(), IntervalStatistics()
        false_verdict_runs = 0
        behavior_value = case.compute_value(
            np.full(case.fixed_policy.shape, 1 / case.fixed_policy.shape[1])
        )
        for run_index in range(case.run_multiplier * run_count):
            batch = case.sample_batch(rng)
            batch = replace(batch, probabilities=np.empty(0)) if run_index % 2 else batch
            scores, learned_policy = score_candidates(batch, case.gamma, case.fixed_policy)
            true_values = map(case.compute_value, (case.fixed_policy, learned_policy))
            previous_wrong_sign_count = IntervalStatistics.merge(
                difference_statistics
            ).wrong_sign_count
            for score, true_value, value, difference in zip(
                scores, true_values, value_statistics, difference_statistics, strict=True
            ):
                value.add_intervals(score.lower, score.upper, true_value)
                difference.add_intervals(
                    score.difference_lower, score.difference_upper, true_value - behavior_value
                )
            false_verdict_runs += (
                IntervalStatistics.merge(difference_statistics).wrong_sign_count
                > previous_wrong_sign_count
            )
        power_cells = (
            f"{difference.correct_sign_count / difference.requested_count:.0%}"
            for difference in difference_statistics
        )
        coverage_cells = (value.format_with_width() for value in value_statistics)
        rows.append(
            [
                case.name,
                *coverage_cells,
                *power_cells,
                f"{false_verdict_runs / (case.run_multiplier * run_count):.1%}",
            ]
        )
    headers = "Fixed: covered", "`learned`: covered", "Fixed: decided", "`learned`: decided"
    print_table(["Log", *headers, "A false verdict"], rows)
