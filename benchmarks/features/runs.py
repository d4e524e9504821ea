"""Trains Monteq with its defaults through a server, and scores the policy that it serves."""

import itertools
import math
import time
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import gymnasium
import httpx
import numpy as np
import psutil

from benchmarks.features.gymnasium_tasks import CHECKS_PER_BUDGET, passes_screening
from benchmarks.features.offers import FEATURE_NAMES, OFFERS, OfferTask
from benchmarks.features.registry import TASKS
from benchmarks.features.task import (
    SCORING_SEED,
    SCREENING_SEED,
    Score,
    Task,
    build_continuous_dimensions,
    build_spec,
    create_random_policy,
)
from monteq import Client
from monteq.client import Learner
from monteq.client.gymnasium import train
from monteq.core.network import NetworkPolicy
from monteq.core.network_behavior import NetworkBehavior
from tests.support.api import make_unique_name
from tests.support.processes import Server

# When a run stops. "stability": five times as many steps after the threshold as before it.
type StopCondition = Literal["threshold", "budget", "stability"]

STABILITY_FACTOR = 5
SEEDS_PER_RUN = 10**6


class RunFinished(Exception):
    """Raised from a checkpoint to leave the training loop."""


def get_cpu_seconds(server: Server) -> float:
    """Return the CPU time of this process and of the server."""
    times = psutil.Process(server.popen.pid).cpu_times()
    return time.process_time() + times.user + times.system


def fetch_served_policy(server: Server, name: str) -> NetworkPolicy | None:
    with server.create_http_client() as client:
        response: httpx.Response = client.get(f"/v1/learners/{name}/network").raise_for_status()
    return NetworkBehavior.from_document(response.json()["behavior"]).served


@cache
def simulate_rule(task_name: str, run_count: int, first_seed: int) -> np.ndarray:
    task = TASKS[task_name]
    return task.simulate_runs(task.rule.policy, run_count, first_seed)


@cache
def score_random_policy(task_name: str, action_count: int) -> float:
    return TASKS[task_name].score_policy(create_random_policy(action_count), run_count=20).mean


