"""Sutton and Barto's Blackjack: figures 5.1, 5.2 and 5.3.

The deck is infinite and the dealer sticks on 17. A natural counts as any other 21.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np

from examples.books.environment import TERMINAL, Array, Outcome, TabularEnvironment
from examples.books.experiment import Experiment, get_log_spaced_counts
from examples.books.plotting import BLUE, ORANGE, create_figure
from monteq.client import Learner

Hand = tuple[int, bool]  # the sum, and whether it has a usable ace (one that counts as 11)
EMPTY_HAND: Hand = 0, False
DECK = [*range(1, 11), 10, 10, 10]
PLAYER_SUMS, DEALER_CARDS = range(12, 22), range(1, 11)
SHAPE = 2, len(PLAYER_SUMS), len(DEALER_CARDS)  # usable ace first, as in the book's figures
TITLES = "Usable ace", "No usable ace"
BOOK_VALUE = -0.27726


def _add_card(hand: Hand, card: int) -> Hand:
    hard_total = hand[0] + card - (10 if hand[1] else 0)
    usable = hard_total < 12 and (hand[1] or card == 1)
    return hard_total + (10 if usable else 0), usable


@cache
def _compute_final_hands(min_total: int, hand: Hand) -> Counter[Hand]:
    """Return the distribution of final hands when drawing to `hand` until `min_total`."""
    distribution: Counter[Hand] = Counter({hand: 1} if hand[0] >= min_total else {})
    for card in DECK if hand[0] < min_total else ():
        distribution.update(
            {
                final_hand: probability / len(DECK)
                for final_hand, probability in _compute_final_hands(
                    min_total, _add_card(hand, card)
                ).items()
            }
        )
    return distribution


def _iter_outcomes(state: tuple[Hand, int], action: str) -> Iterator[Outcome]:
    hand, dealer_card = state
    if action == "hit":
        for next_hand, count in Counter(_add_card(hand, card) for card in DECK).items():
            probability = count / len(DECK)
            yield (
                (probability, TERMINAL, -1)
                if next_hand[0] > 21
                else (probability, (next_hand, dealer_card), 0)
            )
    else:
        for (dealer, _), probability in _compute_final_hands(
            17, _add_card(EMPTY_HAND, dealer_card)
        ).items():
            yield probability, TERMINAL, 1 if dealer > 21 else np.sign(hand[0] - dealer)


STATES = [
    ((total, ace), dealer_card)
    for ace, total, dealer_card in product((True, False), PLAYER_SUMS, DEALER_CARDS)
]
BLACKJACK = TabularEnvironment(STATES, ["stick", "hit"], 1, _iter_outcomes)
START_PROBABILITIES = [
    _compute_final_hands(12, EMPTY_HAND)[hand] * DECK.count(dealer_card) / len(DECK)
    for hand, dealer_card in STATES
]
STICK_ON_20 = np.array([[total >= 20, total < 20] for (total, _), _ in STATES], float)
SOFT_13_AGAINST_2 = STATES.index(((13, True), 2))


def estimate_values(experiment: Experiment, episode_counts: list[int]) -> list[Array]:
    """Figure 5.1: the values of sticking only on 20 or 21, after each of `episode_counts`."""
    learner, surfaces = (
        experiment.create_learner(experiment.create_mdp(**BLACKJACK.get_spec()), "mc_prediction"),
        [],
    )
    for hand_count in np.diff([0, *episode_counts]):
        starts = experiment.rng.choice(len(STATES), hand_count, p=START_PROBABILITIES)
        learner.send_arrays(**BLACKJACK.sample_episodes(STICK_ON_20, starts, experiment.rng))
        surfaces.append(learner.values().values.reshape(SHAPE))
    return surfaces


def compute_exact_value(experiment: Experiment, policy: Array, state: int) -> float | None:
    mdp = experiment.create_mdp(
        **BLACKJACK.get_spec(), initial={"states": [state], "probabilities": [1]}
    )
    learner = experiment.create_learner(
        mdp, "off_policy_prediction", target_policy={"probabilities": policy}
    )
    return learner.evaluation().exact_value


def train_exploring_starts(experiment: Experiment, batch_sizes: list[int]) -> Learner:
    """Figure 5.2: Monte Carlo with exploring starts, initialized to STICK_ON_20."""
    learner = experiment.create_learner(
        experiment.create_mdp(**BLACKJACK.get_spec()),
        "mc_exploring_starts",
        initial_policy={"probabilities": STICK_ON_20},
    )
    for hand_count in batch_sizes:
        experiment.send_exploring_starts(BLACKJACK, learner, hand_count)
    return learner


def compute_squared_errors(
    experiment: Experiment, run_count: int, episode_counts: list[int]
) -> dict[str, Array]:
    """Figure 5.3: one state's off-policy error. As in the book, a missing estimate counts as 0."""
    curves = experiment.run_importance_sampling(
        BLACKJACK, STICK_ON_20, SOFT_13_AGAINST_2, run_count, episode_counts
    )
    return {
        estimator: ((np.nan_to_num(curve) - BOOK_VALUE) ** 2).mean(axis=1)
        for estimator, curve in curves.items()
    }


