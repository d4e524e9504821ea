"""Four tasks for the final measurement only. Never choose a default of `fitted_q` on them."""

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
)

BUFFER_RATES = 4.0, 2.0, 4.0, 4.0, 2.0, 4.0
LINE_ARRIVAL_RATE, LINE_CAPACITY, LINE_REJECTION_COST = 0.8, 25, 30
BUFFER_PAIRS = [(first, second) for first in (0, 2, 4) for second in (1, 3, 5)]  # the actions


class ReentrantLine:
    """Jobs visit two stations in turn, three times. At each event, both stations choose a buffer.

    The cost rate is the number of jobs present. A station that has work may not idle.
    """

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.set_state([1, 0, 0, 0, 0, 0])

    def set_state(self, lengths: list[int]) -> None:
        # A station without work has one legal buffer: its first.
        is_legal = [
            length > 0 or (index < 2 and not any(lengths[index::2]))
            for index, length in enumerate(lengths)
        ]
        self.state = lengths
        self.illegal = [
            not (is_legal[first] and is_legal[second]) for first, second in BUFFER_PAIRS
        ]

    def step(self, action: int) -> Outcome:
        lengths, cost, duration = self.state.copy(), 0.0, 0.0
        max_rate = max(BUFFER_RATES)
        while lengths == self.state:  # uniformization
            interval = self.rng.expovariate(2 * max_rate + LINE_ARRIVAL_RATE)
            cost, duration = cost + interval * sum(lengths), duration + interval
            station, draw = divmod(self.rng.uniform(0, 2 * max_rate + LINE_ARRIVAL_RATE), max_rate)
            if station == 2 and sum(lengths) == LINE_CAPACITY:
                cost += LINE_REJECTION_COST
            elif station == 2:
                lengths[0] += 1
            elif (
                lengths[index := BUFFER_PAIRS[action][int(station)]] and draw < BUFFER_RATES[index]
            ):
                lengths[index] -= 1
                if index + 1 < len(lengths):
                    lengths[index + 1] += 1
        self.set_state(lengths)
        return Outcome(-cost, duration)


def serve_by_priority(
    states: np.ndarray, illegal: np.ndarray, first_order: tuple, second_order: tuple
) -> np.ndarray:
    ranks = [
        first_order.index(first) + second_order.index(second) for first, second in BUFFER_PAIRS
    ]
    return np.where(illegal, np.inf, ranks).argmin(axis=1)


PRICES = np.array([20, 30, 40, 50, 60, 70, 80, 100])
SEASON_DAYS, SEGMENTS, SEGMENT_PRICES = 20, ["outlet", "mall", "airport"], [35, 50, 70]


class MarkdownPricing:
    """Price a stock that is worthless after 20 days. The competitor's price is often missing."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.stock, self.days_left = int(self.rng.integers(15, 60)), SEASON_DAYS
        self.segment, self.traffic = int(self.rng.integers(3)), self.rng.uniform(3000, 9000)
        self.competitor_price = 50.0
        self.observe()

    def observe(self) -> None:
        self.competitor_price += 0.2 * (50 - self.competitor_price) + self.rng.normal(0, 8)
        competitor_price = self.competitor_price if self.rng.random() < 0.7 else math.nan
        self.state = [self.stock, self.days_left, self.segment, self.traffic, competitor_price]

    def step(self, action: int) -> Outcome:
        price = int(PRICES[action])
        reference_price = 0.6 * SEGMENT_PRICES[self.segment] + 0.4 * self.competitor_price
        probability = 1 / (1 + math.exp((price - reference_price) / 10))
        buyers = self.rng.random(self.rng.poisson(self.traffic / 1000)) < probability
        sold = min(self.stock, int(buyers.sum()))
        self.stock, self.days_left = self.stock - sold, self.days_left - 1
        self.observe()
        return Outcome(price * sold, 1, self.stock == 0 or self.days_left == 0)


def price_by_sell_through(
    states: np.ndarray, illegal: None, markup: float, slope: float
) -> np.ndarray:
    """Start from the segment's price, and lower it as the stock per remaining visitor grows."""
    stock_per_visitor = states[:, 0] / (states[:, 1] * states[:, 3] / 1000)
    segment_prices = 0.6 * np.array(SEGMENT_PRICES)[states[:, 2].astype(int)] + 20
    prices = segment_prices + markup - slope * np.log(np.minimum(stock_per_visitor, 0.7))
    return np.abs(prices[:, None] - PRICES).argmin(axis=1)


COMPONENT_WEAR = np.array([0.03, 0.05, 0.07, 0.1])
REPLACEMENT_COSTS, SETUP_COST, FAILURE_COST = np.array([12, 8, 6, 4]), 25, 100
REPLACEMENT_SETS = (np.arange(16)[:, None] >> np.arange(3, -1, -1) & 1).astype(bool)


class GroupReplacement:
    """Replace any of four components, which share a setup cost. One fails at a wear of 1."""

    def __init__(self, seed: int) -> None:
        self.rng, self.state = np.random.default_rng(seed), np.zeros(4)

    def step(self, action: int) -> Outcome:
        is_replaced = REPLACEMENT_SETS[action]
        increments = self.rng.standard_gamma(2, 4) * COMPONENT_WEAR / 2
        wear = self.state * ~is_replaced + increments
        has_failed = wear >= 1
        self.state = wear * ~has_failed
        cost = SETUP_COST * (action > 0) + REPLACEMENT_COSTS @ is_replaced
        return Outcome(-float(cost + FAILURE_COST * np.count_nonzero(has_failed)))


