"""The `/choices` route: settled greedy actions, and deviations from a baseline."""

import itertools

import numpy as np
import pytest

from benchmarks import settled
from benchmarks.learning.agents import InProcessAgent
from benchmarks.learning.runs import TrainingRun
from benchmarks.learning.tasks import TRIALS
from monteq.schemas.algorithms import TABULAR_ALGORITHMS
from monteq.statistics.action_significance import find_rival_actions
from tests.support.api import make_episode

NAN = np.nan


@pytest.mark.parametrize(
    ("q", "errors", "visits", "is_rival"),
    [
        ([1, 0], [0.1, 0.1], [100, 100], False),
        ([1, 0.7], [0.1, 0.1], [100, 100], True),
        ([1, 0], [0.15, 0.15], [3, 3], True),  # too few returns to estimate the variance
        ([0.2, -1], [0.03, 0.2], [180, 2], True),  # two losses, then never sampled again
        ([1, -0.1], [0, 0.1], [3, 100], True),  # zero sample variance in a stochastic task
        ([1, 0], [0, 0], [2, 2], False),
        ([0.5, 0.3], [0.03, 0.03], [10**5, 100], False),  # model-based errors, shared by all states
        ([0.1 + 0.2, 0.3], [0, 0], [9, 9], True),  # a tie
        ([1, NAN], [0, NAN], [9, 0], True),
        ([9, 0], [NAN, 0.1], [1, 100], True),
    ],
)
def test_rival_is_excluded_only_if_significantly_worse(q, errors, visits, is_rival):
    rows = np.array([q], float), np.array([errors], float), np.array([visits])
    assert find_rival_actions(*rows, np.ones((1, 2), bool), np.array([0])).tolist() == [
        [False, is_rival]
    ]


def test_settled_blackjack_actions_have_error_rate_below_one_percent():
    trial, counts = TRIALS["Blackjack-v1"], []
    for algorithm, seed in itertools.product(["empirical_model", "mc_epsilon_greedy"], range(3)):
        run = TrainingRun(trial, InProcessAgent(trial.task, algorithm=algorithm), seed)
        run.run_until(100_000)
        counts.append(settled.count_settled_states(run.agent, trial.task))
    visited_count, settled_count, suboptimal_count = np.sum(counts, axis=0)
    assert settled_count > visited_count / 5
    assert suboptimal_count <= settled_count / 100


def test_choices_agree_with_the_other_tables(sqlite_api):
    legal = [{"state": 1, "actions": [1]}]
    learner = sqlite_api.create_learner(sqlite_api.create_mdp(4, legal_actions=legal))
    decisive_episodes = [
        make_episode([0], [action], [action + n % 2 / 10]) for action in (0, 1) for n in range(20)
    ]
    learner.post([*decisive_episodes, make_episode([1], [1], [5]), make_episode([2], [0], [5])])
    choices, q, values = (learner.get(route) for route in ("choices", "q", "values"))
    assert choices["greedy"] == learner.get("policy")["greedy"] == [1, 1, 0, None]
    assert choices["settled"] == [True, True, False, False]
    assert choices["rivals"][1:3] == [[False, False], [False, True]]
    assert (choices["q"], choices["q_errors"]) == (q["q"], q["standard_errors"])
    assert choices["values"] == values["values"]
    assert choices["baseline"] is None
    assert learner.get("choices", departures=True)["matches"] == 0


def test_departures_from_the_baseline_can_be_listed(sqlite_api):
    baseline = {"probabilities": [[1, 0], [1, 0], [0.5, 0.5], [0, 1]]}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp(4), "empirical_model", baseline=baseline
    )
    pairs = [(0, 0, 1), (0, 1, 0), (1, 0, 0), (1, 1, 1), (2, 0, 0), (2, 1, 1)]
    learner.post(
        [make_episode([state], [action], [reward]) for state, action, reward in pairs] * 100
    )
    choices = learner.get("choices")
    assert (choices["greedy"], choices["baseline"]) == ([0, 1, 1, 1], [0, 0, 1, 1])
    assert learner.get("choices", departures=True)["states"] == [1]


@pytest.mark.parametrize("algorithm", TABULAR_ALGORITHMS)
def test_every_learner_has_choices_before_and_after_its_first_episode(sqlite_api, algorithm):
    traits, uniform = (
        TABULAR_ALGORITHMS[algorithm],
        {"states": [], "greedy": [], "otherwise": "uniform"},
    )
    field = "baseline" if traits.supports_control else "target_policy"
    settings = {field: uniform} if field in traits.settings else {}
    learner = sqlite_api.create_learner(
        sqlite_api.create_mdp({"open": True}), algorithm, **settings
    )
    assert learner.get("choices", departures=True, search="a")["states"] == []
    learner.post([make_episode(["a"], [1], [1], [0.5])])
    choices = learner.get("choices")
    assert (choices["states"], choices["settled"], choices["middle"]) == (["a"], [False], 0)
