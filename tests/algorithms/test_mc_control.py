"""`mc_control` in-process, on explicit episodes and on the benchmark's simulated tasks."""

from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from numpy.random import default_rng

from benchmarks.learning import custom_tasks
from benchmarks.learning.agents import InProcessAgent
from benchmarks.learning.dynamics import Task
from benchmarks.learning.runs import TrainingRun
from benchmarks.learning.simulator import simulate_episodes
from benchmarks.learning.tasks import TRIALS, Trial, load_task
from monteq.algorithms import totals
from monteq.algorithms.base import SizeLimits
from monteq.algorithms.q_lambda.cells import MEAN_REWARD, MISSING_REWARD
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

create_agent = partial(InProcessAgent, algorithm="mc_control")


class QLambdaLearner:
    def __init__(self, states, actions, gamma, legal_actions=(), **settings):
        sizes = {"states": {"size": states}, "actions": {"size": actions}}
        legal = {"legal_actions": list(legal_actions)} if legal_actions else {}
        mdp = Mdp(MdpSpec(name="m", gamma=gamma, **sizes, **legal))
        spec = LearnerSpec(name="l", mdp="m", algorithm="mc_control", **settings)
        self.algorithm = create_algorithm(mdp, spec)
        self.reader = self.algorithm.create_reader()
        self.states = np.arange(states, dtype=np.int32)
        self.illegal = self.algorithm.illegal[self.states, :-1]

    def learn_batch(self, offsets, states, actions, rewards, finals, durations=()):
        states, actions, finals = (np.array(x, np.int32) for x in (states, actions, finals))
        batch = Batch(np.array(offsets), states, actions, np.array(rewards, float), finals)
        batch = replace(batch, durations=np.array(durations, float))
        delta, _ = compute_delta(self.algorithm, {1: batch}, SizeLimits(10**6, 0))
        self.algorithm.apply_delta(delta, 1)

    def learn_episode(self, states, actions, rewards, final=FINAL_TERMINATED, durations=()):
        self.learn_batch([0, len(rewards)], states, actions, rewards, [final], durations)

    def learn_bandit_steps(self, actions, rewards):
        """Learn from one-step episodes in state 0."""
        count = len(rewards)
        self.learn_batch(
            range(count + 1), [0] * count, actions, rewards, [FINAL_TERMINATED] * count
        )

    def get_q_values(self):
        return self.reader.get_preferences(self.states)

    def get_behavior_policy(self):
        return self.reader.compute_behavior_policy(self.states, self.illegal)


def train_online(task, episodes, seed=0, **settings):
    run = TrainingRun(Trial(lambda: task, episodes), create_agent(task, **settings), seed)
    run.run_until(episodes)
    return run


def train_offline(task, episodes, seed):
    """Return an agent that has learned from a log of the uniform policy."""
    agent = create_agent(task)
    agent.learn(simulate_episodes(task, task.build_uniform_policy(), episodes, default_rng(seed)))
    return agent


def compute_median_regret(task, episodes, evaluation_task=None):
    runs = (train_online(task, episodes, seed) for seed in range(5))
    return np.median(
        [(evaluation_task or task).compute_regret(run.get_greedy_actions()) for run in runs]
    )


def test_one_step_episodes_give_the_plain_mean_and_its_standard_error():
    rewards, learner = default_rng(0).exponential(size=500), QLambdaLearner(1, 1, 0.9)
    learner.learn_bandit_steps([0] * 500, rewards)
    q = learner.reader.compute_action_values(learner.states)
    assert q.values.item() == pytest.approx(rewards.mean(), rel=1e-12)
    assert q.standard_errors.item() == pytest.approx(rewards.std(ddof=1) / 500**0.5, rel=1e-12)


def test_equal_rewards_in_a_noisy_task_do_not_have_an_error_of_zero():
    learner = QLambdaLearner(1, 2, 1)
    learner.learn_bandit_steps([0] * 100 + [1] * 100, [0] * 199 + [1])
    assert 1.96 * learner.reader.compute_action_values(learner.states).standard_errors[0, 0] > 0.029


def test_bootstrapped_value_has_a_reason_instead_of_a_standard_error():
    learner = QLambdaLearner(2, 1, 1)
    for reward in range(20):
        learner.learn_episode([0, 1], [0, 0], [0, reward % 2])
    values = learner.reader.compute_state_values(learner.states)
    assert np.isnan(values.standard_errors).tolist() == [True, False]
    assert "bootstrapped value" in values.reason


@pytest.mark.parametrize(("gamma", "returns"), [(1, [7, 6, 4]), (0.5, [3, 4, 4])])
def test_a_first_episode_gives_its_returns(gamma, returns):
    learner = QLambdaLearner(3, 1, gamma)
    learner.learn_episode([0, 1, 2], [0, 0, 0], [1, 2, 4])
    assert learner.get_q_values()[:, 0].tolist() == returns


def test_non_greedy_action_cuts_the_trace():
    learner = QLambdaLearner(2, 2, 0.5)
    learner.learn_episode([1], [0], [10])
    learner.learn_episode([0, 1], [0, 1], [0, -100])
    np.testing.assert_equal(learner.get_q_values(), [[5, np.nan], [10, -100]])