def replace_opportunistically(
    states: np.ndarray, illegal: None, trigger_periods: float, group_periods: float
) -> np.ndarray:
    remaining_periods = (1 - states) / COMPONENT_WEAR
    is_triggered = remaining_periods.min(axis=1, keepdims=True) < trigger_periods
    return (is_triggered & (remaining_periods < group_periods)) @ [8, 4, 2, 1]


CHANNELS = ["search", "referral", "event", "advert"]
CHANNEL_INTEREST = 0.0, 0.8, 0.4, -0.6
NOISE_SCALES = 10.0 ** np.linspace(-4, 7, 25)


class SalesLeads:
    """Email, call or drop a lead. Few leads convert, and 25 of 30 measurements are irrelevant."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.channel, self.revenue = int(self.rng.integers(4)), self.rng.lognormal(15, 0.7)
        self.interest = CHANNEL_INTEREST[self.channel] + self.rng.normal()
        self.noise = (NOISE_SCALES * self.rng.standard_normal(len(NOISE_SCALES))).tolist()
        self.week = self.call_count = 0
        self.observe()

    def observe(self) -> None:
        click_rate = 1e-3 * (5 + self.interest + self.rng.normal(0, 0.3))
        relevant = click_rate, self.revenue, self.channel, self.week, self.call_count
        self.state = [*relevant, *self.noise]

    def step(self, action: int) -> Outcome:
        uniform, drift = self.rng.random(), self.rng.normal(0, 0.3)
        if action == 0:
            return Outcome(0, 1, True)
        probability = (action == 2) / (1 + math.exp(5 - 1.2 * self.interest + self.call_count / 2))
        cost, value = (1, 10)[action - 1], 200 * math.sqrt(self.revenue / math.exp(15))
        self.interest += drift + (0.25 if action == 1 else -0.1)
        self.week, self.call_count = self.week + 1, self.call_count + (action == 2)
        self.observe()
        has_converted = uniform < probability
        terminated = has_converted or self.week == 10
        return Outcome(
            has_converted * value - cost, 1, terminated, mean_reward=probability * value - cost
        )


def contact_by_score(
    states: np.ndarray, illegal: None, call_score: float, drop_score: float
) -> np.ndarray:
    """Call above one score, and drop a lead that emails cannot raise to the other in time."""
    scores = 1e3 * states[:, 0] - 5 - 0.4 * states[:, 4]
    return np.where(scores > call_score, 2, scores + 0.25 * (9 - states[:, 3]) > drop_score)


HELD_OUT_TASKS = [
    Task(
        "reentrant_line",
        ReentrantLine,
        50_000,
        build_spec(build_integer_dimensions("buffer", 6, LINE_CAPACITY + 1), {"size": 9}),
        rule=Rule(
            "static priorities",
            serve_by_priority,
            {"first_order": (4, 2, 0), "second_order": (3, 5, 1)},
            {
                "first_order": [(4, 2, 0), (2, 4, 0)],
                "second_order": [(5, 3, 1), (3, 5, 1)],
            },
        ),
        run_count=60,
        horizon=300,
        warmup=30,
    ),
    Task(
        "markdown_pricing",
        MarkdownPricing,
        50_000,
        build_spec(
            [
                {"name": "stock", "size": 60},
                {"name": "days_left", "size": SEASON_DAYS + 1},
                {"name": "segment", "labels": SEGMENTS},
                *build_continuous_dimensions("traffic", "competitor_price"),
            ],
            {"size": len(PRICES)},
            gamma=1.0,
        ),
        rule=Rule(
            "sell-through pricing",
            price_by_sell_through,
            {"markup": -15, "slope": 20},
            {"markup": [-20, -15, -10], "slope": [15, 20, 25]},
        ),
        run_count=2000,
    ),
    Task(
        "group_replacement",
        GroupReplacement,
        50_000,
        build_spec(
            build_continuous_dimensions(*(f"wear_{index}" for index in range(4))),
            {"dimensions": build_integer_dimensions("replace", 4, 2)},
        ),
        rule=Rule(
            "opportunistic replacement",
            replace_opportunistically,
            {"trigger_periods": 2.5, "group_periods": 10},
            {"trigger_periods": [2, 2.5, 3], "group_periods": [7, 10, 13]},
        ),
        horizon=500,
        warmup=30,
    ),
    Task(
        "sales_leads",
        SalesLeads,
        50_000,
        build_spec(
            [
                *build_continuous_dimensions("click_rate", "revenue"),
                {"name": "channel", "labels": CHANNELS},
                {"name": "week", "size": 11},
                {"name": "call_count", "size": 11},
                *build_continuous_dimensions(*(f"irrelevant_{index}" for index in range(25))),
            ],
            ["drop", "email", "call"],
            gamma=1.0,
        ),
        rule=Rule(
            "lead score",
            contact_by_score,
            {"call_score": 3, "drop_score": 2},
            {"call_score": [2.5, 3, 3.5], "drop_score": [1.5, 2, 2.5]},
        ),
        run_count=5000,
    ),
]
