"""Usage scenarios: warm start from a heuristic, recovery from drift, and early stopping.

The field names of the results are printed as labels.
"""

import math
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.learning import ablation_tasks, custom_tasks
from benchmarks.learning.costs import iter_cumulative_costs
from benchmarks.learning.dynamics import Ints
from benchmarks.learning.runs import AgentFactory, TrainingRun
from benchmarks.learning.tasks import TRIALS, Trial
from monteq.client.gymnasium.training import EVALUATION_GROWTH_FACTOR, FIRST_EVALUATION_STEPS

HEURISTIC_POLICIES: dict[str, Callable[[], Ints]] = {
    "lost-sales": custom_tasks.create_lost_sales_heuristic,
    "machine": custom_tasks.create_machine_heuristic,
    "zipkin": ablation_tasks.create_zipkin_heuristic,
    "perishables": ablation_tasks.create_perishables_heuristic,
    "dispatch": ablation_tasks.create_dispatch_heuristic,
}
TRIAL_BEFORE_CHANGE = Trial(custom_tasks.create_lost_sales, 1131)
TRIAL_AFTER_CHANGE = Trial(partial(custom_tasks.create_lost_sales, mean_demand=6), 1131)
RECOVERY_REGRET_THRESHOLD = 0.1
# In the first seven, the optimal policy needs a long stochastic path that is easily missed.
EARLY_STOPPING_TASKS = (
    *("river", "forest", "chain", "mine", "corridor", "RiverSwim", "ladder"),
    *("machine", "offers", "inventory", "rooms", "admission"),
)
HEADROOM_THRESHOLD = 0.05  # relative to the estimated value


class WarmStartResult(NamedTuple):
    """All fields are divided by the task's `regret_scale`."""

    rule_regret: float
    worst_fall: float  # the greedy policy's maximum regret above the heuristic's, on any seed
    lost: float
    lost_from_cold: float
    final_regret: float


def measure_warm_start(
    name: str, create_agent: AgentFactory, seeds: range, setting: str = "baseline"
) -> WarmStartResult:
    trial, heuristic = TRIALS[name], HEURISTIC_POLICIES[name]()
    settings = {setting: {"greedy": heuristic.tolist()}}
    warm_runs = [
        _RegretTrackingRun(trial, create_agent(trial.task, **settings), seed) for seed in seeds
    ]
    cold_runs = [TrainingRun(trial, create_agent(trial.task), seed) for seed in seeds]
    costs, cold_costs = (
        list(iter_cumulative_costs(trial, runs))[-1][1] for runs in (warm_runs, cold_runs)
    )
    heuristic_regret = trial.task.compute_regret(heuristic)
    max_excess_regret = max(run.worst_regret for run in warm_runs) - heuristic_regret
    return WarmStartResult(
        heuristic_regret, max_excess_regret, costs.lost, cold_costs.lost, costs.regret
    )


class _RegretTrackingRun(TrainingRun):
    worst_regret = 0.0

    def run_batch(self, max_episodes: int) -> None:
        super().run_batch(max_episodes)
        self.worst_regret = max(
            self.worst_regret, self.trial.task.compute_regret(self.get_greedy_actions())
        )


class DriftRecoveryResult(NamedTuple):
    regret_before: float
    recovery: float  # episodes until regret is within 10% again, relative to those before the drift
    final_regret: float


def measure_drift_recovery(create_agent: AgentFactory, seeds: range) -> DriftRecoveryResult:
    """Triple the demand halfway through training, and report the median seed's results."""
    runs = [
        TrainingRun(TRIAL_BEFORE_CHANGE, create_agent(TRIAL_BEFORE_CHANGE.task), seed)
        for seed in seeds
    ]
    for run in runs:
        run.run_until(TRIAL_BEFORE_CHANGE.episode_count)
    regret_before = median(
        TRIAL_BEFORE_CHANGE.task.compute_regret(run.get_greedy_actions()) for run in runs
    )
    recovery = math.inf
    while runs[0].episode_count < 2 * TRIAL_BEFORE_CHANGE.episode_count:
        for run in runs:
            run.trial = TRIAL_AFTER_CHANGE
            run.run_batch(2 * TRIAL_BEFORE_CHANGE.episode_count - run.episode_count)
        regret = median(
            TRIAL_AFTER_CHANGE.task.compute_regret(run.get_greedy_actions()) for run in runs
        )
        if regret <= RECOVERY_REGRET_THRESHOLD:
            recovery = min(recovery, runs[0].episode_count / TRIAL_BEFORE_CHANGE.episode_count - 1)
    return DriftRecoveryResult(regret_before, recovery, regret)


class EarlyStoppingResult(NamedTuple):
    stopped: float  # fraction of runs that stopped within the trial's episodes
    too_soon: float  # fraction of runs that stopped with true headroom above the threshold
    steps: float  # of the median run


def measure_early_stopping(
    name: str, create_agent: AgentFactory, seeds: range
) -> EarlyStoppingResult:
    """Apply the stopping rule of `monteq train --headroom 5%` on each seed."""
    trial, step_counts, premature_count = TRIALS[name], [], 0
    for seed in seeds:
        run = TrainingRun(trial, create_agent(trial.task), seed)
        allowed_headroom = _run_until_headroom_threshold(run)
        step_counts.append(run.step_count if allowed_headroom < math.inf else math.inf)
        premature_count += (
            trial.task.compute_regret(run.get_greedy_actions()) * trial.task.regret_scale
            > allowed_headroom
        )
    return EarlyStoppingResult(
        1 - step_counts.count(math.inf) / len(seeds),
        premature_count / len(seeds),
        median(step_counts),
    )


def _run_until_headroom_threshold(run: TrainingRun) -> float:
    """Train until the rule fires and return its absolute threshold, or inf if it never does."""
    next_evaluation_step = float(FIRST_EVALUATION_STEPS)
    while run.episode_count < run.trial.episode_count:
        run.run_batch(run.trial.episode_count - run.episode_count)
        if run.step_count >= next_evaluation_step:
            next_evaluation_step = EVALUATION_GROWTH_FACTOR * run.step_count
            # Estimating the value is slow, so skip it unless twice the largest one would stop.
            max_value = 2 * max(map(abs, run.trial.task.value_range))
            if (headroom := run.agent.estimate_headroom()) <= HEADROOM_THRESHOLD * max_value:
                allowed_headroom = HEADROOM_THRESHOLD * abs(run.agent.get_estimates().value)
                if headroom <= allowed_headroom:
                    return allowed_headroom
    return math.inf
