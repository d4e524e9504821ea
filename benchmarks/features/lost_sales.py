"""Inventory with lost sales (Zipkin 2008): Poisson demand of 5, holding cost 1, penalty 9."""

import math
from functools import cache, partial

import numpy as np

from benchmarks.features.task import Outcome, Rule, Task, build_integer_dimensions, build_spec

MEAN_DEMAND, PENALTY, MAX_ORDER, MAX_STOCK = 5, 9, 15, 199
OPTIMAL_COST = 6.84  # at lead time 4


@cache
def compute_mean_cost(stock: int) -> float:
    mean_leftover = sum(
        (stock - demand) * math.exp(-MEAN_DEMAND) * (MEAN_DEMAND**demand / math.factorial(demand))
        for demand in range(stock)
    )
    return mean_leftover + PENALTY * (MEAN_DEMAND - stock + mean_leftover)


class LostSales:
    """The state is the stock after today's delivery, then the open orders, oldest first."""

    def __init__(self, lead_time: int, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.state = [MEAN_DEMAND] * lead_time

    def step(self, action: int) -> Outcome:
        stock, delivery, *open_orders = *self.state, action
        demand = self.rng.poisson(MEAN_DEMAND)
        leftover = max(stock - demand, 0)
        self.state = [min(leftover + delivery, MAX_STOCK), *open_orders]
        cost = leftover + PENALTY * max(demand - stock, 0)
        return Outcome(-cost, mean_reward=-compute_mean_cost(stock))


def order_up_to(states: np.ndarray, illegal: None, level: int) -> np.ndarray:
    return np.clip(level - states.sum(axis=1), 0, MAX_ORDER).astype(int)


def create_task(lead_time: int, level: int, step_budget: int, threshold: float | None) -> Task:
    orders = build_integer_dimensions("order", lead_time - 1, MAX_ORDER + 1)
    return Task(
        f"lost_sales_{lead_time}",
        partial(LostSales, lead_time),
        step_budget,
        build_spec([{"name": "stock", "size": MAX_STOCK + 1}, *orders], {"size": MAX_ORDER + 1}),
        threshold,
        Rule("base-stock", order_up_to, {"level": level}, {"level": range(level - 1, level + 2)}),
        run_count=500 if threshold else 100,  # a comparison with a constant needs more precision
        horizon=1000,
        warmup=50,
    )


LOST_SALES_TASKS = [
    create_task(4, level=28, step_budget=32_000, threshold=-1.02 * OPTIMAL_COST),
    create_task(8, level=47, step_budget=100_000, threshold=None),
]
