"""Sutton and Barto, example 5.5 and figure 5.4: importance sampling with infinite variance.

The book runs 100 million episodes per run; this script runs 1 million.
"""

import numpy as np

from examples.books.environment import TERMINAL, Array, TabularEnvironment
from examples.books.experiment import Experiment, get_log_spaced_counts
from examples.books.plotting import BLUE, ORANGE, create_figure

OUTCOMES = {"left": [(0.9, "s", 0.0), (0.1, TERMINAL, 1.0)], "right": [(1.0, TERMINAL, 0.0)]}
LOOP = TabularEnvironment(["s"], list(OUTCOMES), 1, lambda _, action: OUTCOMES[action])
ALWAYS_LEFT = np.array([[1.0, 0.0]])


def compute_estimates(
    experiment: Experiment, run_count: int, episode_counts: list[int]
) -> dict[str, Array]:
    return experiment.run_importance_sampling(LOOP, ALWAYS_LEFT, 0, run_count, episode_counts)


def main() -> None:
    episode_counts = get_log_spaced_counts(1_000_000, 150)
    with Experiment() as experiment:
        curves = compute_estimates(experiment, 10, episode_counts)
    for estimator, curve in curves.items():
        print(f"{estimator}: ten runs end between {curve[-1].min():.3f} and {curve[-1].max():.3f}")
    with create_figure("infinite-variance", (6.4, 3)) as axes:
        axes.plot(episode_counts, curves["ordinary"], color=ORANGE, lw=0.8)[0].set_label("ordinary")
        axes.plot(episode_counts, curves["weighted"], color=BLUE, lw=1.5)[0].set_label("weighted")
        axes.set(xscale="log", xlim=(1, episode_counts[-1]), ylim=(0, 3), yticks=range(4))
        axes.set(xlabel="Episodes", ylabel="Estimate in ten runs (the truth is 1)")
        axes.legend(loc="upper right")


if __name__ == "__main__":
    main()
