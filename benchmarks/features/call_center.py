"""A SimPy call centre with overlapping skills, abandonments and a daily cycle. Time is in minutes.

A decision is made whenever a pool has an idle agent and a waiting call that it can answer.
"""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simpy

from benchmarks.features.task import (
    Outcome,
    Rule,
    Task,
    build_continuous_dimensions,
    build_spec,
    select_best_legal,
)

CALL_TYPES, POOLS = ["sales", "billing", "support"], ["front", "back"]
WAIT_ACTION = len(CALL_TYPES)  # leave the agent idle until the next event
ARRIVAL_RATES = 0.9, 0.7, 0.4  # daily means
ARRIVAL_AMPLITUDE, DAY_MINUTES = 0.3, 480
ABANDONMENT_RATES = np.array([0.5, 0.1, 0.05])  # of each waiting call
ABANDONMENT_COSTS = np.array([6.0, 4.0, 10.0])
HOLDING_COSTS = np.array([1.0, 0.5, 0.5])  # per minute in the queue
AGENT_COUNTS = 4, 4
SERVICE_RATES = np.array([[1 / 3, 1 / 4, 0], [1 / 4, 1 / 3, 1 / 5]])  # (pools, call types)
QUEUE_CAPACITY = 30  # a blocked call costs as much as an abandoned one


class Call(NamedTuple):
    number: int
    work: float  # the service time at rate 1


class CallCenter:
    def __init__(self, seed: int) -> None:
        self.environment, self.rng = simpy.Environment(), random.Random(seed)
        self.queues: list[list[Call]] = [[] for _ in CALL_TYPES]
        self.idle_counts = list(AGENT_COUNTS)
        self.waiting_pools: set[int] = set()  # pools that chose WAIT_ACTION since the last event
        self.cost = 0.0
        self.environment.process(self.generate_calls())
        self.run_until_decision()

    def get_load(self) -> float:
        return 1 + ARRIVAL_AMPLITUDE * math.sin(2 * math.pi * self.environment.now / DAY_MINUTES)

    def generate_calls(self) -> Iterator[simpy.Event]:
        """Draw all of a call's random numbers on arrival, so that they are common to policies."""
        number, peak_load = 0, 1 + ARRIVAL_AMPLITUDE
        while True:
            yield self.environment.timeout(self.rng.expovariate(peak_load * sum(ARRIVAL_RATES)))
            if self.rng.random() * peak_load > self.get_load():
                continue
            (call_type,) = self.rng.choices(range(len(CALL_TYPES)), ARRIVAL_RATES)
            call = Call(number := number + 1, self.rng.expovariate(1))
            timeout = self.rng.expovariate(ABANDONMENT_RATES[call_type])
            self.waiting_pools.clear()
            if len(self.queues[call_type]) == QUEUE_CAPACITY:
                self.cost += ABANDONMENT_COSTS[call_type]
            else:
                self.queues[call_type].append(call)
                self.environment.timeout(timeout, (call_type, call)).callbacks.append(self.abandon)

    def abandon(self, event: simpy.Event) -> None:
        call_type, call = event.value
        if call in self.queues[call_type]:
            self.queues[call_type].remove(call)
            self.cost += ABANDONMENT_COSTS[call_type]
            self.waiting_pools.clear()

    def release_agent(self, event: simpy.Event) -> None:
        self.idle_counts[event.value] += 1
        self.waiting_pools.clear()

    def run_until_decision(self) -> None:
        environment = self.environment
        while True:
            lengths = [len(queue) for queue in self.queues]
            for pool, idle_count in enumerate(self.idle_counts):
                if idle_count and pool not in self.waiting_pools:
                    rates = SERVICE_RATES[pool].tolist()
                    illegal = [not (a and b) for a, b in zip(rates, lengths, strict=True)]
                    if not all(illegal):
                        self.pool, self.illegal = pool, [*illegal, False]
                        self.state = [*lengths, *self.idle_counts, pool, self.get_load()]
                        return
            self.cost += (environment.peek() - environment.now) * math.sumprod(
                HOLDING_COSTS.tolist(), lengths
            )
            environment.step()

    def step(self, action: int) -> Outcome:
        start_time, self.cost = self.environment.now, 0.0
        if action == WAIT_ACTION:
            self.waiting_pools.add(self.pool)
        else:
            minutes = self.queues[action].pop(0).work / float(SERVICE_RATES[self.pool, action])
            self.idle_counts[self.pool] -= 1
            self.environment.timeout(minutes, self.pool).callbacks.append(self.release_agent)
        self.run_until_decision()
        return Outcome(-float(self.cost), self.environment.now - start_time)


def select_by_c_mu(states: np.ndarray, illegal: np.ndarray) -> np.ndarray:
    """Never idle, and answer the largest cμ. The cost rate c includes the cost of abandonment."""
    indices = (HOLDING_COSTS + ABANDONMENT_RATES * ABANDONMENT_COSTS) * SERVICE_RATES
    return select_best_legal(np.pad(indices, [(0, 0), (0, 1)])[states[:, 5].astype(int)], illegal)


def select_with_reservation(
    states: np.ndarray, illegal: np.ndarray, min_sales_queue: int, reserved_agents: int
) -> np.ndarray:
    """Follow cμ, but keep each pool for the calls that it answers quickly."""
    is_back = states[:, 5] == 1
    excluded = illegal.copy()
    excluded[:, 0] |= is_back & (states[:, 0] < min_sales_queue)
    excluded[:, 1] |= ~is_back & (states[:, 3] <= reserved_agents)
    return select_by_c_mu(states, excluded)


# Shows that cμ can be beaten. It is not the threshold.
RESERVATION_RULE = Rule(
    "cμ with reservation",
    select_with_reservation,
    {"min_sales_queue": 4, "reserved_agents": 1},
    {"min_sales_queue": [2, 3, 4], "reserved_agents": [0, 1]},
)

CALL_CENTER_TASK = Task(
    "call_center",
    CallCenter,
    100_000,
    build_spec(
        [
            *({"name": f"{name}_queue", "size": QUEUE_CAPACITY + 1} for name in CALL_TYPES),
            *({"name": f"{name}_idle", "size": max(AGENT_COUNTS) + 1} for name in POOLS),
            {"name": "pool", "labels": POOLS},
            *build_continuous_dimensions("load"),
        ],
        [*CALL_TYPES, "wait"],
    ),
    rule=Rule("cμ", select_by_c_mu),
    run_count=60,
    horizon=DAY_MINUTES,
    warmup=30,
)
