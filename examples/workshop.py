"""Machine maintenance in a SimPy model: improve on a heuristic baseline policy.

Start the service with `monteq serve`, then run `python examples/workshop.py`. It needs `simpy`.
"""

import random
import statistics
from collections.abc import Callable, Iterator

import simpy

from monteq import Client

QUEUE_CAPACITY = 4  # orders that arrive at a full queue are lost
HOURS_BETWEEN_ORDERS = 1.5
PRICE, SERVICE_COST, REPAIR_COST = 20, 15, 120
SERVICE_HOURS, REPAIR_HOURS = 2, 10

State = tuple[float, int]  # wear and queue length


def choose_heuristic_action(state: State) -> str:
    return "service" if state[0] >= 0.8 else "work"


def run_simulation(
    choose_action: Callable[[State], str],
    hours: float,
    seed: int,
    on_reward: Callable[[float, float], object] = lambda profit, hours: None,
) -> float:
    """Return the profit per hour. `on_reward` receives each decision's profit and duration."""
    env = simpy.Environment()
    arrival_rng, machine_rng = random.Random(seed), random.Random(-seed - 0.5)
    orders, profits = simpy.Store(env), []

    def generate_orders() -> Iterator[simpy.Event]:
        while True:
            yield env.timeout(arrival_rng.expovariate(1 / HOURS_BETWEEN_ORDERS))
            if len(orders.items) < QUEUE_CAPACITY:
                orders.put("order")

    def run_machine() -> Iterator[simpy.Event]:
        wear = 0.0
        while True:
            start_time = env.now
            if choose_action((wear, len(orders.items))) == "service":
                yield env.timeout(SERVICE_HOURS)
                wear, profit = 0.0, -SERVICE_COST
            else:
                yield orders.get()
                yield env.timeout(machine_rng.uniform(0.5, 1.5) * (1 + wear))  # slower when worn
                wear, profit = wear + machine_rng.expovariate(20), PRICE
                if machine_rng.random() < 0.4 * wear**3:
                    yield env.timeout(REPAIR_HOURS)
                    wear, profit = 0.0, -REPAIR_COST
            profits.append(profit)
            on_reward(profit, env.now - start_time)

    env.process(generate_orders())
    env.process(run_machine())
    env.run(until=hours)
    return sum(profits) / hours


with Client() as client:
    wear = {"name": "wear", "low": 0, "high": 1, "bins": 10}
    client.create_mdp(
        "workshop",
        states={"dimensions": [wear, {"name": "waiting", "size": QUEUE_CAPACITY + 1}]},
        actions=["work", "service"],
        objective="average_reward",
    )
    # The learner starts from the heuristic, and deviates only where the data is significant.
    learner = client.create_learner("workshop", mdp="workshop", baseline=choose_heuristic_action)

    # The task is continuing: one long episode, which is uploaded and learned from in chunks.
    with learner.recorder(seed=0) as recorder:
        episode = recorder.episode()
        run_simulation(episode.act, hours=30_000, seed=0, on_reward=episode.reward)
    policy = learner.policy()

wear_levels = [tenths / 10 + 0.05 for tenths in range(10)]
print("wear     ", *(f"{wear:.2f}" for wear in wear_levels))
for queue_length in range(QUEUE_CAPACITY + 1):
    print(f"{queue_length} waiting", *(f"{policy[wear, queue_length][:4]}" for wear in wear_levels))

# Compare both policies on 20 new simulations, with common random numbers.
seeds = range(1, 21)
baseline_profits = [run_simulation(choose_heuristic_action, 2000, seed) for seed in seeds]
learned_profits = [run_simulation(policy.__getitem__, 2000, seed) for seed in seeds]
gains = [
    learned_profit - baseline_profit
    for baseline_profit, learned_profit in zip(baseline_profits, learned_profits, strict=True)
]
gain = statistics.mean(gains)
margin = 2.09 * statistics.stdev(gains) / len(gains) ** 0.5  # Student's t, 95%, 19 d.f.
print(f"profit an hour by the rule of thumb: {statistics.mean(baseline_profits):.2f}")
print(f"profit an hour as learned: {statistics.mean(learned_profits):.2f}")
print(f"gain, with its 95% interval: {gain:.2f} ({gain - margin:.2f} to {gain + margin:.2f})")
