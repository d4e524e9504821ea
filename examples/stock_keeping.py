"""Inventory control: learn a shop's daily order quantity from a simulator, and save the policy.

Start the service with `monteq serve`, then run `python examples/stock_keeping.py`.
"""

import numpy as np

from monteq import Client
from monteq.client import Policy, Recorder

CAPACITY = 12  # the maximum stock, in units
MEAN_DEMAND = 3
PRICE, UNIT_COST, DELIVERY_FEE, HOLDING_COST = 5.0, 2.0, 6.0, 0.4
EPISODE_DAYS = 100  # the task is continuing, so every episode is truncated

rng = np.random.default_rng(0)


def simulate_day(stock: int, order: int) -> tuple[int, float]:
    """Receive `order`, then serve the demand. Return the remaining stock and the profit."""
    sold = min(stock + order, int(rng.poisson(MEAN_DEMAND)))
    remaining = stock + order - sold
    costs = UNIT_COST * order + DELIVERY_FEE * (order > 0) + HOLDING_COST * remaining
    return remaining, PRICE * sold - costs


def simulate_episodes(recorder: Recorder, episode_count: int) -> None:
    """Record episodes. The recorder samples actions locally, without a request per step."""
    for _ in range(episode_count):
        episode, stock = recorder.episode(), 0
        for _ in range(EPISODE_DAYS):
            stock, profit = simulate_day(stock, episode.act(stock))
            episode.reward(profit)
        episode.truncate(stock)


def estimate_daily_profit(policy: Policy | dict[int, int], days: int = 50_000) -> float:
    """Estimate the mean daily profit of `policy` on new demand samples."""
    stock, total = 0, 0.0
    for _ in range(days):
        stock, profit = simulate_day(stock, policy[stock])
        total += profit
    return total / days


with Client() as client:
    stock_levels = range(CAPACITY + 1)
    client.create_mdp(
        "shop",
        states=stock_levels,
        actions=stock_levels,
        gamma=0.95,
        legal_actions=[
            {"state": stock, "actions": range(CAPACITY - stock + 1)} for stock in stock_levels
        ],
    )
    learner = client.create_learner("shop", mdp="shop")
    with learner.recorder(seed=0) as recorder:
        simulate_episodes(recorder, episode_count=500)

    policy = learner.policy()
    print("stock", *(f"{stock:2}" for stock in stock_levels))
    print("order", *(f"{policy[stock]:2}" for stock in stock_levels))

    base_stock_policy = {stock: max(2 * MEAN_DEMAND - stock, 0) for stock in stock_levels}
    print(f"profit a day, topping up every morning: {estimate_daily_profit(base_stock_policy):.2f}")
    print(f"profit a day, as learned: {estimate_daily_profit(policy):.2f}")

    # Production uses a saved policy, which further training cannot change.
    name = learner.save_policy(f"shop-v{policy.version}").name
    [order] = client.saved_policy(name).act([1]).actions
    print(f"{name} with 1 in stock: order {order}")
