"""A contextual bandit with continuous states: action 1 pays x and action 0 pays 0, plus noise."""

from tests.support.api import make_episode

CONTINUOUS_STATES = {"dimensions": [{"name": name, "continuous": True} for name in ("x", "noise")]}
PROBE_STATES = [[-0.75, 0.0], [0.75, 0.0]]  # the optimal actions are 0 and 1
OPTIMAL_VALUE, LOGGED_VALUE = 0.25, 0.0


def sample_offers(rng, episode_count):
    """Return one-step episodes with uniform states in [-1, 1] and uniform actions."""
    states, actions = rng.uniform(-1, 1, (episode_count, 2)), rng.integers(2, size=episode_count)
    rewards = actions * states[:, 0] + rng.normal(0, 0.2, episode_count)
    rows = zip(states.tolist(), actions.tolist(), rewards.tolist(), strict=True)
    return [make_episode([state], [action], [reward], [0.5]) for state, action, reward in rows]
