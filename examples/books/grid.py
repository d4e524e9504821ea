"""Zhao's 5×5 grid: MC Basic (figure 5.4), exploring starts, and ε-greedy policies (figure 5.7)."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from examples.books.environment import Array, Outcome, TabularEnvironment
from examples.books.experiment import Experiment
from examples.books.plotting import create_figure
from monteq.client import Learner

Cell = tuple[int, int]  # row and column, from 1
CELLS = list(product(range(1, 6), repeat=2))
MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1), "stay": (0, 0)}
TARGET, FORBIDDEN = (4, 3), [(2, 2), (2, 3), (3, 3), (4, 2), (4, 4), (5, 2)]
REWARDS = {TARGET: 1} | dict.fromkeys(FORBIDDEN, -10)
PAIR_COUNT = len(CELLS) * len(MOVES)


def _list_outcomes(cell: Cell, move: str) -> list[Outcome]:
    next_cell = cell[0] + MOVES[move][0], cell[1] + MOVES[move][1]
    return [(1, next_cell, REWARDS.get(next_cell, 0)) if next_cell in CELLS else (1, cell, -1)]


GRID = TabularEnvironment(CELLS, list(MOVES), 0.9, _list_outcomes)


def train_mc_basic(experiment: Experiment, length: int, rounds: int = 20) -> Learner:
    """Run policy iteration: each batch has one episode of `length` from every (state, action)."""
    stay_policy = {"greedy": [GRID.actions.index("stay")] * len(CELLS)}
    learner = experiment.create_learner(
        experiment.create_mdp(**GRID.get_spec()), "mc_basic", initial_policy=stay_policy
    )
    for _ in range(rounds):
        experiment.send_exploring_starts(GRID, learner, PAIR_COUNT, length)
    return learner


def train_exploring_starts(experiment: Experiment, rounds: int, **settings: Any) -> Learner:
    learner = experiment.create_learner(
        experiment.create_mdp(**GRID.get_spec()), "mc_exploring_starts", **settings
    )
    for _ in range(rounds):
        experiment.send_exploring_starts(GRID, learner, PAIR_COUNT, max_steps=50)
    return learner


def train_epsilon_greedy(experiment: Experiment, epsilon: float, rounds: int) -> Learner:
    """Train without exploring starts, so that only ε provides exploration."""
    settings = {"epsilon": epsilon, "visits": "every", "recency": 8}
    learner = experiment.create_learner(
        experiment.create_mdp(**GRID.get_spec()), "mc_epsilon_greedy", **settings
    )
    for _ in range(rounds):
        policy, starts = learner.policy("behavior").probabilities, np.arange(1000) % len(CELLS)
        learner.send_arrays(**GRID.sample_episodes(policy, starts, experiment.rng, max_steps=50))
    return learner


def _draw_panel(axes: Any, title: str, greedy: Sequence[int], values: Array) -> None:
    colors = {TARGET: (0.62, 0.83, 0.96)} | dict.fromkeys(FORBIDDEN, (0.99, 0.8, 0.55))
    axes.imshow(np.reshape([colors.get(cell, (1, 1, 1)) for cell in CELLS], (5, 5, 3)))
    for (row, column), action, value in zip(CELLS, greedy, values, strict=True):
        label = f"{round(value, 1) + 0.0:.1f}".replace("-", "−")
        axes.text(column - 1, row - 1.18, "↑→↓←○"[action], ha="center", va="center", size=10)
        axes.text(column - 1, row - 0.73, label, ha="center", va="center", size=7.5)
    edges = np.arange(6) - 0.5
    axes.hlines(edges, -0.5, 4.5, color="#999999", lw=0.6, clip_on=False)
    axes.vlines(edges, -0.5, 4.5, color="#999999", lw=0.6, clip_on=False)
    axes.set_title(title)
    axes.set_axis_off()


def _draw_figure(
    name: str, experiment: Experiment, learners: dict[str, Learner], epsilons: Sequence[float]
) -> None:
    """Draw each learner's policy and values, and print their error against the ε-optimal ones."""
    with create_figure(name, (2.3 * len(learners), 2.5), 1, len(learners)) as grid:
        for axes, (title, learner), epsilon in zip(grid, learners.items(), epsilons, strict=True):
            greedy, values = learner.policy().greedy, learner.values().values
            solution = experiment.client.solution(learner.mdp_name, epsilon=epsilon)
            optimal_count = np.isclose(
                solution.q[range(len(CELLS)), greedy], solution.q.max(axis=1)
            ).sum()
            max_error = np.abs(values - solution.values).max()
            print(
                f"{title}: {optimal_count} of 25 actions are best; "
                f"values within {max_error:.2g} of exact"
            )
            _draw_panel(axes, title, greedy, values)


def main() -> None:
    with Experiment() as experiment:
        learners = {
            f"Episodes of length {length}": train_mc_basic(experiment, length)
            for length in (1, 4, 100)
        }
        _draw_figure("grid-basic", experiment, learners, [0] * 3)
        learners = {
            "The plain mean": train_exploring_starts(experiment, 200),
            "recency 8": train_exploring_starts(experiment, 200, recency=8),
        }
        _draw_figure("grid-exploring-starts", experiment, learners, [0] * 2)
        epsilons = 0.1, 0.2, 0.5
        learners = {
            f"ε = {epsilon}": train_epsilon_greedy(experiment, epsilon, 1000)
            for epsilon in epsilons
        }
        _draw_figure("grid-epsilon-greedy", experiment, learners, epsilons)


if __name__ == "__main__":
    main()