def test_later_rewards_are_discounted_by_the_step_duration():
    learner = QLambdaLearner(2, 2, 0.5)
    learner.learn_episode([0, 1], [0, 0], [1, 16], durations=[3, 1])
    learner.learn_episode([0, 1], [1, 0], [1, 16], durations=[0, 1])
    assert learner.get_q_values()[0].tolist() == [3, 17]


def test_durations_that_vary_are_averaged():
    learner, count = QLambdaLearner(2, 1, 0.5), 2000
    steps = [0, 1] * count, [0, 0] * count, [0, 8] * count
    learner.learn_batch(
        np.arange(count + 1) * 2, *steps, [FINAL_TERMINATED] * count, [1, 1, 3, 1] * (count // 2)
    )
    assert learner.get_q_values()[0, 0] == pytest.approx((4 + 1) / 2, abs=0.02)


def test_deterministic_pair_bootstraps_from_the_latest_value():
    learner = QLambdaLearner(2, 2, 1)
    for action in [0] * 100 + [1]:
        learner.learn_episode([0, 1], [0, action], [0, action])
    assert learner.get_q_values()[0, 0] == 1


@pytest.mark.parametrize("rewards", [[2, 2, 8], [-1, -100, -1], [1, 2, 3]])
def test_value_of_an_unvisited_final_state_follows_a_reward_offset(rewards):
    original, shifted = QLambdaLearner(4, 1, 0.5), QLambdaLearner(4, 1, 0.5)
    original.learn_episode([0, 1, 2], [0, 0, 0], rewards, final=3)
    shifted.learn_episode([0, 1, 2], [0, 0, 0], np.add(rewards, 50), final=3)
    assert (shifted.get_q_values() - original.get_q_values())[:3] == pytest.approx(50 / (1 - 0.5))


@pytest.mark.parametrize("gamma", [0.5, 0.99])
def test_values_and_errors_lie_within_the_bounds_of_the_rewards(gamma):
    for seed in range(20):
        learner, rng = QLambdaLearner(4, 2, gamma), default_rng(seed)
        for reward_probability in rng.choice([0, 0.5, 1], 12):
            length = rng.choice([1, 30])
            rewards, final = (
                rng.random(length) < reward_probability,
                rng.choice([FINAL_TERMINATED, 0]),
            )
            learner.learn_episode(*rng.integers([[4], [2]], size=(2, length)), rewards, final)
            q = learner.reader.compute_action_values(learner.states)
            assert 0 <= np.nanmin(q.values) <= np.nanmax(q.values) <= 1 / (1 - gamma)
            assert not (q.standard_errors > 0.5).any()


def test_untried_legal_actions_are_explored_and_illegal_ones_never():
    learner = QLambdaLearner(2, 3, 0.9, legal_actions=[{"state": 0, "actions": [0, 2]}])
    learner.learn_episode([0], [0], [1])
    tried, illegal, untried = learner.get_behavior_policy()[0]
    assert untried >= tried > illegal == 0
    assert learner.get_behavior_policy()[1] == pytest.approx([1 / 3] * 3)
    learner.learn_episode([0], [2], [0])
    best, illegal, worst = learner.get_behavior_policy()[0]
    assert best > worst > illegal == 0


def test_action_with_one_low_sample_is_retried_despite_zero_variance():
    learner = QLambdaLearner(1, 2, 1)
    learner.learn_bandit_steps([1] + [0] * 1000, [0] + [1] * 1000)
    expected_steps_until_retry = 1 / learner.get_behavior_policy()[0, 1]
    assert expected_steps_until_retry < learner.algorithm.totals[totals.STEPS]


def test_without_rewards_the_behavior_prefers_the_less_explored_state():
    learner = QLambdaLearner(3, 2, 0.9)
    for index in range(50):
        learner.learn_episode([0, 1], [0, index % 2], [0, 0])
        learner.learn_episode([0, 2], [1, 0], [0, 0])
    assert learner.get_behavior_policy()[0, 1] > 0.5


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_learning_is_invariant_to_the_reward_scale(factor):
    task = load_task("noisy-grid")
    unscaled, scaled = (
        train_online(variant, 100).agent for variant in (task, task.scale_rewards(factor))
    )
    np.testing.assert_equal(scaled.get_estimates().q, unscaled.get_estimates().q * factor)
    np.testing.assert_equal(scaled.get_behavior_policy(), unscaled.get_behavior_policy())


@pytest.mark.parametrize("shift", [-100, 100])
def test_continuing_task_is_solved_with_any_reward_offset(shift):
    task = load_task("machine")
    assert compute_median_regret(replace(task, rewards=task.rewards + shift), 400, task) <= 0.05


def test_noise_causes_no_maximization_bias_or_drift_alarm():
    """Bootstrapping from the maximum of ten noisy Q would accumulate a bias of about 45."""
    for agent in (
        train_online(load_task("noise"), 1000).agent,
        train_offline(load_task("noise"), 1000, seed=0),
    ):
        assert abs(agent.get_estimates().values.mean()) < 6
        assert agent.algorithm.totals[totals.CHANGED_AT_STEP] == 0


def test_undiscounted_greedy_policy_does_not_cycle():
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False).unwrapped
    deterministic = Task.tabulate(
        lambda s, a: lake.P[s][a], lake.initial_state_distrib, 4, 1.0, 100
    )
    slippery = load_task("lake-log")
    for seed in range(10):
        assert deterministic.compute_regret(
            train_offline(deterministic, 2000, seed).get_greedy_actions()
        ) == pytest.approx(0, abs=1e-6)
        agent = train_offline(slippery, 10_000, seed)
        # A policy that cycles has a regret of 1.
        assert slippery.compute_regret(agent.get_greedy_actions()) < 0.5
        assert agent.get_estimates().values[0] < 0.9  # the optimum is 0.82


