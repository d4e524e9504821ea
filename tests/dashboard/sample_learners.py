"""Learners with known results, trained through the API."""

import itertools
from dataclasses import replace

import numpy as np

from monteq import Client
from monteq.cli import blackjack
from tests.support.api import Learner, expect_success, make_episode, make_unique_name

MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1), "stay": (0, 0)}
TARGET, FORBIDDEN = (4, 3), {(2, 2), (2, 3), (3, 3), (4, 2), (4, 4), (5, 2)}


def make_dimensions(start=0, **sizes):
    return {
        "dimensions": [{"name": name, "size": size, "start": start} for name, size in sizes.items()]
    }


def create_learner_with_mdp(api, states, actions, algorithm, name=None, spec=None, **settings):
    """Create a learner and an MDP of the same name."""
    name = name or make_unique_name("learner")
    api.create_mdp(states, actions, name=name, **spec or {})
    expect_success(api.try_create_learner(name, algorithm, name=name, **settings))
    return Learner(api.http, name)


def train_blackjack(api, batch_sizes, name=None):
    """Train with exploring starts from sums of 12 to 21, in Gymnasium's larger state space."""
    shape = {"sum": 32, "dealer": 11, "ace": 2}
    actions = {"labels": ["stick", "hit"]}
    learner = create_learner_with_mdp(
        api, make_dimensions(**shape), actions, "mc_exploring_starts", name
    )
    decision_states = np.arange(32 * 11 * 2, dtype=np.int32).reshape(32, 11, 2)[12:22, 1:].ravel()
    rng = np.random.default_rng(0)
    with Client(str(api.http.base_url)) as client:
        sender = client.learner(learner.name)
        for batch_size in batch_sizes:
            hit_probabilities = sender.policy("behavior").probabilities[
                decision_states, blackjack.HIT
            ]
            batch = blackjack.play_hands(
                rng.integers(len(decision_states), size=batch_size), hit_probabilities, rng
            )
            sender.send_batch(replace(batch, states=decision_states[batch.states]))
            sender.wait()
    return learner


def _step_grid(cell, action):
    next_cell = cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]
    if not 1 <= min(next_cell) <= max(next_cell) <= 5:
        return cell, -1
    return next_cell, 1 if next_cell == TARGET else -10 * (next_cell in FORBIDDEN)


def train_grid(api, round_count, name=None):
    """Train on Zhao's 5×5 grid with known dynamics. Each round starts twice from each pair."""
    pairs = list(itertools.product(itertools.product(range(1, 6), repeat=2), MOVES))
    next_cells, rewards = zip(*itertools.starmap(_step_grid, pairs), strict=True)
    transitions = {
        "states": [cell for cell, _ in pairs],
        "actions": [action for _, action in pairs],
        "probabilities": [1.0] * len(pairs),
        "next_states": next_cells,
        "rewards": rewards,
        "terminated": [False] * len(pairs),
    }
    spec = {"gamma": 0.9, "transitions": transitions}
    space = make_dimensions(1, row=5, column=5)
    learner = create_learner_with_mdp(api, space, {"labels": list(MOVES)}, "mc_basic", name, spec)
    for _ in range(round_count):
        policy = learner.get("policy")
        greedy = dict(zip(map(tuple, policy["states"]), policy["greedy"], strict=True))
        learner.post([_simulate_grid_episode(cell, action, greedy) for cell, action in pairs] * 2)
    return learner


def _simulate_grid_episode(cell, action, greedy):
    steps = []
    for _ in range(60):
        next_cell, reward = _step_grid(cell, action)
        steps.append((cell, action, reward))
        cell, action = next_cell, greedy[next_cell] or "stay"
    return make_episode(*zip(*steps, strict=True), truncated=True)


def create_offer_evaluator(api, discount_probability, name=None):
    """Evaluate "always discount" (true value 0.6) on a log with `discount_probability`."""
    states, actions = {"labels": ["new", "regular", "lapsed"]}, {"labels": ["none", "discount"]}
    target = {"greedy": ["discount"] * 3}
    learner = create_learner_with_mdp(
        api, states, actions, "off_policy_prediction", name, target_policy=target
    )
    rng = np.random.default_rng(0)

    def sample_episode():
        is_discounted = bool(rng.random() < discount_probability)
        probability = discount_probability if is_discounted else 1 - discount_probability
        bought = int(rng.random() < (0.6 if is_discounted else 0.4))
        return make_episode(
            [rng.choice(states["labels"])],
            [actions["labels"][is_discounted]],
            [bought],
            [probability],
        )

    for day in range(1, 13):
        learner.post([sample_episode() for _ in range(100)], tag=f"day-{day}")
    return learner


def train_bandit(
    api, states, actions, visited_states, get_best_action, algorithm="mc_epsilon_greedy", **settings
):
    """Post 30 one-step episodes per pair. Action `get_best_action(state)` has reward 1."""
    learner = create_learner_with_mdp(api, states, actions, algorithm, **settings)
    names = range(actions) if isinstance(actions, int) else actions["labels"]
    pairs = itertools.product(visited_states, enumerate(names))
    learner.post(
        [
            make_episode([state], [name], [int(index == get_best_action(state))])
            for state, (index, name) in pairs
        ]
        * 30
    )
    return learner


def create_long_log(api, name=None):
    """Post 1,500 batches, with outliers in batches 140 (1e9), 700 (9,999) and 1402 (−500)."""
    learner = create_learner_with_mdp(api, 2, 2, "mc_epsilon_greedy", name)
    outliers, rng = {140: 1e9, 700: 9999, 1402: -500}, np.random.default_rng(0)
    for sequence in range(1, 1501):
        rewards = [outliers.get(sequence, rng.random()), rng.random()]
        expect_success(
            learner.try_post([make_episode([0, 1], [0, 1], rewards)], wait=60 * (sequence == 1500))
        )
    return learner
