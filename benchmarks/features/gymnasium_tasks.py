"""Five Gymnasium environments with their usual thresholds. LunarLander needs Box2D."""

from functools import partial

import gymnasium
import numpy as np

from benchmarks.features.task import SCREENING_SEED, Outcome, PolicyFunction, Task

PENDULUM_TORQUES = np.linspace(-2, 2, 5, dtype=np.float32)[:, None]  # the default of `train`
SCREENING_EPISODES = 10
CHECKS_PER_BUDGET = 10


class GymnasiumSimulator:
    """An integer action of Pendulum is an index into PENDULUM_TORQUES, and a list is a torque."""

    def __init__(self, environment_id: str, seed: int) -> None:
        self.environment = gymnasium.make(environment_id, disable_env_checker=True)
        self.has_torques = isinstance(self.environment.action_space, gymnasium.spaces.Box)
        self.state, _ = self.environment.reset(seed=seed)

    def step(self, action: int | list[float]) -> Outcome:
        if self.has_torques and isinstance(action, int):
            action = PENDULUM_TORQUES[action]
        self.state, reward, terminated, truncated, _ = self.environment.step(action)
        return Outcome(float(reward), 1.0, terminated, truncated)


def passes_screening(task: Task, policy: PolicyFunction, step_count: int) -> bool:
    """Whether 10 episodes, which differ for each `step_count`, reach the threshold on average."""
    scores = task.simulate_runs(policy, SCREENING_EPISODES, SCREENING_SEED + step_count)
    return bool(scores.mean() >= task.threshold)


GYMNASIUM_TASKS = [
    Task(name, partial(GymnasiumSimulator, name), step_budget, threshold=threshold)
    for name, threshold, step_budget in [
        ("CartPole-v1", 475, 10_000),
        ("MountainCar-v0", -110, 20_000),
        ("Acrobot-v1", -100, 10_000),
        ("Pendulum-v1", -200, 5_000),
        ("LunarLander-v3", 200, 40_000),
    ]
]
