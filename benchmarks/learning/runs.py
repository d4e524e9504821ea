"""Train an agent on simulated episodes and measure its learning costs and interval coverage."""

import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

import numpy as np

from benchmarks.learning import calibration
from benchmarks.learning.calibration import AgentEstimates, CoverageCounts
from benchmarks.learning.costs import LearningCosts, generate_episode_budgets, iter_cumulative_costs
from benchmarks.learning.dynamics import Floats, Ints
from benchmarks.learning.simulator import Episodes, simulate_episodes
from benchmarks.learning.tasks import Trial

MEASURES = ("steps", "lost", "intervals")
# The "early" coverage check uses the 9th budget from the end, at 1/16 of the episodes.
EARLY_BUDGET_OFFSET = 9
MAX_BATCH_EPISODES = 5000


class Agent(Protocol):
    """A learner that uses the task's state and action indices."""

    def learn(self, episodes: Episodes) -> None: ...

    def get_behavior_policy(self) -> Floats:
        """Return action probabilities by state. The simulator masks illegal actions."""

    def get_greedy_actions(self) -> Ints:
        """Return an action or `NO_ACTION` for each state."""

    def estimate_headroom(self) -> float:
        """Return a bound on the regret, or NaN. Only the `stopping` scenario needs it."""

    def get_estimates(self) -> AgentEstimates:
        """Return the value estimates. Only the `intervals` measure needs them."""


# Called with the task; scenarios also pass `LearnerSpec` fields as keywords.
AgentFactory = Callable[..., Agent]


class TrainingRun:
    """A training loop. Each on-policy batch has 5% of the episodes so far, and at least one."""

    def __init__(self, trial: Trial, agent: Agent, seed: int) -> None:
        self.trial, self.agent, self._rng = trial, agent, np.random.default_rng(seed)
        self.episode_count, self.step_count, self.score_sum = 0, 0, 0.0

    def run_batch(self, max_episodes: int) -> None:
        logged_policy = self.trial.logged_policy
        batch_size = min(
            max_episodes,
            max(1, self.episode_count // 20) if logged_policy is None else MAX_BATCH_EPISODES,
        )
        policy = self.agent.get_behavior_policy() if logged_policy is None else logged_policy
        episodes = simulate_episodes(self.trial.task, policy, batch_size, self._rng)
        self.episode_count += batch_size
        self.step_count += len(episodes.rewards)
        self.score_sum += episodes.scores.sum()
        self.agent.learn(episodes)

    def run_until(self, episode_count: int) -> None:
        while self.episode_count < episode_count:
            self.run_batch(episode_count - self.episode_count)

    def get_greedy_actions(self) -> Ints:
        return self.agent.get_greedy_actions()


class TrialResult(NamedTuple):
    costs: LearningCosts
    coverage_counts: dict[tuple[str, str], CoverageCounts]  # by ("early" or "late", quantity)
    cpu_seconds: float  # in this process, per seed


def run_trial(
    trial: Trial, create_agent: AgentFactory, seeds: range, measures: Collection[str] = MEASURES
) -> TrialResult:
    """Train on each seed. If `measures` is only "steps", stop once the tolerance is met."""
    budgets = list(generate_episode_budgets(trial.episode_count))
    stages = (
        {budgets[-EARLY_BUDGET_OFFSET:][0]: "early", budgets[-1]: "late"}
        if "intervals" in measures and not trial.is_average_reward
        else {}
    )
    start_time, coverage_counts = time.process_time(), {}
    runs = [
        TrainingRun(trial, create_agent(trial.task), seed) for seed in trial.expand_seeds(seeds)
    ]
    for budget, costs in iter_cumulative_costs(trial, runs):
        if budget in stages:
            counts_by_run = [
                calibration.measure_coverage(
                    trial.task, run.get_greedy_actions(), run.agent.get_estimates()
                )
                for run in runs
            ]
            for quantity in counts_by_run[0]:
                coverage_counts[stages[budget], quantity] = CoverageCounts.merge(
                    [counts[quantity] for counts in counts_by_run]
                )
        if set(measures) == {"steps"} and costs.steps < math.inf:
            break
    return TrialResult(costs, coverage_counts, (time.process_time() - start_time) / len(runs))
