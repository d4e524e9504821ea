"""The demo's Blackjack: infinite deck, no splitting or doubling, and the dealer sticks on 17.

Hands are simulated in vectorized batches. A state is (player sum, dealer card, usable ace).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from monteq.client import Learner, Policy
from monteq.core.arrays import Bools, Floats, Ints
from monteq.core.batch import FINAL_TERMINATED, Batch, compute_offsets

PLAYER_SUMS, DEALER_CARDS = range(12, 22), range(1, 11)  # below 12, a hit cannot bust
STATE_SHAPE = len(PLAYER_SUMS), len(DEALER_CARDS), 2
HIT = 1
MDP_SPEC: dict[str, Any] = {
    "gamma": 1.0,
    "states": {
        "dimensions": [
            {"name": "sum", "size": len(PLAYER_SUMS), "start": PLAYER_SUMS.start},
            {"name": "dealer", "size": len(DEALER_CARDS), "start": DEALER_CARDS.start},
            {"name": "ace", "size": 2},
        ]
    },
    "actions": ["stick", "hit"],
}
HANDS_PER_ROUND = [2_000] * 5 + [20_000] * 5 + [200_000] * 15  # small while the policy changes fast
ACTION_GAP_OFFSET = 0.03  # added to |Q(s, stick) - Q(s, hit)|, to bound the start weights


def train_learner(learner: Learner, rng: np.random.Generator) -> Iterator[int]:
    """Train with exploring starts, weighted toward small action gaps. Yield the hand count."""
    total_hands = 0
    for hand_count in HANDS_PER_ROUND:
        q = np.nan_to_num(learner.q().q)
        weights = (abs(q[:, 0] - q[:, 1]) + ACTION_GAP_OFFSET) ** -1.5
        starts = np.repeat(np.arange(len(q)), rng.multinomial(hand_count, weights / weights.sum()))
        hit_probabilities = learner.policy("behavior").probabilities[:, HIT]
        learner.send_batch(play_hands(starts, hit_probabilities, rng))
        total_hands += hand_count
        yield total_hands


def play_hands(starts: Ints, hit_probabilities: Floats, rng: np.random.Generator) -> Batch:
    """Play one hand from each start: a uniformly random first action, then the policy."""
    row, column, ace = np.unravel_index(starts, STATE_SHAPE)
    hand, total, usable = np.arange(len(starts)), row + PLAYER_SUMS.start, ace == 1
    steps: list[tuple[Any, ...]] = []
    while len(hand):
        state = np.ravel_multi_index((total - PLAYER_SUMS.start, column[hand], usable), STATE_SHAPE)
        hits = rng.random(len(hand)) < (hit_probabilities[state] if steps else 0.5)
        reward = np.zeros(len(hand))
        dealer = _sample_dealer_totals(column[hand[~hits]] + DEALER_CARDS.start, rng)
        reward[~hits] = np.where(dealer > 21, 1, np.sign(total[~hits] - dealer))
        total, usable = _draw_card(total, usable, rng)
        reward[hits & (total > 21)] = -1
        steps.append((hand, state, hits, reward))
        is_active = hits & (total <= 21)
        hand, total, usable = hand[is_active], total[is_active], usable[is_active]
    hands, states, actions, rewards = map(np.concatenate, zip(*steps, strict=True))
    order = hands.argsort(kind="stable")
    return Batch(
        compute_offsets(np.bincount(hands)),
        states[order].astype(np.int32),
        actions[order].astype(np.int32),
        rewards[order],
        np.full(len(starts), FINAL_TERMINATED, np.int32),
    )


def _draw_card(total: Ints, usable: Bools, rng: np.random.Generator) -> tuple[Ints, Bools]:
    card = np.minimum(rng.integers(1, 14, len(total)), 10)
    hard_total = total - 10 * usable + card
    usable = (usable | (card == 1)) & (hard_total <= 11)
    return hard_total + 10 * usable, usable


def _sample_dealer_totals(dealer_cards: Ints, rng: np.random.Generator) -> Ints:
    usable = dealer_cards == 1
    total: Ints = dealer_cards + 10 * usable
    while len(drawing := np.flatnonzero(total < 17)):
        total[drawing], usable[drawing] = _draw_card(total[drawing], usable[drawing], rng)
    return total


def format_strategy_card(policy: Policy) -> list[str]:
    """Format the policy with hard hands on the left and usable-ace hands on the right."""

    def format_row(label: object, cells: list[str]) -> str:
        return f"{label:>3} " + "".join(f"{cell:>3}" for cell in cells)

    symbols = {"hit": "H", "stick": ".", None: "?"}
    header = format_row("", ["A", *map(str, DEALER_CARDS[1:])])
    rows = [
        [
            format_row(total, [symbols[policy[total, dealer, ace]] for dealer in DEALER_CARDS])
            for ace in (0, 1)
        ]
        for total in reversed(PLAYER_SUMS)
    ]
    titles = [f"      {title}".ljust(len(header)) for title in ("no usable ace", "usable ace")]
    return ["    ".join(halves).rstrip() for halves in [titles, [header, header], *rows]]
