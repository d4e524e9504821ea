"""Zhao, section 5.1: the mean of a coin that pays 1 or −1."""

import numpy as np

from examples.books.environment import Array
from examples.books.experiment import Experiment
from examples.books.plotting import BLUE, GREY, create_figure


def flip_coins(experiment: Experiment, flip_count: int) -> tuple[Array, Array, Array]:
    """Return the flips, and the estimate and its standard error after each one."""
    learner = experiment.create_learner(
        experiment.create_mdp(states=1, actions=1, gamma=1), "mc_prediction"
    )
    flips, estimates = experiment.rng.choice([-1, 1], flip_count), []
    for reward in flips:
        learner.send([{"states": [0], "rewards": [reward]}])
        evaluation = learner.evaluation()
        estimates.append((evaluation.value, evaluation.standard_error))
    means, errors = np.array(estimates, float).T
    return flips, means, errors


def main() -> None:
    with Experiment() as experiment:
        flips, means, errors = flip_coins(experiment, 200)
    print(f"after {len(flips)} flips: {means[-1]:.3f} ± {errors[-1]:.3f}")
    counts = np.arange(1, len(flips) + 1)
    with create_figure("coin", (6.4, 2.5)) as axes:
        axes.plot(counts, flips, ".", color=GREY, markersize=2.5, label="flips")
        axes.plot(counts, means, color=BLUE, label="value")
        band = means - 1.96 * errors, means + 1.96 * errors
        axes.fill_between(counts, *band, color=BLUE, alpha=0.15, lw=0, label="95% interval")
        axes.axhline(0, color=GREY, lw=0.7, ls="--")
        axes.set(xlabel="Flips", xlim=(0, len(flips)), ylim=(-1.1, 1.1), yticks=[-1, 0, 1])
        axes.legend(ncols=3, loc="upper right", bbox_to_anchor=(1, 0.93))


if __name__ == "__main__":
    main()
