"""Measure the coverage of 95% confidence intervals, and how often they are reported.

    python -m benchmarks.coverage [decisions on-policy truncated ratios sepsis compare] [--runs 50]

Prints the tables of docs/evaluation.md. It calls the algorithms in process, without HTTP, because
a full run creates about 40,000 learners.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import Any, Self, get_args

import numpy as np

from benchmarks.comparison_coverage import LIMITS, measure_comparison_coverage
from benchmarks.interval_statistics import IntervalStatistics, print_table
from benchmarks.learning import tasks
from benchmarks.learning.dynamics import Floats
from benchmarks.synthetic_logs import (
    LOOP_GAMMA,
    LOOP_VALUE,
    Bandit,
    Chain,
    RandomGenerator,
    create_bandits,
    create_sepsis_target_policies,
    sample_self_loop_batch,
    sample_task_batch,
)
from monteq.algorithms.registry import create_tabular_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import Batch
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.evaluation.learners import LearnerEvaluator
from monteq.schemas.learners import Estimator, LearnerSpec
from monteq.schemas.mdps import MdpSpec
from monteq.statistics.evaluation_result import EvaluationResult

ESTIMATORS = get_args(Estimator)
MODEL_ALGORITHM = "empirical_model"
REWARD_TYPES = "steady", "final", "noise", "jackpot"
# (horizon, behavior probability of action 1, target probability of action 1)
CHAIN_SETTINGS = [
    *product((2, 10, 20), [0.5], (0.6, 0.7, 0.9, 1.0)),
    (10, 0.1, 0.2),
    (10, 0.02, 0.1),
]


class InProcessEvaluator:
    """A prediction learner without a server. `method` names an algorithm or an estimator."""

    def __init__(self, policy: Floats, gamma: float | None, method: str, **settings: Any) -> None:
        states, actions = ({"size": size} for size in policy.shape)
        objective = {"objective": "average_reward"} if gamma is None else {"gamma": gamma}
        self.mdp = mdp = Mdp(MdpSpec(name="task", states=states, actions=actions, **objective))
        if method in ESTIMATORS:
            method, settings["estimator"] = "off_policy_prediction", method
        if method != "mc_prediction":
            settings["target_policy"] = {}
        spec = LearnerSpec(name="learner", mdp="task", algorithm=method, **settings)
        self._algorithm = create_tabular_algorithm(mdp, spec, FixedPolicy(policy, [], True))
        self._batches: list[Batch] = []

    def apply_batch(self, batch: Batch) -> Self:
        self._batches.append(batch)
        version = len(self._batches)
        delta, _ = compute_delta(self._algorithm, {version: batch}, LIMITS)
        self._algorithm.apply_delta(delta, version)
        self.reader = self._algorithm.create_reader()
        return self

    def evaluate_policy(self) -> EvaluationResult:
        return LearnerEvaluator.from_batches(self._algorithm, self._batches).evaluate_own_policy()


def add_score(
    value_statistics: IntervalStatistics,
    difference_statistics: IntervalStatistics,
    score: EvaluationResult,
    true_value: float,
    true_difference: float,
) -> None:
    value_statistics.add_intervals(score.lower, score.upper, true_value)
    difference_statistics.add_intervals(
        score.difference_lower, score.difference_upper, true_difference
    )


def compute_cressie_read_interval(
    bandit: Bandit, batch: Batch, use_ratio_bounds: bool
) -> list[float]:
    """Compute Vowpal Wabbit's interval, optionally given the importance ratios' min and max."""
    from estimators.bandits.cressieread import Interval

    importance_ratios = bandit.target_policy / bandit.behavior_policy
    bounds = (
        {"wmin": importance_ratios.min(), "wmax": importance_ratios.max()}
        if use_ratio_bounds
        else {}
    )
    interval = Interval(**bounds, empirical_r_bounds=bandit.has_skewed_rewards)
    columns = batch.probabilities, batch.rewards, bandit.target_policy[batch.actions]
    for row in zip(*(column.tolist() for column in columns), strict=True):
        interval.add_example(*row)
    return list(interval.get())


def measure_bandit_coverage(run_count: int, rng: RandomGenerator) -> None:
    methods, rows, verdict_rows = ("weighted", "ordinary", "doubly_robust", MODEL_ALGORITHM), [], []
    for name, bandit in create_bandits().items():
        value_statistics = [IntervalStatistics() for _ in methods]
        difference_statistics = [IntervalStatistics() for _ in methods]
        peer_statistics = IntervalStatistics(), IntervalStatistics()
        for run_index in range(20 * run_count):
            batch = bandit.sample_batch(rng)
            for method, value, difference in zip(
                methods, value_statistics, difference_statistics, strict=True
            ):
                score = (
                    InProcessEvaluator(bandit.target_policy[None], 1, method)
                    .apply_batch(batch)
                    .evaluate_policy()
                )
                add_score(value, difference, score, bandit.target_value, bandit.value_difference)
            for use_ratio_bounds, peer in enumerate(
                peer_statistics if run_index < 4 * run_count else ()
            ):
                peer.add_intervals(
                    *compute_cressie_read_interval(bandit, batch, bool(use_ratio_bounds)),
                    bandit.target_value,
                )
        rows.append(
            [
                name,
                *(
                    statistics.format_with_width()
                    for statistics in (*value_statistics, *peer_statistics)
                ),
            ]
        )
        verdict_rates = (
            np.array([difference.wrong_sign_count, difference.correct_sign_count])
            / difference.requested_count
            for difference in difference_statistics
        )
        verdict_rows.append(
            [
                name,
                *(
                    f"{false_rate:.1%} false, {correct_rate:.0%} right"
                    for false_rate, correct_rate in verdict_rates
                ),
            ]
        )
    headers = [f"`{method}`" for method in methods]
    print_table(["Log", *headers, "Cressie-Read", "told the ratios' range"], rows)
    print_table(["Verdicts", *headers], verdict_rows)


def measure_on_policy_coverage(run_count: int, rng: RandomGenerator) -> None:
    state_count, rows = 50 * run_count, []
    batch = sample_self_loop_batch(state_count, 400, rng)
    for decay_settings in (
        {},
        {"recency": 2},
        {"recency": 8},
        {"step_size": 0.01},
        {"step_size": 0.1},
    ):
        statistics_by_visits = IntervalStatistics(), IntervalStatistics()
        for statistics, visits in zip(statistics_by_visits, ("first", "every"), strict=True):
            settings = {"visits": visits, **decay_settings}
            learner = InProcessEvaluator(
                np.ones((state_count, 1)), LOOP_GAMMA, "mc_prediction", **settings
            )
            statistics.add_estimates(
                *learner.apply_batch(batch).reader.compute_state_values(np.arange(state_count))[:2],
                LOOP_VALUE,
            )
        name = "".join(f"`{setting}` {value}" for setting, value in decay_settings.items())
        rows.append([name or "The plain mean", *statistics_by_visits])
    print_table(["Setting", "First visits", "Every visit"], rows)


def measure_truncated_coverage(run_count: int, rng: RandomGenerator) -> None:
    rows, episode_counts = [], (300, 3000)
    cases = ("machine", 5), ("machine", 50), ("inventory", 10), ("inventory", 40), ("river", 100)
    for name, time_limit in (*cases, ("ladder", 50), ("noisy-grid", 100)):
        task = replace(tasks.load_task(name), time_limit=time_limit)
        policy, states = task.build_uniform_policy(), np.arange(task.state_count)
        true_values = task.compute_true_values(policy)[0]
        state_value_statistics, sample_statistics, model_statistics = (
            [IntervalStatistics() for _ in episode_counts] for _ in range(3)
        )
        for _ in range(run_count):
            monte_carlo_learner, model_learner = (
                InProcessEvaluator(policy, task.gamma, method)
                for method in ("mc_prediction", MODEL_ALGORITHM)
            )
            for stage, count in enumerate(np.diff([0, *episode_counts])):
                batch = sample_task_batch(task, policy, count, rng)
                monte_carlo_learner.apply_batch(batch)
                state_value_statistics[stage].add_estimates(
                    *monte_carlo_learner.reader.compute_state_values(states)[:2], true_values
                )
                for statistics, learner in (
                    (sample_statistics, monte_carlo_learner),
                    (model_statistics, model_learner.apply_batch(batch)),
                ):
                    score = learner.evaluate_policy()
                    statistics[stage].add_intervals(
                        score.lower, score.upper, task.evaluate_policy(policy)
                    )
        rows.append(
            [name, time_limit, *state_value_statistics, *sample_statistics, *model_statistics]
        )
    quantities = "`values`", "`value`", "The model's `value`"
    headers = [f"{quantity}, {count:,}" for quantity in quantities for count in episode_counts]
    print_table(["Task", "Cut at", *headers], rows)


def measure_importance_sampling_coverage(run_count: int, rng: RandomGenerator) -> None:
    episode_counts, quantities = (100, 300, 1000, 5000), ("values", "q", "value", "difference")
    statistics_by_setting: dict[tuple[Any, ...], IntervalStatistics] = defaultdict(
        IntervalStatistics
    )
    for (horizon, behavior, target), reward_type, _ in product(
        CHAIN_SETTINGS, REWARD_TYPES, range(run_count)
    ):
        chain, states = Chain(horizon, reward_type, behavior), np.arange(horizon)
        policy = np.tile([1 - target, target], (horizon, 1))
        q, values = chain.compute_q(target), chain.compute_state_values(target)
        true_difference = values[0] - chain.compute_state_values(behavior)[0]
        batches = [chain.sample_batch(count, rng) for count in np.diff([0, *episode_counts])]
        # `final` and `jackpot` rewards are not Markov in the state, so a model is biased on them.
        for method in (*ESTIMATORS, *[MODEL_ALGORITHM] * (reward_type in ("steady", "noise"))):
            learner = InProcessEvaluator(policy, chain.gamma, method)
            for episode_count, batch in zip(episode_counts, batches, strict=True):
                reader = learner.apply_batch(batch).reader
                setting = horizon, behavior, target, episode_count, reward_type, method
                state_value_statistics, q_statistics, value_statistics, difference_statistics = (
                    statistics_by_setting[key, *setting] for key in quantities
                )
                if method != MODEL_ALGORITHM:
                    state_value_statistics.add_estimates(
                        *reader.compute_state_values(states)[:2], values
                    )
                    q_statistics.add_estimates(*reader.compute_action_values(states)[:2], q)
                add_score(
                    value_statistics,
                    difference_statistics,
                    learner.evaluate_policy(),
                    values[0],
                    true_difference,
                )

    def merge_matching(*pattern: object) -> IntervalStatistics:
        """Merge the matching settings. None is a wildcard that excludes `MODEL_ALGORITHM`."""
        return IntervalStatistics.merge(
            statistics
            for key, statistics in statistics_by_setting.items()
            if all(
                expected in (None, actual) for expected, actual in zip(pattern, key, strict=False)
            )
            and (MODEL_ALGORITHM in pattern or MODEL_ALGORITHM not in key)
        )

    headers = [f"`{quantity}`" for quantity in quantities]
    rows = [
        [*case, *(merge_matching(quantity, *case) for quantity in quantities)]
        for case in CHAIN_SETTINGS
    ]
    print_table(["Horizon", "Logger", "Target", *headers], rows)
    for title, names, wildcard_count in (
        ("Rewards", REWARD_TYPES, 4),
        ("Method", (*ESTIMATORS, MODEL_ALGORITHM), 5),
    ):
        rows = [
            [
                name,
                *(
                    merge_matching(quantity, *[None] * wildcard_count, name)
                    for quantity in quantities
                ),
            ]
            for name in names
        ]
        print_table([title, *headers], rows)
    for quantity in quantities:
        _print_undercovered_settings(
            {
                key: statistics
                for key, statistics in statistics_by_setting.items()
                if key[0] == quantity
            },
            quantity,
        )
    null_statistics = [
        statistics
        for key, statistics in statistics_by_setting.items()
        if key[0] == "difference" and "noise" in key
    ]
    false_verdict_rates = [
        statistics.wrong_sign_count / statistics.requested_count for statistics in null_statistics
    ]
    print(
        f"With no gain, {np.mean(false_verdict_rates):.1%} of verdicts are false; "
        f"at most {max(false_verdict_rates):.0%}.\n"
    )


def _print_undercovered_settings(
    statistics_by_setting: dict[tuple[Any, ...], IntervalStatistics], quantity: str
) -> None:
    """Print the settings whose coverage is more than two standard errors below 90%."""
    eligible = {
        key: statistics
        for key, statistics in statistics_by_setting.items()
        if statistics.reported_count >= 5
    }
    undercovered = [
        key
        for key, statistics in eligible.items()
        if statistics.coverage < 0.9 - 0.6 / statistics.reported_count**0.5
    ]
    print(
        f"`{quantity}`: {len(undercovered)} of {len(eligible):,} single settings "
        "fall clearly short of 90%."
    )
    for key in sorted(undercovered, key=lambda key: eligible[key].coverage)[:10]:
        print(*key, eligible[key], sep=", ")


def measure_sepsis_coverage(run_count: int, rng: RandomGenerator) -> None:
    task, target_policies = tasks.load_task(tasks.SEPSIS), create_sepsis_target_policies()
    methods = "weighted", "ordinary", MODEL_ALGORITHM
    true_values = {name: task.evaluate_policy(target) for name, target in target_policies.items()}
    value_statistics, difference_statistics = (
        defaultdict(IntervalStatistics),
        defaultdict(IntervalStatistics),
    )
    for _ in range(run_count):
        batch = sample_task_batch(task, target_policies["the clinicians"], 40_000, rng)
        for key in product(target_policies, methods):
            name, method = key
            score = (
                InProcessEvaluator(target_policies[name], task.gamma, method)
                .apply_batch(batch)
                .evaluate_policy()
            )
            true_difference = true_values[name] - true_values["the clinicians"]
            add_score(
                value_statistics[key],
                difference_statistics[key],
                score,
                true_values[name],
                true_difference,
            )
    for title, statistics_by_setting in (
        ("Value", value_statistics),
        ("Difference", difference_statistics),
    ):
        rows = [
            [name, *(statistics_by_setting[name, method].format_with_width() for method in methods)]
            for name in target_policies
        ]
        print_table([title, *(f"`{method}`" for method in methods)], rows)


SECTIONS = {
    "decisions": measure_bandit_coverage,
    "on-policy": measure_on_policy_coverage,
    "truncated": measure_truncated_coverage,
    "ratios": measure_importance_sampling_coverage,
    "sepsis": measure_sepsis_coverage,
    "compare": measure_comparison_coverage,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--runs", type=int, default=50, help="of each setting")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)!r}; expected one of {', '.join(SECTIONS)}")
    print("Each figure is how often the intervals that were given held the truth.\n")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options.runs, np.random.default_rng(0))


if __name__ == "__main__":
    main()
