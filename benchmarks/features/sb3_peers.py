"""Steps and CPU seconds that Stable-Baselines3 needs with RL Zoo's settings, on one thread.

Runs in an environment of its own: `make bench-features-peers`.
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3
import torch
import yaml
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.features.gymnasium_tasks import CHECKS_PER_BUDGET, GYMNASIUM_TASKS, passes_screening
from benchmarks.features.results import RESULTS_DIRECTORY, save_row
from benchmarks.features.task import Task

# The algorithm that needs the fewest steps on each task. `--algorithm` runs another.
DEFAULT_ALGORITHMS = {
    "CartPole-v1": "ppo",
    "MountainCar-v0": "dqn",
    "Acrobot-v1": "dqn",
    "Pendulum-v1": "sac",
    "LunarLander-v3": "dqn",
}


class ThresholdCallback(BaseCallback):
    """Stops training once the threshold is confirmed. Scoring is excluded from the CPU time."""

    def __init__(self, task: Task, max_steps: int) -> None:
        super().__init__()
        self.task, self.max_steps = task, max_steps
        self.next_check = self.check_interval = task.step_budget // CHECKS_PER_BUDGET
        self.start_time = time.process_time()
        self.result: dict[str, Any] = dict.fromkeys(["screened_steps", "steps", "cpu_seconds"])

    def select_actions(self, states: np.ndarray, illegal: None) -> np.ndarray:
        if normalizer := self.model.get_vec_normalize_env():
            states = normalizer.normalize_obs(states)
        return self.model.predict(states.astype(np.float32), deterministic=True)[0]

    def _on_step(self) -> bool:
        if self.num_timesteps < self.next_check:
            return True
        cpu_seconds = time.process_time() - self.start_time
        if passes_screening(self.task, self.select_actions, self.next_check):
            self.result["screened_steps"] = self.result["screened_steps"] or self.next_check
            if self.task.score_policy(self.select_actions).mean >= self.task.threshold:
                self.result |= {"steps": self.next_check, "cpu_seconds": cpu_seconds}
        self.result |= {"total_steps": self.next_check, "total_cpu_seconds": cpu_seconds}
        self.next_check += self.check_interval
        self.start_time = time.process_time() - cpu_seconds
        return self.result["steps"] is None and self.next_check <= self.max_steps


def load_zoo_settings(algorithm: str, environment_id: str) -> dict[str, Any]:
    # Importing rl_zoo3 would require its optional dependencies; only its YAML files are needed.
    path = Path(find_spec("rl_zoo3").origin).with_name("hyperparams") / f"{algorithm}.yml"
    settings = yaml.safe_load(path.read_text())[environment_id]
    for name, value in settings.items():
        if isinstance(value, str) and value.startswith("lin_"):
            settings[name] = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
        elif name == "policy_kwargs":
            settings[name] = eval(value)  # a Python expression, which RL Zoo also evaluates
    return settings


def run_peer(task: Task, algorithm: str, seed: int, max_steps: int | None) -> dict[str, Any]:
    settings = load_zoo_settings(algorithm, task.name)
    total_steps = int(settings.pop("n_timesteps"))  # the schedules depend on it
    environment = make_vec_env(task.name, settings.pop("n_envs", 1), seed)
    if settings.pop("normalize", False):
        environment = VecNormalize(environment, gamma=settings["gamma"])
    algorithm_class = getattr(stable_baselines3, algorithm.upper())
    model = algorithm_class(env=environment, seed=seed, device="cpu", **settings)
    callback = ThresholdCallback(task, max_steps or total_steps)
    model.learn(total_steps, callback)
    return {"task": task.name, "method": algorithm, "seed": seed} | callback.result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=DEFAULT_ALGORITHMS)
    parser.add_argument("--algorithm", choices=["ppo", "dqn", "sac"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--max-steps", type=int, help="by default RL Zoo's n_timesteps")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for seed in arguments.seeds:
        for task in GYMNASIUM_TASKS:
            if not arguments.tasks or task.name in arguments.tasks:
                algorithm = arguments.algorithm or DEFAULT_ALGORITHMS[task.name]
                row = run_peer(task, algorithm, seed, arguments.max_steps)
                save_row(RESULTS_DIRECTORY / "sb3.csv", row)


if __name__ == "__main__":
    main()
