"""Four tasks that may be run while the defaults of `fitted_q` are chosen."""

import math
import random

import numpy as np

from benchmarks.features.task import (
    Outcome,
    Rule,
    Task,
    build_continuous_dimensions,
    build_integer_dimensions,
    build_spec,
    select_best_legal,
)

SERVER_RATES = 3.0, 2.0, 1.0, 0.6, 0.25, 0.15
ROUTING_ARRIVAL_RATE, SERVER_CAPACITY, REJECTION_COST = 5.5, 12, 20


class ServerRouting:
    """Route each job to one of six unequal servers. The cost rate is the number of jobs present."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.state = [0] * len(SERVER_RATES)

    def step(self, action: int) -> Outcome:
        lengths, cost, duration = self.state.copy(), 0.0, 0.0
        if lengths[action] == SERVER_CAPACITY:
            cost += REJECTION_COST
        else:
            lengths[action] += 1
        rates = *SERVER_RATES, ROUTING_ARRIVAL_RATE
        while True:  # uniformization: an event at an idle server changes nothing
            interval = self.rng.expovariate(sum(rates))
            cost, duration = cost + interval * sum(lengths), duration + interval
            (event,) = self.rng.choices(range(len(rates)), rates)
            if event == len(SERVER_RATES):
                self.state = lengths
                return Outcome(-cost, duration)
            lengths[event] = max(lengths[event] - 1, 0)


def route_by_delay(states: np.ndarray, illegal: None, offset: float, power: float) -> np.ndarray:
    delays = (states + offset) / np.array(SERVER_RATES) ** power
    return select_best_legal(-delays, states == SERVER_CAPACITY)


WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAY_DEMANDS = np.array([3, 3, 3, 4, 6, 8, 2])
SHELF_LIFE, MAX_ORDER, PRICE, UNIT_COST, DISPOSAL_COST = 4, 14, 5, 3, 1


class Perishables:
    """Order goods that arrive in two days and keep for four. 40% of customers take the newest."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.state = [0, 0, 2, 3, 3, 0]  # stock from oldest to newest, the open order, the weekday

    def step(self, action: int) -> Outcome:
        *stock, open_order, weekday = self.state
        initial_stock, mean_demand = sum(stock), WEEKDAY_DEMANDS[weekday]
        for fraction, ages in (0.4, reversed(range(SHELF_LIFE))), (0.6, range(SHELF_LIFE)):
            demand = self.rng.poisson(fraction * mean_demand)
            for age in ages:
                sold = min(stock[age], demand)
                stock[age], demand = stock[age] - sold, demand - sold
        self.state = [*stock[1:], open_order, action, (weekday + 1) % 7]
        revenue = PRICE * (initial_stock - sum(stock))
        return Outcome(revenue - UNIT_COST * action - DISPOSAL_COST * stock[0])


def order_up_to_forecast(
    states: np.ndarray, illegal: None, factor: float, oldest_weight: float
) -> np.ndarray:
    weekdays = states[:, -1].astype(int)
    forecast = sum(WEEKDAY_DEMANDS[(weekdays + day) % 7] for day in range(3))
    position = oldest_weight * states[:, 0] + states[:, 1:-1].sum(axis=1)
    return np.clip(np.round(factor * forecast - position), 0, MAX_ORDER).astype(int)


SENSOR_OFFSETS, SENSOR_SCALES = np.array([0, 300, 2e6]), np.array([1e-4, 40, -5e5])
SENSOR_NOISE = np.array([0.05, 0.1, 0.15])  # in units of wear
IRRELEVANT_SCALES = 10.0 ** np.arange(-5, 7)
LOADS, LOAD_WEAR, LOAD_REVENUES = ["light", "normal", "heavy"], [0.02, 0.05, 0.12], [6, 10, 16]


class SensorMaintenance:
    """Service a machine whose wear shows in three badly scaled sensors, each missing 20% of the
    time. Twelve more measurements are irrelevant."""

    def __init__(self, seed: int) -> None:
        self.rng, self.wear = np.random.default_rng(seed), 0.0
        self.observe()

    def observe(self) -> None:
        noise, uniforms = self.rng.standard_normal(15), self.rng.random(4)
        sensors = SENSOR_OFFSETS + SENSOR_SCALES * (self.wear + SENSOR_NOISE * noise[:3])
        sensors[uniforms[:3] < 0.2] = np.nan
        self.load = int(3 * uniforms[3])
        self.state = [*sensors.tolist(), self.load, *(IRRELEVANT_SCALES * noise[3:]).tolist()]

    def step(self, action: int) -> Outcome:
        increment, uniform = self.rng.gamma(2, LOAD_WEAR[self.load] / 2), self.rng.random()
        if action == 1:
            self.wear, outcome = 0.0, Outcome(-20, 2)
        elif uniform < 1 / (1 + math.exp(-12 * (self.wear + increment - 1))):
            self.wear, outcome = 0.0, Outcome(-120, 6)
        else:
            self.wear, outcome = self.wear + increment, Outcome(LOAD_REVENUES[self.load])
        self.observe()
        return outcome


