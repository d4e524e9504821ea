"""Tasks of kinds that Gymnasium's lack: continuing, noisy, long or large."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.stats import binom, poisson

from benchmarks.learning.dynamics import (
    Floats,
    Ints,
    Outcome,
    Task,
    create_one_hot_distribution,
    create_uniform_distribution,
)

MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]


def _create_grid_task(
    rows: list[str],
    slip_probability: float,
    rewards: dict[str, float],
    time_limit: int,
    noise: float = 0,
) -> Task:
    """Create a gridworld from S to a terminal G or X, with walls (#) and `rewards` by cell type."""
    cells = {
        (row, column): cell_type
        for row, line in enumerate(rows)
        for column, cell_type in enumerate(line)
        if cell_type != "#"
    }
    positions = list(cells)

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        row, column = positions[state]
        for turn, probability in (
            (0, 1 - slip_probability),
            (1, slip_probability / 2),
            (-1, slip_probability / 2),
        ):
            down, right = MOVES[(action + turn) % 4]
            position = (row + down, column + right)
            position = position if position in cells else (row, column)
            cell_type = cells[position]
            yield (
                probability,
                positions.index(position),
                rewards.get(cell_type, rewards["."]),
                cell_type in "GX",
            )

    start_distribution = np.array(
        [cell_type == "S" for cell_type in cells.values()], dtype=np.float64
    )
    return Task.tabulate(
        get_outcomes,
        start_distribution / start_distribution.sum(),
        4,
        0.99,
        time_limit,
        reward_noise=noise,
    )


def create_river() -> Task:
    """Create a continuing task with a small reward downstream and a far larger one upstream."""
    last_state = 7

    def get_outcomes(state: int, action: int) -> list[Outcome]:
        lower_state = max(state - 1, 0)
        if action == 0:
            return [(1, lower_state, 0.01 * (state == 0), False)]
        transitions = ((0.4, min(state + 1, last_state)), (0.55, state), (0.05, lower_state))
        return [
            (probability, next_state, float(state == next_state == last_state), False)
            for probability, next_state in transitions
        ]

    return Task.tabulate(
        get_outcomes, create_one_hot_distribution(0, last_state + 1), 2, 0.99, time_limit=100
    )


def create_noisy_grid() -> Task:
    """Create a gridworld whose reward noise has a standard deviation of twice the step cost."""
    rows = ["S......", "..~~~..", "..~X~..", "..~~~..", ".....#.", ".X..##.", "......G"]
    return _create_grid_task(
        rows, 0.1, {".": -1, "~": -3, "X": -20, "G": 30}, time_limit=100, noise=2
    )


def create_corridor() -> Task:
    """Create 50 cells in a row, rewarded only at the end. The forward action differs by cell."""
    length = 50
    forward_actions = np.random.default_rng(1).integers(2, size=length)

    def get_outcomes(state: int, action: int) -> list[Outcome]:
        forward_probability = 0.9 if action == forward_actions[state] else 0.1
        is_last_state = state == length - 1
        return [
            (forward_probability, min(state + 1, length - 1), float(is_last_state), is_last_state),
            (1 - forward_probability, max(state - 1, 0), 0, False),
        ]

    return Task.tabulate(
        get_outcomes, create_one_hot_distribution(0, length), 2, 0.99, time_limit=300
    )


def create_random_graph() -> Task:
    """Create a continuing task: 300 states, 10% of them rewarded, 3 random successors per pair."""
    state_count, action_count = 300, 4
    rng = np.random.default_rng(2)
    successors = rng.integers(state_count, size=(state_count, action_count, 3))
    probabilities = rng.dirichlet(np.ones(3), size=(state_count, action_count))
    rewards = rng.random(state_count) * (rng.random(state_count) < 0.1)

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        for probability, next_state in zip(
            probabilities[state, action], successors[state, action], strict=True
        ):
            yield probability, next_state, rewards[next_state], False

    return Task.tabulate(
        get_outcomes, create_uniform_distribution(state_count), action_count, 0.99, time_limit=100
    )


def create_machine() -> Task:
    """Create a continuing, noisy task: run, service or replace a machine with 12 wear levels."""
    max_wear = 11

    def get_outcomes(wear: int, action: int) -> list[Outcome]:
        output = 10 * (1 - (wear / max_wear) ** 2)
        return [
            [(0.7, wear, output, False), (0.3, min(wear + 1, max_wear), output, False)],
            [(0.6, max(wear - 2, 0), -4, False), (0.4, wear, -4, False)],
            [(1.0, 0, -25.0, False)],
        ][action]

    return Task.tabulate(
        get_outcomes,
        create_uniform_distribution(max_wear + 1),
        3,
        0.95,
        time_limit=50,
        reward_noise=5,
    )


def create_machine_heuristic() -> Ints:
    """Return the policy that runs the machine until wear level 10, then replaces it."""
    return np.where(np.arange(12) < 10, 0, 2)


STOCK_LEVEL_COUNT, ORDER_SIZE_COUNT = 20, 10


def create_lost_sales(mean_demand: float = 2) -> Task:
    """Create a continuing inventory task with a lead time of two days and lost sales.

    A state is the stock and the previous day's order.
    """
    demand_probabilities = poisson.pmf(np.arange(STOCK_LEVEL_COUNT), mean_demand)

    def get_outcomes(state: int, order: int) -> Iterator[Outcome]:
        stock, arriving = divmod(state, ORDER_SIZE_COUNT)
        for sold, probability in enumerate(
            [*demand_probabilities[:stock], 1 - demand_probabilities[:stock].sum()]
        ):
            remaining = stock - sold
            next_state = min(remaining + arriving, STOCK_LEVEL_COUNT - 1) * ORDER_SIZE_COUNT + order
            yield probability, next_state, 5 * sold - 2 * order - 0.3 * remaining, False

    return Task.tabulate(
        get_outcomes,
        create_one_hot_distribution(4 * ORDER_SIZE_COUNT + 2, STOCK_LEVEL_COUNT * ORDER_SIZE_COUNT),
        ORDER_SIZE_COUNT,
        0.95,
        50,
    )


def create_lost_sales_heuristic() -> Ints:
    """Return the base-stock policy that orders up to 10 units, including those in transit."""
    stock, arriving = np.divmod(np.arange(STOCK_LEVEL_COUNT * ORDER_SIZE_COUNT), ORDER_SIZE_COUNT)
    return np.clip(10 - stock - arriving, 0, ORDER_SIZE_COUNT - 1)


def create_noise_task() -> Task:
    """Create a continuing task with random transitions and zero-mean rewards: every value is 0."""
    state_count = 20
    transitions = [(1 / state_count, next_state, 0.0, False) for next_state in range(state_count)]
    return Task.tabulate(
        lambda *_: transitions,
        create_uniform_distribution(state_count),
        10,
        0.99,
        100,
        reward_noise=1,
    )


def create_mine() -> Task:
    """Create a continuing task: a safe reward of 1, or 40 with probability 0.2 six levels down."""
    max_level = 6

    def get_outcomes(level: int, action: int) -> list[Outcome]:
        if action < 2:  # pan, or rest
            return [(1, 0, action == level == 0, False)]
        if level == max_level:
            return [(0.2, level, 40, False), (0.8, level, 0, False)]
        return [(0.5, level + 1, 0, False), (0.5, level, 0, False)]

    return Task.tabulate(
        get_outcomes, create_one_hot_distribution(0, max_level + 1), 3, 0.97, time_limit=60
    )


def create_adverts() -> Task:
    """Create a contextual bandit with 4 pages, 10 adverts and low click rates."""
    return _create_contextual_bandit(np.random.default_rng(8).beta(2, 25, size=(4, 10)))


def create_offers() -> Task:
    """Create a contextual bandit with 12 customer types and 8 offers."""
    return _create_contextual_bandit(np.random.default_rng(5).beta(1.5, 8, size=(12, 8)))


def _create_contextual_bandit(success_rates: Floats) -> Task:
    def get_outcomes(state: int, action: int) -> list[Outcome]:
        return [
            (success_rates[state, action], 0, 1, True),
            (1 - success_rates[state, action], 0, 0, True),
        ]

    return Task.tabulate(
        get_outcomes,
        create_uniform_distribution(len(success_rates)),
        success_rates.shape[1],
        1.0,
        time_limit=1,
    )


def create_inventory() -> Task:
    """Create a continuing task: order 0, 2, … 10 units a day; capacity 20, random demand."""
    capacity = 20
    demand_probabilities = binom.pmf(np.arange(9), 8, 0.4)

    def get_outcomes(stock: int, action: int) -> Iterator[Outcome]:
        available = min(stock + 2 * action, capacity)
        cost = 4 * (action > 0) + 2 * 2 * action + 0.2 * available
        for demand, probability in enumerate(demand_probabilities):
            sold = min(demand, available)
            yield probability, available - sold, 5 * sold - cost, False

    return Task.tabulate(
        get_outcomes, create_one_hot_distribution(0, capacity + 1), 6, 0.95, time_limit=60
    )


def create_four_rooms() -> Task:
    """Create four slippery rooms of 260 cells in total, rewarded only in the far corner."""
    hall, door, wall = "........#........", ".................", "###.#########.###"
    rows = ["S" + hall[1:], hall, hall, door, hall, hall, hall, hall, wall]
    rows += [hall, hall, hall, hall, hall, door, hall, hall[:-1] + "G"]
    return _create_grid_task(rows, 0.2, {".": 0, "G": 1}, time_limit=400)


def create_ladder() -> Task:
    """Create a 30-rung ladder with a step cost. Each rung permutes up, stay and down."""
    rung_count = 30
    rng = np.random.default_rng(3)
    effects = [rng.permutation([1, 0, -1]) for _ in range(rung_count)]

    def get_outcomes(rung: int, action: int) -> Iterator[Outcome]:
        for probability, next_state in ((0.8, rung + effects[rung][action]), (0.2, rung)):
            yield probability, np.clip(next_state, 0, rung_count - 1), -1, next_state == rung_count

    return Task.tabulate(
        get_outcomes, create_one_hot_distribution(0, rung_count), 3, 0.99, time_limit=200
    )


def create_stages() -> Task:
    """Create 10 sequential decisions with 20 states each, noisy rewards and γ = 1."""
    depth, width, action_count = 10, 20, 3
    rng = np.random.default_rng(4)
    successors = rng.integers(width, size=(depth * width, action_count, 2))
    rewards = rng.normal(size=(depth * width, action_count))

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        stage = state // width + 1
        for probability, successor in zip((0.7, 0.3), successors[state, action], strict=True):
            yield (
                probability,
                stage % depth * width + successor,
                rewards[state, action],
                stage == depth,
            )

    start_distribution = np.pad(create_uniform_distribution(width), (0, (depth - 1) * width))
    return Task.tabulate(
        get_outcomes, start_distribution, action_count, 1.0, time_limit=depth, reward_noise=2
    )


def create_admission_control() -> Task:
    """Create a continuing task: admit or reject customers of 4 priorities, with 10 servers."""
    server_count, priorities = 10, (1, 2, 4, 8)

    def get_outcomes(state: int, admit: int) -> Iterator[Outcome]:
        busy, customer_type = divmod(state, len(priorities))
        served = int(admit and busy < server_count)
        busy += served
        for freed, next_customer_type in product(range(busy + 1), range(len(priorities))):
            probability = binom.pmf(freed, busy, 0.06) / len(priorities)
            yield (
                probability,
                (busy - freed) * len(priorities) + next_customer_type,
                served * priorities[customer_type],
                False,
            )

    return Task.tabulate(
        get_outcomes,
        create_uniform_distribution((server_count + 1) * len(priorities)),
        2,
        0.99,
        time_limit=100,
    )


def create_pricing() -> Task:
    """Create a task that sells 8 seats in 15 days, choosing one of 4 fares each day."""
    day_count, seat_count, fares, sale_probabilities = 15, 8, (4, 6, 9, 13), (0.9, 0.65, 0.35, 0.12)

    def get_outcomes(state: int, fare: int) -> Iterator[Outcome]:
        day, sold = divmod(state, seat_count)
        for sale, probability in enumerate(
            (1 - sale_probabilities[fare], sale_probabilities[fare])
        ):
            terminated = day + 1 == day_count or sold + sale == seat_count
            yield (
                probability,
                0 if terminated else state + seat_count + sale,
                sale * fares[fare],
                terminated,
            )

    return Task.tabulate(
        get_outcomes,
        create_one_hot_distribution(0, day_count * seat_count),
        len(fares),
        1.0,
        time_limit=day_count,
    )


def create_battery() -> Task:
    """Create a continuing task: buy, hold or sell charge at a 7-level random-walk price."""
    charge_level_count, price_level_count = 6, 7

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        charge, price = divmod(state, price_level_count)
        bought = np.clip(charge + action - 1, 0, charge_level_count - 1) - charge
        reward = -bought * (2 + price) - 0.2 * abs(bought)
        for price_change, probability in zip(
            (-2, -1, 0, 1, 2), (0.1, 0.25, 0.3, 0.25, 0.1), strict=True
        ):
            yield (
                probability,
                (charge + bought) * price_level_count + np.clip(price + price_change, 0, 6),
                reward,
                False,
            )

    return Task.tabulate(
        get_outcomes,
        create_one_hot_distribution(3, charge_level_count * price_level_count),
        3,
        0.98,
        time_limit=96,
    )


def create_parking() -> Task:
    """Create a drive past 20 parking spaces. Later ones are better, and less often free."""
    space_count = 20

    def get_outcomes(state: int, park: int) -> list[Outcome]:
        space, free = divmod(state, 2)
        if (park and free) or space == space_count - 1:
            return [(1, 0, space - space_count if park and free else -25, True)]
        probability = 0.6 - 0.5 * space / space_count
        return [(probability, 2 * space + 3, 0, False), (1 - probability, 2 * space + 2, 0, False)]

    return Task.tabulate(
        get_outcomes,
        create_one_hot_distribution(0, 2 * space_count),
        2,
        1.0,
        time_limit=space_count,
    )