@pytest.mark.parametrize(
    "name", ["FrozenLake-v1", "CliffWalking-v1", "river", "corridor", "deep-sea", "key-door"]
)
def test_tasks_are_solved_within_the_episodes_of_the_benchmark(name):
    task = load_task(name)
    assert compute_median_regret(task, TRIALS[name].episode_count) <= task.tolerance


def test_long_stochastic_corridor_with_step_costs_is_solved():
    forward = default_rng(2).integers(2, size=40)

    def iter_outcomes(state, action):
        for probability, move in (0.8, 1 if action == forward[state] else -1), (0.1, 0), (0.1, -1):
            yield probability, np.clip(state + move, 0, 39), -1, state + move == 40

    corridor = Task.tabulate(iter_outcomes, np.eye(40)[0], 2, 0.995, time_limit=400)
    assert compute_median_regret(corridor, TRIALS["corridor"].episode_count) <= 0.05


def test_selecting_overestimated_actions_raises_no_drift_alarm():
    agent = train_online(load_task("ICU-Sepsis"), 51_200).agent
    assert not agent.algorithm.totals[totals.CHANGED_AT_STEP]


def test_behavior_policy_converges_to_a_high_return():
    task = load_task("Taxi-v4")
    episodes = simulate_episodes(
        task, train_online(task, 4000).agent.get_behavior_policy(), 1000, default_rng(0)
    )
    assert episodes.rewards.sum() / 1000 > 5  # the best is 7.9


def test_equal_values_do_not_stall_exploration():
    run = TrainingRun(TRIALS["MountainCar-v0"], create_agent(load_task("MountainCar-v0")), seed=0)
    run.run_until(1000)
    assert run.step_count < 200 * 1000  # some episode reached the goal


def test_a_good_initial_policy_guides_the_first_thousands_of_steps():
    task = load_task("lost-sales")
    heuristic = {"greedy": custom_tasks.create_lost_sales_heuristic().tolist()}
    warm, cold = (
        train_online(task, 30, initial_policy=policy).score_sum / 30 for policy in (heuristic, None)
    )
    assert task.optimal_score - warm < (task.optimal_score - cold) / 2


def test_drift_discards_old_rewards_and_retries_every_action():
    learner, noise = QLambdaLearner(1, 2, 1), default_rng(0).normal(0, 0.3, 5400)
    learner.learn_bandit_steps(
        [1] * 100 + [0] * 4900, noise[:5000] + np.repeat([0, 1], [100, 4900])
    )
    assert learner.get_behavior_policy()[0, 1] < 0.01
    learner.learn_bandit_steps([0] * 400, noise[5000:] + 0.4)
    assert learner.algorithm.totals[totals.CHANGED_AT_STEP] == 5000
    assert learner.get_q_values()[0, 0] == pytest.approx(0.4, abs=0.1)
    assert learner.get_behavior_policy()[0, 1] >= 0.5  # as for an untried action


def test_optimal_policy_is_learned_from_a_uniform_log():
    task = load_task("Taxi-v4")
    assert task.compute_regret(train_offline(task, 3000, seed=0).get_greedy_actions()) <= 0.05


def test_pair_with_a_missing_mean_reward_learns_without_a_drift_alarm():
    learner = QLambdaLearner(2, 1, 0.5)
    learner.learn_episode([1], [0], [0])
    learner.learn_episode([0, 1], [0, 0], [4, 0])
    learner.learn_bandit_steps([0] * 20, [4] * 20)
    learner.algorithm.cells[0, 0, MEAN_REWARD] = MISSING_REWARD
    learner.learn_bandit_steps([0] * 2000, default_rng(0).normal(5, 1, 2000))
    assert learner.get_q_values()[0, 0] == pytest.approx(5, abs=0.2)
    assert learner.algorithm.totals[totals.CHANGED_AT_STEP] == 0
    assert np.isfinite(learner.algorithm.summary).all()


def test_first_visits_alone_can_be_counted():
    learner = QLambdaLearner(1, 1, 0.5, visits="first")
    learner.learn_episode([0, 0], [0, 0], [1, 2])
    q = learner.reader.compute_action_values(learner.states)
    assert (q.values.item(), q.visits.item()) == (2, 1)