def _draw_values(experiment: Experiment) -> None:
    episode_counts = [10_000, 500_000]
    surfaces = estimate_values(experiment, episode_counts)
    with create_figure("blackjack-values", (6.4, 5), 2, 2, subplot_kw={"projection": "3d"}) as grid:
        for (row, column), axes in np.ndenumerate(grid):
            style = {"cmap": "RdBu", "vmin": -1.2, "vmax": 1.2, "edgecolor": "#333333", "lw": 0.3}
            axes.plot_surface(
                *np.meshgrid(DEALER_CARDS, PLAYER_SUMS), surfaces[column][row], **style
            )
            axes.set(zlim=(-1, 1), zticks=[-1, 0, 1], yticks=[12, 21])
            axes.set_xticks([1, 10], ["A", "10"])
            axes.set_xlabel("Dealer shows", labelpad=-8)
            axes.set_ylabel("Player's sum", labelpad=-8)
            axes.tick_params(pad=-2)
            axes.set_box_aspect((1, 1, 0.5), zoom=1.05)
            axes.set_title(f"{TITLES[row]}, {episode_counts[column]:,} hands", y=0.97)


def _draw_policy(experiment: Experiment) -> None:
    batch_sizes = [4_000] * 25 + [100_000] * 99
    learner = train_exploring_starts(experiment, batch_sizes)
    solution = experiment.client.solution(learner.mdp_name)
    hits, values = np.array(learner.policy().greedy), learner.values().values
    suboptimal_states = np.flatnonzero(hits != solution.greedy)
    optimal_count = len(STATES) - len(suboptimal_states)
    print(f"after {sum(batch_sizes):,} hands, {optimal_count} of 200 actions are optimal")
    for state in suboptimal_states:
        print(f"  {STATES[state]} loses {np.ptp(solution.q[state]):.4f}")
    print(f"the values are within {np.abs(values - solution.values).max():.3f} of the optimal ones")
    with create_figure("blackjack-policy", (6.4, 3.1), 1, 2) as grid:
        for ace_index, axes in enumerate(grid):
            style = {"cmap": "RdBu", "vmin": -1.4, "vmax": 1.4}
            mesh = axes.pcolormesh(
                DEALER_CARDS, PLAYER_SUMS, values.reshape(SHAPE)[ace_index], **style
            )
            highest_hit = PLAYER_SUMS.start - 0.5 + hits.reshape(SHAPE)[ace_index].sum(axis=0)
            axes.stairs(highest_hit, np.arange(11) + 0.5, baseline=None, color="black", lw=2)
            axes.text(9, 20, "stick", ha="center", va="center")
            axes.text(9, 13, "hit", ha="center", va="center")
            axes.set(
                title=TITLES[ace_index],
                xlabel="Dealer shows",
                yticks=PLAYER_SUMS,
                ylim=(11.4, 21.5),
            )
            axes.set_xticks(DEALER_CARDS, ["A", *DEALER_CARDS[1:]])
        grid[0].set_ylabel("Player's sum")
        colorbar = axes.figure.colorbar(mesh, ax=grid, label="Value", ticks=[-1, 0, 1])
        colorbar.ax.set_ylim(-1, 1)


def _draw_sampling(experiment: Experiment) -> None:
    episode_counts = get_log_spaced_counts(10_000, 40)
    errors = compute_squared_errors(experiment, 100, episode_counts)
    exact = compute_exact_value(experiment, STICK_ON_20, SOFT_13_AGAINST_2)
    print(f"soft 13 against a 2 is worth exactly {exact:.6f}")
    with create_figure("blackjack-sampling", (6.4, 2.8)) as axes:
        for (estimator, curve), color in zip(errors.items(), (ORANGE, BLUE), strict=True):
            print(f"{estimator}: squared error {curve[0]:.2f} at first, {curve[-1]:.4f} at last")
            axes.loglog(episode_counts, curve, color=color, label=estimator)
        axes.set(
            xlabel="Episodes", ylabel="Mean squared error of 100 runs", xlim=(1, episode_counts[-1])
        )
        axes.legend()


def main() -> None:
    for draw in _draw_values, _draw_policy, _draw_sampling:
        with Experiment() as experiment:
            draw(experiment)


if __name__ == "__main__":
    main()
