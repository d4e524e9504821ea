"""The simulators of benchmarks/features, against known values and conservation laws."""

import math
from itertools import product

import numpy as np
import pytest
from scipy import sparse, stats

from benchmarks.features import call_center, held_out_tasks, lost_sales, tuning_tasks
from benchmarks.features.offers import OFFER_TASKS
from benchmarks.features.registry import TASKS
from benchmarks.features.runs import decode_state, list_actions
from benchmarks.features.task import Outcome, Score, Task, create_random_policy
from monteq.core.mdp import Mdp
from monteq.schemas.mdps import MdpSpec

RULE_TASKS = [task for task in TASKS.values() if task.rule]


def assert_within_error(score, expected):
    assert abs(score.mean - expected) < 3 * score.standard_error


def compute_base_stock_cost(level):
    """Return the exact cost at lead time 4, from the stationary distribution."""
    orders = np.array([item for item in product(range(16), repeat=3) if sum(item) <= level])
    states = np.array(
        [(stock, *item) for item in orders for stock in range(level - item.sum() + 1)]
    )
    indices = np.zeros((level + 1, 16, 16, 16), int)
    indices[*states.T] = np.arange(len(states))
    rows, demands = np.divmod(np.arange(30 * len(states)), 30)
    stock, first, second, third = states[rows].T
    order = np.minimum(level - states[rows].sum(axis=1), 15)
    columns = indices[np.maximum(stock - demands, 0) + first, second, third, order]
    probabilities = stats.poisson.pmf(np.arange(30), 5)[demands]
    matrix = sparse.csr_array((probabilities, (columns, rows)), (len(states),) * 2)
    distribution = np.full(len(states), 1 / len(states))
    for _ in range(100):
        distribution = matrix @ distribution
    costs = np.maximum(stock - demands, 0) + 9 * np.maximum(demands - stock, 0)
    return np.sum(distribution[rows] * probabilities * costs)


def test_base_stock_cost_matches_published_value():
    task = TASKS["lost_sales_4"]
    exact_cost = compute_base_stock_cost(task.rule.parameters["level"])
    assert exact_cost == pytest.approx(7.27, abs=0.01)
    assert_within_error(task.score_policy(task.rule.policy, run_count=30), -exact_cost)


def test_lost_sales_reward_has_the_reported_mean():
    simulator = lost_sales.LostSales(4, seed=0)
    outcomes = [simulator.step(4) for _ in range(5000)]
    errors = np.array([outcome.reward - outcome.mean_reward for outcome in outcomes])
    assert_within_error(Score.from_samples(errors), 0)


def test_unanswered_calls_cost_their_wait_and_abandonment():
    task = TASKS["call_center"]
    score = task.score_policy(lambda states, _: np.full(len(states), 3), run_count=6)
    call_costs = (
        call_center.HOLDING_COSTS / call_center.ABANDONMENT_RATES + call_center.ABANDONMENT_COSTS
    )
    assert_within_error(score, -call_costs @ call_center.ARRIVAL_RATES)


def test_reservation_beats_c_mu():
    rule, reservation = (
        TASKS["call_center"].simulate_runs(item.policy, run_count=5)
        for item in (TASKS["call_center"].rule, call_center.RESERVATION_RULE)
    )
    gain = Score.from_samples(reservation - rule)
    assert gain.mean > 3 * gain.standard_error


def test_routing_to_one_server_is_a_finite_mm1_queue():
    load = tuning_tasks.ROUTING_ARRIVAL_RATE / tuning_tasks.SERVER_RATES[0]
    distribution = load ** np.arange(tuning_tasks.SERVER_CAPACITY + 1)
    distribution /= distribution.sum()
    rejection_rate = tuning_tasks.ROUTING_ARRIVAL_RATE * distribution[-1]
    cost = distribution @ np.arange(len(distribution)) + rejection_rate * 20
    task = TASKS["server_routing"]
    score = task.score_policy(lambda states, _: np.zeros(len(states), int), run_count=10)
    assert_within_error(score, -cost)


def test_perishables_sell_all_demand_when_stock_is_ample():
    task = TASKS["perishables"]
    score = task.score_policy(lambda states, _: np.full(len(states), 14), run_count=10)
    demand = tuning_tasks.WEEKDAY_DEMANDS.mean()
    assert_within_error(score, 5 * demand - 3 * 14 - (14 - demand))


def test_unreplaced_components_fail_at_the_renewal_rate():
    # The expected lifetime of gamma increments with shape 2 is 1 / mean + (1 + 1 / 2) / 2.
    failure_rate = np.sum(1 / (1 / held_out_tasks.COMPONENT_WEAR + 0.75))
    task = TASKS["group_replacement"]
    score = task.score_policy(lambda states, _: np.zeros(len(states), int), run_count=10)
    assert_within_error(score, -held_out_tasks.FAILURE_COST * failure_rate)


@pytest.mark.parametrize("task", RULE_TASKS, ids=lambda task: task.name)
def test_states_match_the_spec_and_rule_beats_random_actions(task):
    mdp = Mdp(MdpSpec(name=task.name, **task.spec))
    action_count = len(list_actions(task.spec["actions"]))
    random_policy = create_random_policy(action_count)

    def select_random_actions(states, illegal):
        dimensions = task.spec["states"]["dimensions"]
        row = [
            value if dimension.get("continuous") else int(value)
            for dimension, value in zip(dimensions, states[0].tolist(), strict=True)
        ]
        coordinates = mdp.encode_coordinate_row(decode_state(dimensions, row))
        np.testing.assert_array_equal(coordinates, states[0])
        return random_policy(states, illegal)

    def select_rule_actions(states, illegal):
        actions = task.rule.policy(states, illegal)
        assert illegal is None or not illegal[np.arange(len(actions)), actions].any()
        return actions

    run_count = 3 if task.horizon else 100
    rule_score, random_score = (
        task.score_policy(policy, run_count=run_count).mean
        for policy in (select_rule_actions, select_random_actions)
    )
    assert mdp.actions.size == action_count
    assert 4 <= len(mdp.state_dimensions) <= 30
    assert rule_score > random_score


@pytest.mark.parametrize("task", OFFER_TASKS, ids=lambda task: task.name)
def test_offer_log_has_the_true_mean_and_best_offers_have_no_regret(task):
    log = task.generate_log(seed=0)
    means = task.compute_mean_rewards(log.states)[np.arange(len(log.actions)), log.actions]
    assert_within_error(Score.from_samples(log.rewards - means), 0)
    _, regret = task.score_policy(lambda states, _: task.compute_mean_rewards(states).argmax(1))
    assert regret == 0


def test_reward_rate_excludes_warmup_and_divides_by_duration():
    class Counter:
        def __init__(self, seed):
            self.state = [0]

        def step(self, action):
            self.state = [self.state[0] + 1]
            return Outcome(self.state[0], duration=2)

    task = Task("counter", Counter, 10, run_count=2, horizon=6, warmup=4)
    assert math.isclose(task.score_policy(create_random_policy(1)).mean, (3 + 4 + 5) / 6)
