"""Measure how often a greedy action that the service reports as settled is suboptimal.

python -m benchmarks.settled [--task Blackjack-v1] [--seeds 20] [ALGORITHM ...]
"""

import argparse

import numpy as np

from benchmarks.learning.agents import InProcessAgent
from benchmarks.learning.dynamics import Task
from benchmarks.learning.runs import TrainingRun
from benchmarks.learning.tasks import TRIALS
from monteq.schemas.algorithms import TABULAR_ALGORITHMS
from monteq.statistics.action_significance import find_rival_actions

EPISODE_FRACTIONS = [1 / 100, 1 / 30, 1 / 10, 1 / 3, 1, 3]  # of the trial's `episode_count`


def count_settled_states(agent: InProcessAgent, task: Task) -> tuple[int, int, int]:
    """Count the visited states, the settled states, and the settled but suboptimal states."""
    greedy_actions, estimates = agent.get_greedy_actions(), agent.get_estimates()
    has_data = estimates.visits.any(axis=1)
    has_rival = find_rival_actions(
        estimates.q,
        estimates.q_standard_errors,
        estimates.visits,
        ~task.illegal_mask,
        greedy_actions,
    ).any(axis=1)
    is_settled, optimal_q = has_data & ~has_rival, task.optimal_q[: task.state_count]
    is_suboptimal = ~np.isclose(
        optimal_q[np.arange(task.state_count), greedy_actions], optimal_q.max(axis=1)
    )
    return has_data.sum(), is_settled.sum(), (is_settled & is_suboptimal).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*")
    parser.add_argument("--task", default="Blackjack-v1", choices=TRIALS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    trial = TRIALS[options.task]
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    exploring_algorithms = [name for name, traits in TABULAR_ALGORITHMS.items() if traits.explores]
    for algorithm in options.algorithms or exploring_algorithms:
        runs = [
            TrainingRun(trial, InProcessAgent(trial.task, algorithm=algorithm), seed)
            for seed in seeds
        ]
        for fraction in EPISODE_FRACTIONS:
            for run in runs:
                run.run_until(episode_count := round(fraction * trial.episode_count))
            visited_count, settled_count, suboptimal_count = np.sum(
                [count_settled_states(run.agent, trial.task) for run in runs], axis=0
            )
            print(
                f"{algorithm:20}{episode_count:>9,} episodes: "
                f"{settled_count / visited_count:4.0%} settled; "
                f"{suboptimal_count:,} of those {settled_count:,} wrong "
                f"({suboptimal_count / max(settled_count, 1):.2%})"
            )


if __name__ == "__main__":
    main()
