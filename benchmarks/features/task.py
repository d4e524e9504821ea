"""The task interface, and the scoring of a policy by simulation. Depends on numpy only."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

# Maps coordinates (states, dimensions) and an optional mask of illegal actions (states, actions)
# to action indices. `NetworkPolicy.select_actions` is one.
type PolicyFunction = Callable[[np.ndarray, np.ndarray | None], np.ndarray]

# Disjoint seed ranges. Training episodes use seeds below all of them.
SCORING_SEED, SCREENING_SEED, TUNING_SEED = 10**9, 2 * 10**9, 3 * 10**9


class Outcome(NamedTuple):
    reward: float
    duration: float = 1.0
    terminated: bool = False
    truncated: bool = False
    # The reward's conditional expectation. It reduces the variance of a score; no learner sees it.
    mean_reward: float | None = None


class Simulator(Protocol):
    """One episode, or one run of a continuing task. The constructor takes a seed."""

    state: Sequence[float]  # a label is its index, and a missing value is NaN

    def step(self, action: int) -> Outcome: ...

    # A simulator with state-dependent actions also has `illegal: list[bool]`.


class Score(NamedTuple):
    mean: float
    standard_error: float

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Score:
        return cls(float(samples.mean()), float(samples.std(ddof=1) / math.sqrt(len(samples))))


@dataclass(frozen=True)
class Rule:
    """A heuristic policy. `parameters` is the best point of `grid`, as `tune_rules` finds it."""

    description: str
    function: Callable[..., np.ndarray]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def policy(self) -> PolicyFunction:
        return partial(self.function, **self.parameters)


@dataclass(frozen=True)
class Task:
    name: str
    create_simulator: Callable[[int], Simulator]
    step_budget: int
    spec: Mapping[str, Any] | None = None  # arguments of `create_mdp`; None for a Gymnasium task
    threshold: float | None = None  # by default the rule's score
    rule: Rule | None = None
    run_count: int = 100  # episodes or runs in one score
    horizon: float | None = None  # the scored duration of each run of a continuing task
    warmup: float = 0.0  # the unscored duration before it

    def simulate_runs(
        self,
        policy: PolicyFunction,
        run_count: int | None = None,
        first_seed: int = SCORING_SEED,
        gamma: float = 1.0,
    ) -> np.ndarray:
        """Return each episode's return, or each run's reward rate.

        The runs advance in lockstep, so `policy` is called once for each step of all of them. Two
        calls with one `first_seed` use common random numbers.
        """
        count = run_count or self.run_count
        simulators = [self.create_simulator(first_seed + index) for index in range(count)]
        totals, times, scored_times = [0.0] * count, [0.0] * count, [0.0] * count
        end_time = self.warmup + (self.horizon or math.inf)
        has_masks = hasattr(simulators[0], "illegal")
        active = list(range(count))
        while active:
            states = np.array([simulators[index].state for index in active], float)
            masks = np.array([simulators[index].illegal for index in active]) if has_masks else None
            unfinished = []
            for index, action in zip(active, policy(states, masks).tolist(), strict=True):
                reward, duration, terminated, truncated, mean = simulators[index].step(action)
                if times[index] >= self.warmup:
                    totals[index] += gamma ** times[index] * (reward if mean is None else mean)
                    scored_times[index] += duration
                times[index] += duration
                if not (terminated or truncated or times[index] >= end_time):
                    unfinished.append(index)
            active = unfinished
        if self.horizon is None:
            return np.array(totals)
        # Dividing by the mean time makes the mean of the result the ratio of the totals.
        return np.array(totals) / np.mean(scored_times)

    def score_policy(self, policy: PolicyFunction, **options: Any) -> Score:
        return Score.from_samples(self.simulate_runs(policy, **options))


def build_spec(dimensions: list[dict[str, Any]], actions: Any, gamma: float | None = None) -> dict:
    """Return the arguments of `create_mdp`. Without `gamma`, the objective is average reward."""
    objective = {"objective": "average_reward"} if gamma is None else {"gamma": gamma}
    space = {"labels": actions} if isinstance(actions, list) else actions
    return {"states": {"dimensions": dimensions}, "actions": space} | objective


def build_continuous_dimensions(*names: str) -> list[dict[str, Any]]:
    return [{"name": name, "continuous": True} for name in names]


def build_integer_dimensions(prefix: str, count: int, size: int) -> list[dict[str, Any]]:
    return [{"name": f"{prefix}_{index}", "size": size} for index in range(count)]


def select_best_legal(priorities: np.ndarray, illegal: np.ndarray | None) -> np.ndarray:
    return (priorities if illegal is None else np.where(illegal, -np.inf, priorities)).argmax(1)


def create_random_policy(action_count: int) -> PolicyFunction:
    rng = np.random.default_rng(0)
    return lambda states, illegal: select_best_legal(
        rng.random((len(states), action_count)), illegal
    )
