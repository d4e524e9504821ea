"""Seeded random episodes with no underlying MDP, for differential tests of learners."""

from tests.support.api import make_episode


def generate_episodes(
    rng, count, states=4, actions=3, max_length=7, truncated=0.3, legal_actions_probability=0.0
):
    episodes = []
    for _ in range(count):
        steps = rng.randint(1, max_length)
        episode_actions = [rng.randrange(actions) for _ in range(steps)]
        episode = make_episode(
            [rng.randrange(states) for _ in range(steps + 1)],
            episode_actions,
            [rng.uniform(-2, 3) for _ in range(steps)],
            [rng.uniform(0.2, 1) for _ in range(steps)],
            truncated=rng.random() < truncated,
        )
        if rng.random() < legal_actions_probability:
            episode["legal_actions"] = [sorted({action, 0}) for action in episode_actions]
        episodes.append(episode)
    return episodes


def generate_policy(rng, states=4, actions=3):
    """Generate a policy in which some actions have probability 0."""
    rows = [[rng.choice([0, 1, 2, 5]) for _ in range(actions - 1)] + [1] for _ in range(states)]
    return {"probabilities": [[count / sum(row) for count in row] for row in rows]}
