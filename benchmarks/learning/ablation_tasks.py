"""Small tasks for ablating a learner's heuristics: five to select on, and three to validate on."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.stats import binom, poisson

from benchmarks.learning.custom_tasks import MOVES
from benchmarks.learning.dynamics import (
    Ints,
    Outcome,
    Task,
    create_one_hot_distribution,
    create_uniform_distribution,
)

AVERAGE_REWARD_GAMMA = 0.999  # scores an average-reward task; the learner gets no discount


def _create_labels(state_count: int) -> list[str]:
    return [f"s{state}" for state in range(state_count)]


def create_key_door() -> Task:
    """Create a slippery grid with a sparse reward: 1 at D after visiting K, or 0.05 at exit E."""
    rows = ["S.E#..K", "...#...", ".......", ".###.#.", "D..#..."]
    cells = {(y, x): c for y, row in enumerate(rows) for x, c in enumerate(row) if c != "#"}
    positions = list(cells)

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        has_key, index = divmod(state, len(positions))
        y, x = positions[index]
        for move, probability in (MOVES[action], 0.85), ((0, 0), 0.15):
            position = (y + move[0], x + move[1])
            position = position if position in cells else (y, x)
            cell = cells[position]
            reward = 0.05 * (cell == "E") + (cell == "D" and has_key)
            next_state = (has_key or cell == "K") * len(positions) + positions.index(position)
            yield probability, next_state, reward, reward > 0

    return Task.tabulate(get_outcomes, create_one_hot_distribution(0, 2 * len(cells)), 4, 0.98, 80)


def create_service_rate() -> Task:
    """Create an average-reward queue: pay for one of 4 service rates, and for each waiting job."""
    capacity, arrival_probability = 12, 0.45
    service_probabilities, service_costs = (0.1, 0.4, 0.6, 0.9), (0, 2, 5, 12)

    def get_outcomes(length: int, action: int) -> Iterator[Outcome]:
        for arrived, served in product((0, 1), repeat=2):
            probability = binom.pmf(arrived, 1, arrival_probability)
            probability *= binom.pmf(served, 1, service_probabilities[action])
            next_length = max(length + arrived - served, 0)
            cost = service_costs[action] + length + 30 * (next_length > capacity)
            yield probability, min(next_length, capacity), -cost, False

    starts = create_one_hot_distribution(0, capacity + 1)
    return Task.tabulate(get_outcomes, starts, 4, AVERAGE_REWARD_GAMMA, 100, is_average_reward=True)


PERISHABLE_ORDER_COUNT = 7


def create_perishables() -> Task:
    """Create an inventory task with costs only. Orders take a day, and expire after two more.

    A state is the old and the fresh stock.
    """
    size = PERISHABLE_ORDER_COUNT
    demand_probabilities = binom.pmf(np.arange(9), 8, 0.35)

    def get_outcomes(state: int, order: int) -> Iterator[Outcome]:
        old, fresh = divmod(state, size)
        for demand, probability in enumerate(demand_probabilities):
            expired, shortage = max(old - demand, 0), max(demand - old - fresh, 0)
            remaining = max(fresh - max(demand - old, 0), 0)
            cost = 3 * expired + 5 * shortage + 0.5 * remaining
            yield probability, remaining * size + order, -cost, False

    return Task.tabulate(get_outcomes, create_one_hot_distribution(3, size**2), size, 0.95, 40)


def create_perishables_heuristic() -> Ints:
    """Return the base-stock policy that orders up to 7 units."""
    old, fresh = np.divmod(np.arange(PERISHABLE_ORDER_COUNT**2), PERISHABLE_ORDER_COUNT)
    return np.clip(7 - old - fresh, 0, PERISHABLE_ORDER_COUNT - 1)


def create_roads() -> Task:
    """Create a shortest-path task at γ = 1, with masks, noisy travel times and rare delays."""
    node_count, rng = 30, np.random.default_rng(11)
    jumps = np.array([-3, -1, 1, 2, 4, 6])
    is_open = (rng.random((node_count, len(jumps))) < 0.6) | (jumps == 1)
    times = rng.uniform(0.5, 1.5, is_open.shape) * (1 + np.abs(jumps))
    delay_probabilities = rng.choice([0, 0.05, 0.25], is_open.shape)

    def get_outcomes(node: int, road: int) -> Iterator[Outcome]:
        target, risk = node + jumps[road], delay_probabilities[node, road]
        if is_open[node, road] and target >= 0:
            for probability, delay in (1 - risk, 0), (risk, 12):
                cost = times[node, road] + delay
                yield probability, min(target, node_count - 1), -cost, target >= node_count

    starts = np.pad(create_uniform_distribution(5), (0, node_count - 5))
    labels = _create_labels(node_count)
    return Task.tabulate(get_outcomes, starts, len(jumps), 1.0, 60, reward_noise=1, labels=labels)


def create_funnel() -> Task:
    """Create a three-stage sales funnel with 4 segments, 4 messages and rare, large purchases."""
    segment_count, stage_count, action_count = 4, 3, 4
    rng = np.random.default_rng(12)
    rates = rng.beta(4, 4, (segment_count * stage_count, action_count))
    message_costs = rng.uniform(0, 0.3, action_count)

    def get_outcomes(state: int, action: int) -> list[Outcome]:
        rate, cost = rates[state, action], message_costs[action]
        if state < segment_count * (stage_count - 1):
            return [(rate, state + segment_count, -cost, False), (1 - rate, 0, -cost, True)]
        amounts = (0.8 * rate, 10), (0.2 * rate, 40), (1 - rate, 0)
        return [(probability, 0, amount - cost, True) for probability, amount in amounts]

    starts = np.pad(create_uniform_distribution(segment_count), (0, len(rates) - segment_count))
    return Task.tabulate(get_outcomes, starts, action_count, 1.0, stage_count)


DISPATCH_QUEUE_SIZE = 7


def create_dispatch() -> Task:
    """Create two queues with unequal servers: send each job to one, or reject it at a cost."""
    size, arrival_probability, service_probabilities = DISPATCH_QUEUE_SIZE, 0.7, (0.6, 0.15)

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        for events in product((0, 1), repeat=3):
            probability = binom.pmf(events, 1, (arrival_probability, *service_probabilities)).prod()
            lengths = np.array(divmod(state, size))
            is_rejected = action == 2 or lengths[action] == size - 1
            if not is_rejected:
                lengths[action] += events[0]
            lengths = np.maximum(lengths - events[1:], 0)
            cost = lengths.sum() + 12 * events[0] * is_rejected
            yield probability, lengths[0] * size + lengths[1], -cost, False

    return Task.tabulate(get_outcomes, create_one_hot_distribution(0, size**2), 3, 0.97, 80)


def create_dispatch_heuristic() -> Ints:
    """Return the policy that joins the shortest queue."""
    fast, slow = np.divmod(np.arange(DISPATCH_QUEUE_SIZE**2), DISPATCH_QUEUE_SIZE)
    return (slow < fast).astype(np.int64)


def create_fishery() -> Task:
    """Create an average-reward harvest with logistic growth, masks and noisy prices."""
    capacity = 15

    def get_outcomes(stock: int, catch: int) -> Iterator[Outcome]:
        if catch <= stock:
            remaining = stock - catch
            mean_growth = 0.1 + 0.6 * remaining * (1 - remaining / capacity)
            probabilities = poisson.pmf(np.arange(6), mean_growth)
            for growth, probability in enumerate(probabilities / probabilities.sum()):
                yield probability, min(remaining + growth, capacity), catch - 0.05 * catch**2, False

    return Task.tabulate(
        get_outcomes,
        create_one_hot_distribution(4, capacity + 1),
        5,
        AVERAGE_REWARD_GAMMA,
        100,
        reward_noise=1,
        labels=_create_labels(capacity + 1),
        is_average_reward=True,
    )


def create_hanoi() -> Task:
    """Create the Tower of Hanoi with 4 disks, masks and a sparse reward. A move fails 1 in 5."""
    layouts = list(product(range(3), repeat=4))  # each disk's peg, the smallest disk first
    moves = [(source, target) for source in range(3) for target in range(3) if source != target]

    def get_outcomes(state: int, action: int) -> list[Outcome]:
        pegs, (source, target) = layouts[state], moves[action]
        if source not in pegs or target in pegs[: (disk := pegs.index(source))]:
            return []
        next_state = layouts.index((*pegs[:disk], target, *pegs[disk + 1 :]))
        is_solved = next_state == len(layouts) - 1
        return [(0.8, next_state, float(is_solved), is_solved), (0.2, state, 0, False)]

    starts, labels = create_one_hot_distribution(0, len(layouts)), _create_labels(len(layouts))
    return Task.tabulate(get_outcomes, starts, len(moves), 0.97, 100, labels=labels)


ZIPKIN_STOCK_COUNT, ZIPKIN_ORDER_COUNT = 31, 13


def create_zipkin_inventory() -> Task:
    """Create Zipkin's (2008) lost-sales task: mean demand 5, lead time 2, penalty 4.

    A state is the stock and the open order. The optimal cost is 4.40 a period.
    """
    stock_count, order_count = ZIPKIN_STOCK_COUNT, ZIPKIN_ORDER_COUNT
    demand_probabilities = poisson.pmf(np.arange(18), 5)
    demand_probabilities /= demand_probabilities.sum()

    def get_outcomes(state: int, order: int) -> Iterator[Outcome]:
        stock, arriving = divmod(state, order_count)
        for demand, probability in enumerate(demand_probabilities):
            remaining = max(stock - demand, 0)
            next_state = min(remaining + arriving, stock_count - 1) * order_count + order
            yield probability, next_state, -remaining - 4 * max(demand - stock, 0), False

    starts = create_one_hot_distribution(6 * order_count + 5, stock_count * order_count)
    return Task.tabulate(get_outcomes, starts, order_count, 0.99, 100)


def create_zipkin_heuristic() -> Ints:
    """Return the best base-stock policy, which orders up to 16 units and costs 4.64 a period."""
    states = np.arange(ZIPKIN_STOCK_COUNT * ZIPKIN_ORDER_COUNT)
    stock, arriving = np.divmod(states, ZIPKIN_ORDER_COUNT)
    return np.clip(16 - stock - arriving, 0, ZIPKIN_ORDER_COUNT - 1)
