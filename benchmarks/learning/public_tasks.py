"""Third-party tasks: Gymnasium's toy-text environments and ICU-Sepsis.

ICU-Sepsis is by Kartik Choudhary, Dhawal Gupta and Philip S. Thomas (PyPI `icu-sepsis`, MIT
licence). Its dynamics are estimated from the records of intensive-care patients.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution
from itertools import product
from typing import Any

import gymnasium
import numpy as np

from benchmarks.learning.dynamics import Floats, Outcome, Task

CLIFF_TIME_LIMIT = 200  # Gymnasium's CliffWalking environments have no time limit

CARD_PROBABILITIES = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
BLACKJACK_SHAPE = (32, 11, 2)  # the player's sum, the dealer's card, a usable ace
STICK = 0

SEPSIS_FIRST_TERMINAL_STATE = 713  # states from this index on are terminal


def load_toy_text(name: str) -> Task:
    """Load a Gymnasium environment that exposes its dynamics as `P`."""
    environment = gymnasium.make(name)
    unwrapped: Any = environment.unwrapped
    return Task.tabulate(
        lambda state, action: unwrapped.P[state][action],
        start_distribution=np.asarray(unwrapped.initial_state_distrib, dtype=np.float64),
        action_count=int(unwrapped.action_space.n),
        gamma=0.99,
        time_limit=gymnasium.spec(name).max_episode_steps or CLIFF_TIME_LIMIT,
    )


def _add_card(total: int, usable_ace: int, card: int) -> tuple[int, int]:
    hard_total = total - 10 * usable_ace + card
    return (
        (hard_total + 10, 1) if (usable_ace or card == 1) and hard_total <= 11 else (hard_total, 0)
    )


@cache
def _compute_dealer_score_distribution(total: int, usable_ace: int) -> dict[int, float]:
    """Compute the probability of each final dealer score. A bust scores 0."""
    if total >= 17:
        return {total if total <= 21 else 0: 1.0}
    scores: dict[int, float] = defaultdict(float)
    for card, probability in CARD_PROBABILITIES.items():
        for score, score_probability in _compute_dealer_score_distribution(
            *_add_card(total, usable_ace, card)
        ).items():
            scores[score] += probability * score_probability
    return scores


def create_blackjack() -> Task:
    """Tabulate Blackjack-v1, which has no `P`. States are its flattened observations.

    A natural (21 in two cards) beats a dealer's later 21, but is observed as any other soft 21. The
    ten naturals are therefore extra states that share the soft 21s' observations.
    """
    hands = list(product(*map(range, BLACKJACK_SHAPE)))
    state_indices = {hand: state for state, hand in enumerate(hands)}
    naturals = [(21, dealer, 1) for dealer in CARD_PROBABILITIES]

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        total, dealer, usable_ace = (hands + naturals)[state]
        if total > 21 or dealer == 0 or (usable_ace and total < 12):  # unreachable
            yield 1, state, 0, True
        elif action != STICK:
            for card, probability in CARD_PROBABILITIES.items():
                new_total, ace = _add_card(total, usable_ace, card)
                bust = new_total > 21
                yield probability, state_indices[new_total, dealer, ace], -1 if bust else 0, bust
        elif state >= len(hands):
            draw_probability = CARD_PROBABILITIES[11 - dealer] if dealer in (1, 10) else 0
            yield draw_probability, state, 0, True
            yield 1 - draw_probability, state, 1, True
        else:
            for score, probability in _compute_dealer_score_distribution(
                *_add_card(0, 0, dealer)
            ).items():
                yield probability, state, np.sign(total - score), True

    start_distribution = np.zeros(len(hands) + len(naturals))
    for first_card, second_card, dealer in product(CARD_PROBABILITIES, repeat=3):
        total, usable_ace = _add_card(*_add_card(0, 0, first_card), second_card)
        state = len(hands) + dealer - 1 if total == 21 else state_indices[total, dealer, usable_ace]
        start_distribution[state] += (
            CARD_PROBABILITIES[first_card]
            * CARD_PROBABILITIES[second_card]
            * CARD_PROBABILITIES[dealer]
        )
    observations = np.array([state_indices[hand] for hand in hands + naturals])
    return Task.tabulate(
        get_outcomes,
        start_distribution,
        action_count=2,
        gamma=1.0,
        time_limit=100,
        observations=observations,
        cap_regret_scale=False,
    )


def _load_sepsis_array(name: str) -> Floats:
    # Importing the package would need the retired `gym`.
    path = distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")
    with np.load(str(path)) as arrays:
        return np.asarray(arrays[name], dtype=np.float64)


def load_icu_sepsis() -> Task:
    transitions, rewards = _load_sepsis_array("tx_mat"), _load_sepsis_array("r_mat")
    states, actions, next_states = outcomes = transitions.nonzero()
    return Task(
        action_count=transitions.shape[1],
        gamma=1.0,
        time_limit=500,
        start_distribution=_load_sepsis_array("d_0"),
        observations=np.arange(len(transitions)),
        offsets=np.cumsum([0, *np.bincount(states * transitions.shape[1] + actions)]),
        probabilities=transitions[outcomes],
        next_states=next_states.copy(),
        rewards=rewards[outcomes],
        terminated=next_states >= SEPSIS_FIRST_TERMINAL_STATE,
    )


def load_clinician_policy() -> Floats:
    """Load ICU-Sepsis's clinician policy, with uniform rows for terminal states."""
    policy = _load_sepsis_array("expert_policy")
    policy[SEPSIS_FIRST_TERMINAL_STATE:] = 1 / policy.shape[1]
    return policy
