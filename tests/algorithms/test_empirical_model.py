"""`empirical_model` in process, on the benchmark's simulator."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.learning import scenarios, simulator, tasks
from benchmarks.learning.agents import LIMITS, InProcessAgent
from benchmarks.learning.classic_tasks import create_deep_sea
from benchmarks.learning.dynamics import Task, create_uniform_distribution
from benchmarks.learning.runs import TrainingRun
from benchmarks.learning.tasks import TRIALS, Trial
from monteq.algorithms import totals
from monteq.algorithms.model_based import constants, layout, probability_prior
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch


def generate_batch(task, episode_count, seed):
    rng = np.random.default_rng(seed)
    steps = simulator.simulate_episodes(task, task.build_uniform_policy(), episode_count, rng)
    finals = np.where(steps.truncated, steps.final_states, FINAL_TERMINATED)
    states, actions, finals = (a.astype(np.int32) for a in (steps.states, steps.actions, finals))
    return Batch(steps.offsets, states, actions, steps.rewards, finals, steps.probabilities)


def apply_batches(algorithm, *batches, limits=LIMITS):
    batches_by_sequence = dict(enumerate(batches, algorithm.version + 1))
    delta, failures = compute_delta(algorithm, batches_by_sequence, limits)
    algorithm.apply_delta(delta, max(batches_by_sequence))
    return failures


def get_stored_bytes(algorithm):
    return {name: array.tobytes() for name, array in algorithm.get_stored_arrays().items()}


def train_agents(trial, episode_count, seed_count=3):
    runs = [TrainingRun(trial, InProcessAgent(trial.task), seed) for seed in range(seed_count)]
    for run in runs:
        run.run_until(episode_count)
    return runs


def compute_regrets(trial, episode_count, seed_count=3):
    runs = train_agents(trial, episode_count, seed_count)
    return [trial.task.compute_regret(run.get_greedy_actions()) for run in runs]


def test_counts_match_dictionary_after_growth_and_rejected_batches():
    task, rewards = tasks.load_task("noisy-grid"), defaultdict(list)
    algorithm = InProcessAgent(task).algorithm
    for seed in range(6):
        low_limits = LIMITS._replace(transitions=algorithm.counts.size + 5)
        assert apply_batches(algorithm, generate_batch(task, 99, 9), limits=low_limits)
        apply_batches(algorithm, batch := generate_batch(task, 1, seed))
        next_states = [*batch.states[1:], max(batch.finals[0], layout.TERMINAL_STATE)]
        keys = zip(batch.states * task.action_count + batch.actions, next_states, strict=True)
        for key, reward in zip(keys, batch.rewards, strict=True):
            rewards[key].append(reward)
    expected = [[*key, len(r), np.mean(r), np.var(r) * len(r)] for key, r in rewards.items()]
    np.testing.assert_allclose(algorithm.get_stored_arrays()["counts"], expected)


@pytest.mark.parametrize("settings", [{}, {"gamma": 1.0}, {"half_life_steps": 300}])
def test_state_is_independent_of_grouping_restarts_and_uncommitted_updates(settings):
    task = tasks.load_task("noisy-grid")
    drifted_task = replace(task, rewards=-3 * task.rewards)
    batches = [generate_batch(task if seed < 20 else drifted_task, 4, seed) for seed in range(30)]
    grouped, incremental = (InProcessAgent(task, **settings).algorithm for _ in range(2))
    apply_batches(grouped, *batches)
    for index, batch in enumerate(batches):
        before = get_stored_bytes(incremental)
        compute_delta(incremental, {index + 1: batches[-1 - index]}, LIMITS)
        assert get_stored_bytes(incremental) == before
        apply_batches(incremental, batch)
        if index % 7 == 3:
            deltas = list(incremental.iter_snapshot_deltas())
            incremental = InProcessAgent(task, **settings).algorithm
            for delta in deltas:
                incremental.apply_delta(delta, index + 1)
    assert get_stored_bytes(incremental) == get_stored_bytes(grouped)
    np.testing.assert_array_equal(incremental.history, grouped.history)


def test_plan_from_counts_plans_only_unplanned_counts():
    task = tasks.load_task("machine")
    trained, restored = (InProcessAgent(task).algorithm for _ in range(2))
    restored.plan_from_counts()
    assert get_stored_bytes(restored) == get_stored_bytes(trained)

    apply_batches(trained, generate_batch(task, 20, 0))
    expected = get_stored_bytes(trained)
    trained.plan_from_counts()
    assert get_stored_bytes(trained) == expected

    for delta in trained.iter_snapshot_deltas():
        if delta.patches.keys() <= {"counts", "starts", "totals"}:
            restored.apply_delta(delta, 1)
    restored.plan_from_counts()
    np.testing.assert_allclose(restored.plan[:, layout.GREEDY], trained.plan[:, layout.GREEDY])
    changed = {name for name, data in get_stored_bytes(restored).items() if data != expected[name]}
    assert not changed & {"counts", "starts", "totals"}


@pytest.mark.parametrize("name", ["CliffWalking-v1", "river", "FrozenLake-v1"])
def test_solves_task_within_benchmark_budget(name):
    assert np.median(compute_regrets(TRIALS[name], TRIALS[name].episode_count)) < 0.05


def test_solves_deep_sea_of_depth_30():
    """A uniform policy would need about 2³⁰ episodes to find the reward."""
    (regret,) = compute_regrets(Trial(lambda: create_deep_sea(30), 1000), 1000, seed_count=1)
    assert regret < 0.05


def make_bandit_batch(rewards_by_action, state=0):
    """Make one-step episodes in `state`, with these rewards for each action."""
    lengths = list(map(len, rewards_by_action.values()))
    actions = np.repeat(list(rewards_by_action), lengths).astype(np.int32)
    rewards = np.concatenate(list(rewards_by_action.values()), dtype=float)
    finals = np.full(len(actions), FINAL_TERMINATED, np.int32)
    return Batch(np.arange(len(actions) + 1), 0 * actions + state, actions, rewards, finals)


def create_bandit_agent(state_count, action_count, **settings):
    starts = create_uniform_distribution(state_count)
    task = Task.tabulate(lambda *_: [(1, 0, 0, True)], starts, action_count, 1.0, 1)
    return InProcessAgent(task, **settings)


def test_action_with_no_reward_in_few_samples_is_retried():
    agent = create_bandit_agent(1, 2)
    apply_batches(agent.algorithm, make_bandit_batch({0: ([1] + [0] * 9) * 100, 1: [0] * 5}))
    assert agent.get_greedy_actions()[0] == 0
    assert agent.get_behavior_policy()[0, 1] > 0.1


def test_decay_keeps_values_of_stale_state_within_reward_range():
    agent = create_bandit_agent(2, 2, half_life_steps=1000)
    stale = make_bandit_batch({0: [0, 1] * 40, 1: [0, 1, 1, 1] * 5})
    apply_batches(agent.algorithm, stale, make_bandit_batch({0: [0, 1] * 10_000}, state=1))
    reader, states = agent.algorithm.create_reader(), np.zeros(1, np.int32)
    q = reader.compute_action_values(states)
    assert q.values[0] == pytest.approx([0.5, 0.75], abs=0.3)
    assert (q.standard_errors <= 1).all()
    assert reader.get_preferences(states)[0] == pytest.approx([0.5, 0.75], abs=0.01)
    assert (reader.get_cumulative_weights(states)[0] < 0.001).all()


def test_baseline_halves_online_regret():
    trial = replace(TRIALS["zipkin"], episode_count=100)
    baseline = {"greedy": scenarios.HEURISTIC_POLICIES["zipkin"]().tolist()}
    regrets = []
    for settings in {"baseline": baseline}, {}:
        run = TrainingRun(trial, InProcessAgent(trial.task, **settings), seed=0)
        run.run_until(trial.episode_count)
        regrets.append(trial.task.optimal_score - run.score_sum / trial.episode_count)
    assert regrets[0] < regrets[1] / 2


def test_exploration_starts_next_to_baseline_and_later_finds_distant_action():
    outcomes = [[(1, 0, reward, True)] for reward in (1, 0, 0, 0, 0, 0, 0, 2)]
    task = Task.tabulate(lambda _, action: outcomes[action], np.ones(1), 8, 1.0, 1)
    run = TrainingRun(Trial(lambda: task, 0), InProcessAgent(task, baseline={"greedy": [0]}), 0)
    run.run_until(1)
    probabilities = run.agent.get_behavior_policy()[0]
    assert probabilities[0] > 0.5
    assert probabilities[1] > probabilities[2:].sum()
    run.run_until(10_000)
    assert run.get_greedy_actions()[0] == 7


@pytest.mark.parametrize("sample_count", [30, 3000])
def test_headroom_matches_posterior_quantile_of_two_equal_actions(sample_count):
    """The regret is the positive part of a normal difference with a variance of 2 / n."""
    agent, rewards = create_bandit_agent(1, 2), [-1, 1] * (sample_count // 2)
    apply_batches(agent.algorithm, make_bandit_batch({0: rewards, 1: rewards}))
    headroom = agent.algorithm.create_reader().estimate_headroom()
    assert headroom == pytest.approx(1.645 * np.sqrt(2 / sample_count), rel=0.5)


def test_headroom_is_null_with_untried_action_and_zero_with_separated_actions():
    agent = create_bandit_agent(1, 2)
    apply_batches(agent.algorithm, make_bandit_batch({0: [9, 11] * 5000}))
    assert np.isnan(agent.algorithm.create_reader().estimate_headroom())
    apply_batches(agent.algorithm, make_bandit_batch({1: [0, 2] * 5000}))
    assert agent.algorithm.create_reader().estimate_headroom() == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("name", "episode_count"), [("forest", 60), ("offers", 1000)])
def test_headroom_covers_true_regret(name, episode_count):
    task, run_count = TRIALS[name].task, 12
    runs = train_agents(TRIALS[name], episode_count, run_count)
    regrets = [task.compute_regret(run.get_greedy_actions()) * task.regret_scale for run in runs]
    headrooms = np.array([run.agent.snapshot.reader.estimate_headroom() for run in runs])
    assert np.isfinite(headrooms).any()
    assert (regrets > headrooms + 1e-9).sum() <= binom.ppf(0.99, run_count, 0.05)


def test_headroom_under_average_reward_bounds_the_rate():
    agent = InProcessAgent(task := TRIALS["service-rate"].task)
    apply_batches(agent.algorithm, generate_batch(task, 500, 0))
    optimal_rate = (1 - task.gamma) * task.optimal_value
    regret = (1 - task.gamma) * task.regret_scale * task.compute_regret(agent.get_greedy_actions())
    headroom = agent.algorithm.create_reader().estimate_headroom()
    assert regret - 1e-9 <= headroom < abs(optimal_rate) / 5


def test_undiscounted_greedy_policy_always_terminates():
    task = TRIALS["lake-log"].task
    policy = task.build_uniform_policy()
    for seed in range(3):
        agent, rng = InProcessAgent(task), np.random.default_rng(seed)
        agent.learn(simulator.simulate_episodes(task, policy, 3000, rng))
        for _ in range(60):
            agent.learn(simulator.simulate_episodes(task, policy, 10, rng))
            # A policy that never terminates has a regret of 1.
            assert task.compute_regret(agent.get_greedy_actions()) < 0.7


@pytest.mark.parametrize("batch_count", [1, 2, 5])
def test_reweighting_corrects_seasonal_confounding(batch_count):
    rng, size = np.random.default_rng(batch_count), 20_000
    is_peak = np.arange(size) < size / 2
    actions = (rng.random(size) < np.where(is_peak, 0.1, 0.9)).astype(np.int32)
    rewards = 1.0 * (rng.random(size) < 0.15 + 0.4 * is_peak + 0.1 * actions)
    finals = np.full(size, FINAL_TERMINATED, np.int32)
    probabilities = np.where(is_peak == actions, 0.1, 0.9)
    log = Batch(np.arange(size + 1), 0 * actions, actions, rewards, finals, probabilities)
    algorithm = InProcessAgent(tasks.load_task("bandit")).algorithm
    batch_indices = np.arange(size) * batch_count // size
    apply_batches(algorithm, *(log.select_episodes(batch_indices == k) for k in range(batch_count)))
    q = algorithm.create_reader().compute_action_values(np.zeros(1, np.int32)).values[0]
    assert algorithm.priors[layout.REWEIGHTING_ACTIVE]
    assert q[:2] == pytest.approx([0.35, 0.45], abs=0.04)


def test_stationary_task_triggers_neither_reweighting_nor_drift():
    for run in train_agents(TRIALS["noisy-grid"], 600):
        assert not run.agent.algorithm.priors[layout.REWEIGHTING_ACTIVE]
        assert not run.agent.algorithm.totals[totals.CHANGED_AT_STEP]


def test_posterior_shrinks_toward_shared_probability():
    counts = np.random.default_rng(0).multinomial(12, [1 / 3] * 3, 300).ravel()
    size = constants.MAX_SHRINKAGE_SAMPLES + 1
    histogram, prior = np.zeros((size, size)), np.zeros(len(probability_prior.PROBABILITY_GRID))
    np.add.at(histogram[12], counts[counts > 0], 1)
    for _ in range(10):
        probability_prior.refit_prior(prior, histogram, probability_prior.compute_likelihoods())
    table = probability_prior.build_posterior_table(prior)
    assert table[12, [2, 6], layout.POSTERIOR_MEAN] == pytest.approx(1 / 3, abs=0.04)