class RunMonitor:
    """Counts simulator steps, and scores the served policy after each tenth of the budget.

    Scoring is invisible to the learner, and excluded from the CPU time.
    """

    def __init__(self, server: Server, task: Task, until: StopCondition, max_steps: int) -> None:
        self.server, self.task, self.until, self.max_steps = server, task, until, max_steps
        self.name, self.step_count = make_unique_name("bench"), 0
        self.samples: dict[int, np.ndarray] = {}  # by policy id
        self.result: dict[str, Any] = dict.fromkeys(
            [
                *("screened_steps", "steps", "cpu_seconds", "total_steps", "total_cpu_seconds"),
                *("budget_score", "final_score", "final_error", "gain", "gain_error"),
                *("worst_score", "is_stable", "lower", "upper"),
            ]
        )
        self.start_time = get_cpu_seconds(server)

    def count_step(self) -> None:
        self.step_count += 1
        if self.step_count % (self.task.step_budget // CHECKS_PER_BUDGET):
            return
        cpu_seconds = get_cpu_seconds(self.server) - self.start_time
        result = self.result
        result |= {"total_steps": self.step_count, "total_cpu_seconds": cpu_seconds}
        policy = fetch_served_policy(self.server, self.name)
        if policy and not result["steps"] and self.passes_screening(policy):
            result["screened_steps"] = result["screened_steps"] or self.step_count
            if self.passes_confirmation(policy):
                result |= {"steps": self.step_count, "cpu_seconds": cpu_seconds}
        if policy and self.step_count == self.task.step_budget:
            result["budget_score"] = float(self.simulate_policy(policy).mean())
        if result["steps"] and self.until == "stability":
            self.check_stability(policy)
        if self.step_count >= self.get_final_step():
            if policy:
                self.record_final_score(policy)
            raise RunFinished
        self.start_time = get_cpu_seconds(self.server) - cpu_seconds

    def get_final_step(self) -> int:
        steps = self.result["steps"]
        if steps is None:
            return self.max_steps
        return {
            "threshold": steps,
            "budget": max(steps, self.task.step_budget),
            "stability": max((1 + STABILITY_FACTOR) * steps, self.task.step_budget),
        }[self.until]

    def simulate_policy(self, policy: NetworkPolicy) -> np.ndarray:
        if policy.policy_id not in self.samples:
            self.samples[policy.policy_id] = self.task.simulate_runs(policy.select_actions)
        return self.samples[policy.policy_id]

    def compute_gain(self, policy: NetworkPolicy) -> Score:
        """Return the paired difference from the rule."""
        rule_samples = simulate_rule(self.task.name, self.task.run_count, SCORING_SEED)
        return Score.from_samples(self.simulate_policy(policy) - rule_samples)

    def passes_screening(self, policy: NetworkPolicy) -> bool:
        task = self.task
        if task.rule is None:
            return passes_screening(task, policy.select_actions, self.step_count)
        options = task.run_count // 10, SCREENING_SEED
        rule_samples = simulate_rule(task.name, *options)
        gain = np.mean(task.simulate_runs(policy.select_actions, *options) - rule_samples)
        if task.threshold is None:
            return gain > 0
        return gain > task.threshold - simulate_rule(task.name, task.run_count, SCORING_SEED).mean()

    def passes_confirmation(self, policy: NetworkPolicy) -> bool:
        """A rule must be beaten by two standard errors."""
        if self.task.threshold is not None:
            return self.simulate_policy(policy).mean() >= self.task.threshold
        gain = self.compute_gain(policy)
        return gain.mean > 2 * gain.standard_error

    def check_stability(self, policy: NetworkPolicy) -> None:
        """The scale is the distance from the score of random actions to the threshold."""
        task, worst_score = self.task, self.result["worst_score"]
        threshold = task.threshold or simulate_rule(task.name, task.run_count, SCORING_SEED).mean()
        scale = threshold - score_random_policy(task.name, policy.action_count)
        score = float(self.simulate_policy(policy).mean())
        worst_score = score if worst_score is None else min(score, worst_score)
        self.result |= {
            "worst_score": worst_score,
            "is_stable": int(worst_score >= threshold - 0.1 * scale),
        }

    def record_final_score(self, policy: NetworkPolicy) -> None:
        result = self.result
        result["final_score"], result["final_error"] = Score.from_samples(
            self.simulate_policy(policy)
        )
        if self.task.rule:
            result["gain"], result["gain_error"] = self.compute_gain(policy)
        if self.until != "threshold":  # stopping on a good score would bias the coverage
            with Client(self.server.url) as client:
                evaluation = client.learner(self.name).evaluation().model_dump()
            field = "reward_rate" if self.task.horizon else "score"
            result["lower"] = evaluation[f"{field}_lower"]
            result["upper"] = evaluation[f"{field}_upper"]


class MonitoredEnvironment(gymnasium.Wrapper):
    def __init__(self, environment: gymnasium.Env, monitor: RunMonitor) -> None:
        super().__init__(environment)
        self.monitor = monitor

    def step(self, action: Any) -> Any:
        transition = self.env.step(action)
        self.monitor.count_step()
        return transition


def decode_state(dimensions: list[dict[str, Any]], coordinates: Any) -> list[Any]:
    return [
        dimension["labels"][value] if "labels" in dimension else value
        for dimension, value in zip(dimensions, coordinates, strict=True)
    ]


def list_actions(space: dict[str, Any]) -> list[Any]:
    if "labels" in space:
        return space["labels"]
    if "size" in space:
        return list(range(space["size"]))
    return list(itertools.product(*map(list_actions, space["dimensions"])))


def record_episodes(learner: Learner, task: Task, seed: int, monitor: RunMonitor) -> None:
    """Play through the recorder until the monitor raises RunFinished."""
    dimensions, actions = task.spec["states"]["dimensions"], list_actions(task.spec["actions"])
    indices = {action: index for index, action in enumerate(actions)}
    recorder = learner.recorder(seed=seed)  # never closed: the unsent steps are not needed
    for episode_seed in itertools.count(seed * SEEDS_PER_RUN):
        simulator, episode = task.create_simulator(episode_seed), recorder.episode()
        while True:
            legal_actions = None
            if illegal := getattr(simulator, "illegal", None):
                legal_actions = [item for item in actions if not illegal[indices[item]]]
            action = episode.act(decode_state(dimensions, simulator.state), legal_actions)
            outcome = simulator.step(indices[tuple(action) if isinstance(action, list) else action])
            has_durations = task.horizon is not None
            episode.reward(outcome.reward, outcome.duration if has_durations else None)
            monitor.count_step()
            if outcome.terminated:
                episode.end()
                break


def run_simulated_task(
    server: Server, task: Task, seed: int, until: StopCondition, budget_factor: float
) -> dict[str, Any]:
    monitor = RunMonitor(server, task, until, math.ceil(budget_factor * task.step_budget))
    name = monitor.name
    with Client(server.url) as client:
        with suppress(RunFinished):
            if task.spec is None:
                environment = MonitoredEnvironment(gymnasium.make(task.name), monitor)
                train(client, environment, name, steps=10**7, seed=seed * SEEDS_PER_RUN)
            else:
                client.create_mdp(name, **task.spec)
                record_episodes(client.create_learner(name, mdp=name), task, seed, monitor)
        learner = client.learner(name)
        algorithm = learner.wait().algorithm
        learner.delete()
    return {"task": task.name, "method": algorithm, "seed": seed} | monitor.result


def run_offer_task(server: Server, task: OfferTask, seed: int) -> dict[str, Any]:
    log, name = task.generate_log(seed), make_unique_name("bench")
    start_time = get_cpu_seconds(server)
    with Client(server.url) as client:
        client.create_mdp(
            name, **build_spec(build_continuous_dimensions(*FEATURE_NAMES), OFFERS, gamma=1.0)
        )
        learner = client.create_learner(name, mdp=name)
        episodes = [
            {
                "states": [state],
                "actions": [OFFERS[action]],
                "rewards": [reward],
                "behavior_probabilities": [1 / len(OFFERS)],
            }
            for state, action, reward in zip(*(column.tolist() for column in log), strict=True)
        ]
        with server.create_http_client() as http_client:
            route = f"/v1/learners/{name}/episodes"
            http_client.post(route, json={"episodes": episodes}).raise_for_status()
        row = {"task": task.name, "method": learner.wait().algorithm, "seed": seed}
        row["cpu_seconds"] = get_cpu_seconds(server) - start_time
        value, row["regret"] = task.score_policy(fetch_served_policy(server, name).select_actions)
        evaluation = learner.evaluation()
        learner.delete()
    return row | {"value": value, "lower": evaluation.lower, "upper": evaluation.upper}
