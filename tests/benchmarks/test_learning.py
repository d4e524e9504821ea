"""The learning benchmark's tasks match their references, and its metrics are correct."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformObservation
from scipy.stats import chi2

from benchmarks.learning import calibration, physics, runs, tune_peers
from benchmarks.learning.agents import HttpAgent, InProcessAgent
from benchmarks.learning.costs import generate_episode_budgets
from benchmarks.learning.dynamics import NO_ACTION, Task, build_greedy_policy
from benchmarks.learning.peers import PEERS
from benchmarks.learning.public_tasks import BLACKJACK_SHAPE, load_clinician_policy
from benchmarks.learning.simulator import simulate_episodes
from benchmarks.learning.tasks import GYMNASIUM_TRIALS, PEER_TRIALS, TRIALS, Trial, load_task
from monteq.client import Client


def make_environment(name):
    environment = gymnasium.make(name, max_episode_steps=load_task(name).time_limit)
    if isinstance(environment.observation_space, Discrete):
        return environment
    flatten = partial(np.ravel_multi_index, dims=BLACKJACK_SHAPE)
    return TransformObservation(environment, flatten, Discrete(load_task(name).state_count))


def sample_gymnasium_steps(name, step_count):
    """Yield (state, action, outcome) under random actions, and (None, None, state) on reset."""
    environment, rng = make_environment(name), np.random.default_rng(0)
    state, _ = environment.reset(seed=1)
    for action in rng.integers(environment.action_space.n, size=step_count).tolist():
        next_state, reward, terminated, truncated, _ = environment.step(action)
        yield state, action, (None if terminated else next_state, reward)
        state = next_state
        if terminated or truncated:
            state, _ = environment.reset()
            yield None, None, state


def compute_outcome_weights(task):
    """Return outcome weights by (observation, action), weighting aliased states by occupancy."""
    occupancy = visits = task.start_distribution
    pairs = np.repeat(np.arange(len(task.offsets) - 1), np.diff(task.offsets))
    states, actions = np.divmod(pairs, task.action_count)
    for _ in range(task.time_limit):
        inflow = occupancy[states] * task.probabilities * ~task.terminated / task.action_count
        occupancy = np.bincount(task.next_states, inflow, len(occupancy))
        visits = visits + occupancy
    table = defaultdict(Counter)
    for state, probability in zip(task.observations, task.start_distribution, strict=True):
        table[None, None][state] += probability
    for row, state in enumerate(states):
        next_state = None if task.terminated[row] else task.observations[task.next_states[row]]
        weight = visits[state] * task.probabilities[row]
        table[task.observations[state], actions[row]][next_state, task.rewards[row]] += weight
    return table


@pytest.mark.parametrize("name", GYMNASIUM_TRIALS)
def test_tabular_dynamics_match_gymnasium(name):
    outcome_weights, observed = compute_outcome_weights(load_task(name)), defaultdict(Counter)
    for state, action, outcome in sample_gymnasium_steps(name, 6000):
        assert outcome_weights[state, action][outcome] > 0
        observed[state, action][outcome] += 1
    statistic = degrees_of_freedom = 0
    for pair, counts in observed.items():
        weights = +outcome_weights[pair]
        for outcome, weight in weights.items():
            expected = counts.total() * weight / weights.total()
            statistic += (counts[outcome] - expected) ** 2 / expected
        degrees_of_freedom += len(weights) - 1
    assert statistic <= chi2.ppf(0.9999, degrees_of_freedom + 1)


def test_blackjack_has_the_published_value():
    """Sutton and Barto's example 5.4: sum 13, dealer 2, usable ace, sticking on 20 or 21."""
    task = load_task("Blackjack-v1")
    start = np.eye(
        1, len(task.start_distribution), np.ravel_multi_index((13, 2, 1), BLACKJACK_SHAPE)
    )[0]
    sums = np.unravel_index(np.arange(task.state_count), BLACKJACK_SHAPE)[0]
    policy = build_greedy_policy((sums < 20).astype(int), task.illegal_mask)
    assert replace(task, start_distribution=start).evaluate_policy(policy) == pytest.approx(
        -0.277204, abs=1e-6
    )


def test_icu_sepsis_has_the_published_values():
    task = load_task("ICU-Sepsis")
    values = (
        task.uniform_policy_value,
        task.evaluate_policy(load_clinician_policy()),
        task.optimal_value,
    )
    assert values == pytest.approx((0.78, 0.78, 0.88), abs=0.005)


@pytest.mark.parametrize("name", ["MountainCar-v0", "CartPole-v1", "Acrobot-v1", "Pendulum-v1"])
def test_physics_match_gymnasium(name):
    task, environment, rng = (
        load_task(name),
        gymnasium.make(name).unwrapped,
        np.random.default_rng(0),
    )
    assert task.time_limit == gymnasium.spec(name).max_episode_steps
    low, high, _ = task.compiled_environment.bins.T
    for action in rng.integers(task.action_count, size=300).tolist():
        environment.reset()
        state = rng.uniform(low, high)
        environment.state = state.copy()
        is_pendulum = task.dynamics_id == physics.PENDULUM
        _, reward, terminated, *_ = environment.step([2.0 * action - 2] if is_pendulum else action)
        assert physics.step_dynamics(task.dynamics_id, state, action) == (
            pytest.approx(reward),
            terminated,
        )
        assert np.exp(1j * state) == pytest.approx(np.exp(1j * np.array(environment.state)))


