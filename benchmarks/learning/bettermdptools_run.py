"""Time bettermdptools' Q-learning with its defaults. Runs in a separate virtual environment."""

import json
import os
import sys
import time

import gymnasium
import numpy as np


def main(name: str, gamma: float, time_limit: int, episode_count: int, seed: int) -> None:
    os.environ["TQDM_DISABLE"] = "1"
    from bettermdptools.algorithms.rl import RL

    environment = gymnasium.make(name, max_episode_steps=time_limit)
    if isinstance(environment.observation_space, gymnasium.spaces.Tuple):
        shape = [subspace.n for subspace in environment.observation_space]
        environment = gymnasium.wrappers.TransformObservation(
            environment,
            lambda observation: np.ravel_multi_index(observation, shape),
            gymnasium.spaces.Discrete(np.prod(shape)),
        )
    np.random.seed(seed)  # bettermdptools explores with NumPy's global generator
    start_time = time.perf_counter()
    q = RL(environment).q_learning(gamma=gamma, n_episodes=episode_count, seed=seed)[0]
    print(json.dumps([time.perf_counter() - start_time, q.argmax(axis=1).tolist()]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