def service_above_wear(states: np.ndarray, illegal: None, max_wear: float) -> np.ndarray:
    """Estimate the wear from the sensors' true calibration and noise."""
    readings = (states[:, :3] - SENSOR_OFFSETS) / SENSOR_SCALES
    weights = ~np.isnan(readings) / SENSOR_NOISE**2
    return (np.nansum(weights * readings, axis=1) > max_wear * weights.sum(axis=1)).astype(int)


THRUSTS = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])


class Docking:
    """Stop a vessel at the origin against a current. Only success is rewarded, with 1 - t / 200."""

    def __init__(self, seed: int) -> None:
        self.rng, self.step_count = random.Random(seed), 0
        angle, current = self.rng.uniform(0, 2 * math.pi), self.rng.uniform(-0.004, 0.004)
        self.state = [0.7 * math.cos(angle), 0.7 * math.sin(angle), 0.0, 0.0, current, 0]

    def step(self, action: int) -> Outcome:
        x, y, x_speed, y_speed, current, _ = self.state
        x_thrust, y_thrust = THRUSTS[action].tolist()
        x_speed = 0.95 * x_speed + 0.01 * x_thrust + current + self.rng.gauss(0, 0.002)
        y_speed = 0.95 * y_speed + 0.01 * y_thrust + self.rng.gauss(0, 0.002)
        x, y, self.step_count = x + x_speed, y + y_speed, self.step_count + 1
        self.state = [x, y, x_speed, y_speed, current, self.step_count]
        is_docked = math.hypot(x, y) < 0.15 and math.hypot(x_speed, y_speed) < 0.05
        has_failed = max(abs(x), abs(y)) > 1 or self.step_count == 100
        return Outcome(is_docked * (1 - self.step_count / 200), 1, is_docked or has_failed)


def steer_proportionally(states: np.ndarray, illegal: None, damping: float) -> np.ndarray:
    return (-(states[:, :2] + damping * states[:, 2:4]) @ THRUSTS.T).argmax(axis=1)


TUNING_TASKS = [
    Task(
        "server_routing",
        ServerRouting,
        50_000,
        build_spec(build_integer_dimensions("queue", 6, SERVER_CAPACITY + 1), {"size": 6}),
        rule=Rule(
            "shortest expected delay",
            route_by_delay,
            {"offset": 0.25, "power": 1},
            {"offset": [0.1, 0.25, 0.5], "power": [1, 1.25]},
        ),
        horizon=150,
        warmup=20,
    ),
    Task(
        "perishables",
        Perishables,
        50_000,
        build_spec(
            [
                *build_integer_dimensions("stock", SHELF_LIFE, MAX_ORDER + 1),
                {"name": "open_order", "size": MAX_ORDER + 1},
                {"name": "weekday", "labels": WEEKDAYS},
            ],
            {"size": MAX_ORDER + 1},
        ),
        rule=Rule(
            "base-stock on a forecast",
            order_up_to_forecast,
            {"factor": 1.1, "oldest_weight": 0},
            {"factor": [1, 1.1, 1.2], "oldest_weight": [0, 0.5]},
        ),
        horizon=700,
        warmup=14,
    ),
    Task(
        "sensor_maintenance",
        SensorMaintenance,
        50_000,
        build_spec(
            [
                *build_continuous_dimensions("vibration", "temperature", "pressure"),
                {"name": "load", "labels": LOADS},
                *build_continuous_dimensions(*(f"irrelevant_{index}" for index in range(12))),
            ],
            ["run", "service"],
        ),
        rule=Rule(
            "wear threshold",
            service_above_wear,
            {"max_wear": 0.6},
            {"max_wear": [0.55, 0.6, 0.65]},
        ),
        horizon=700,
        warmup=20,
    ),
    Task(
        "docking",
        Docking,
        50_000,
        build_spec(
            build_continuous_dimensions("x", "y", "x_speed", "y_speed", "current", "time"),
            ["drift", "east", "west", "north", "south"],
            gamma=0.99,
        ),
        rule=Rule("PD control", steer_proportionally, {"damping": 4}, {"damping": range(1, 9)}),
        run_count=400,
    ),
]