def test_other_tasks_have_their_known_values():
    assert load_task("lake-log").optimal_value == pytest.approx(14 / 17)
    assert load_task("deep-sea").optimal_value == pytest.approx(0.99)
    assert load_task("catch").optimal_value == pytest.approx(1)
    assert load_task("gambler").optimal_q[11].max() == pytest.approx(
        0.25
    )  # stake the whole capital


@pytest.mark.parametrize("name", ["Blackjack-v1", "FrozenLake-v1", "machine", "tic-tac-toe"])
def test_mean_return_matches_exact_value_and_variance_reduced_score(name):
    task, rng = load_task(name), np.random.default_rng(0)
    optimal_policy = build_greedy_policy(
        task.optimal_q.argmax(axis=1)[: task.state_count], task.illegal_mask
    )
    for policy in optimal_policy, 0.8 * optimal_policy + 0.2 * task.build_uniform_policy():
        episodes = simulate_episodes(task, policy, 10_000, rng)
        starts = episodes.offsets[:-1]
        times = np.arange(len(episodes.rewards)) - np.repeat(starts, np.diff(episodes.offsets))
        returns = np.add.reduceat(episodes.rewards * task.gamma**times, starts)
        expected = task.optimal_score if policy is optimal_policy else episodes.scores.mean()
        assert returns.mean() == pytest.approx(expected, abs=0.05 * returns.std())


def test_simulator_truncates_at_time_limit():
    task = load_task("CliffWalking-v1")
    always_up = build_greedy_policy(np.zeros(48, int), task.illegal_mask)
    episodes = simulate_episodes(task, always_up, 2, np.random.default_rng(0))
    assert episodes.offsets.tolist() == [0, 200, 400]
    assert episodes.truncated.all()
    assert episodes.final_states.tolist() == [0, 0]


def create_two_armed_bandit(rewards):
    return Task.tabulate(lambda _, action: [(1, 0, rewards[action], True)], np.ones(1), 2, 1.0, 1)


@pytest.mark.parametrize(
    ("rewards", "regrets"),
    [((4, 2), [0, 2, 1]), ((-1, -101), [0, 100, 50])],
    ids=["gain", "capped"],
)
def test_regret_is_scaled_by_gain_over_uniform_capped_at_optimal_value(rewards, regrets):
    assert [
        create_two_armed_bandit(rewards).compute_regret(np.array([action]))
        for action in (0, 1, NO_ACTION)
    ] == regrets


def test_budgets_grow_geometrically():
    assert list(generate_episode_budgets(40)) == [6, 9, 12, 18, 25, 35, 40]


class ScriptedAgent:
    """Selects the worse arm for ten episodes, and then the better one."""

    def __init__(self, _task):
        self.episode_count = 0

    def learn(self, episodes):
        self.episode_count += len(episodes.truncated)

    def get_greedy_actions(self):
        return np.array([int(self.episode_count < 10)])

    def get_behavior_policy(self):
        return np.eye(2)[self.get_greedy_actions()]


def test_learning_costs_of_scripted_agent():
    trial = Trial(partial(create_two_armed_bandit, (4, 2)), episode_count=50)
    costs = runs.run_trial(trial, ScriptedAgent, range(3), ["steps", "lost"]).costs
    assert costs == (12, 10 * 2 / 50, 0, 50)


def test_coverage_uses_values_of_greedy_policy_not_optimal_policy():
    estimates = calibration.AgentEstimates(
        values=np.array([4.0]),
        value_standard_errors=np.array([1.0]),
        q=np.array([[4.0, 2.1]]),
        q_standard_errors=np.array([[math.nan, 0.1]]),
        visits=np.array([[1, 9]]),
        lower=1,
        upper=3,
        headroom=1.9,
    )
    coverage_counts = calibration.measure_coverage(
        create_two_armed_bandit((4, 2)), np.array([1]), estimates
    )
    assert {quantity: counts[:3] for quantity, counts in coverage_counts.items()} == {
        "values": (1, 1, 0),
        "q": (2, 1, 1),
        "value": (1, 1, 1),
        "headroom": (1, 1, 0),
    }


def test_every_peer_trial_has_results():
    rows = [(row["task"], row["peer"]) for row in tune_peers.read_results()]
    names = [name for name, trial in PEER_TRIALS.items() if trial.has_costs]
    assert rows == [(name, peer) for name in names for peer in PEERS]


@pytest.mark.parametrize("name", ["gambler", "CartPole-v1"])
def test_a_learner_scores_the_same_in_process_and_over_http(sqlite_server, name):
    trial = replace(TRIALS[name], episode_count=12)
    with Client(sqlite_server.url) as client:
        in_process, over_http = (
            runs.run_trial(trial, partial(agent, algorithm="mc_control"), range(1))
            for agent in (InProcessAgent, partial(HttpAgent, client))
        )
    assert in_process[:2] == over_http[:2]
