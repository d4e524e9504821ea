"""The two costs of learning: steps to reach the regret tolerance, and online regret."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from statistics import mean, median
from typing import NamedTuple, Protocol

from benchmarks.learning.dynamics import Ints
from benchmarks.learning.tasks import Trial

SEED_COUNT = 5


class Runner(Protocol):
    """A learner and its simulator."""

    step_count: int
    score_sum: float

    def run_until(self, episode_count: int) -> None: ...

    def get_greedy_actions(self) -> Ints: ...


class LearningCosts(NamedTuple):
    """The field names are columns of peers.csv."""

    steps: float  # until the median seed's regret first met the task's tolerance; inf if never
    lost: float  # mean online regret per episode, divided by `regret_scale`
    regret: float  # of the median seed's greedy policy, at the end
    steps_played: float


def generate_episode_budgets(episode_count: int) -> Iterator[int]:
    """Yield the episode counts at which to evaluate: 6.25 · 2^(k/2), then `episode_count`."""
    for k in count():
        yield min(budget := round(6.25 * 2 ** (k / 2)), episode_count)
        if budget >= episode_count:
            return


def iter_cumulative_costs(
    trial: Trial, runners: Sequence[Runner]
) -> Iterator[tuple[int, LearningCosts]]:
    """Yield each budget with the costs so far, given one runner per seed.

    `lost` is averaged over the whole trial, as if the remaining episodes had no regret.
    """
    task, steps, regret = trial.task, math.inf, math.nan
    for budget in generate_episode_budgets(trial.episode_count):
        for runner in runners:
            runner.run_until(budget)
        steps_played = median(runner.step_count for runner in runners)
        if steps == math.inf or budget == trial.episode_count:
            regret = median(task.compute_regret(runner.get_greedy_actions()) for runner in runners)
            steps = min(steps, steps_played if regret <= task.tolerance else math.inf)
        total_regret = budget * task.optimal_score - mean(runner.score_sum for runner in runners)
        lost = total_regret / trial.episode_count / task.regret_scale
        yield budget, LearningCosts(steps, lost, regret, steps_played)
