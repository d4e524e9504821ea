"""Small tasks from the literature, tabulated from their descriptions."""

from collections.abc import Iterator

import numpy as np

from benchmarks.learning.dynamics import (
    Outcome,
    Task,
    create_one_hot_distribution,
    create_uniform_distribution,
)

WINNING_LINES = [
    (0, 1, 2),
    (3, 4, 5),
    (6, 7, 8),
    (0, 3, 6),
    (1, 4, 7),
    (2, 5, 8),
    (0, 4, 8),
    (2, 4, 6),
]


def create_bandit(noise: float = 0) -> Task:
    """Create bsuite's bandit: 11 arms with mean rewards 0, 0.1, … 1."""
    mean_rewards = np.random.default_rng(6).permutation(11) / 10
    return Task.tabulate(
        lambda _, arm: [(1, 0, mean_rewards[arm], True)], np.ones(1), 11, 1.0, 1, reward_noise=noise
    )


def create_deep_sea(size: int, slip_probability: float = 0) -> Task:
    """Create bsuite's DeepSea: moving right has a cost, and only always doing so is rewarded.

    With `slip_probability`, a move right may fail, and the two bottom corners add ±1 reward noise.
    """
    right_actions = np.random.default_rng(7).integers(2, size=size * size)

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        depth, column = divmod(state, size)
        is_last_row = depth == size - 1
        transitions, reward = [(1.0, max(column - 1, 0))], 0.0
        if action == right_actions[state]:
            transitions = [
                (1 - slip_probability, min(column + 1, size - 1)),
                (slip_probability, column),
            ]
            reward = (column == size - 1) - 0.01 / size
        noises = (-1, 1) if slip_probability and is_last_row and column in (0, size - 1) else (0,)
        for probability, next_column in transitions:
            for noise in noises:
                yield (
                    probability / len(noises),
                    (depth + 1) % size * size + next_column,
                    reward + noise,
                    is_last_row,
                )

    return Task.tabulate(
        get_outcomes,
        create_one_hot_distribution(0, size * size),
        2,
        1.0,
        size,
        cap_regret_scale=False,
    )


def create_catch() -> Task:
    """Create bsuite's Catch: move a paddle under a ball that falls 9 rows in one of 5 columns."""
    shape = row_count, column_count, _ = 9, 5, 5

    def get_outcomes(state: int, action: int) -> list[Outcome]:
        row, ball, paddle = np.unravel_index(state, shape)
        paddle = np.clip(paddle + action - 1, 0, column_count - 1)
        if row == row_count - 1:
            return [(1, 0, 1 if ball == paddle else -1, True)]
        return [(1, int(np.ravel_multi_index((row + 1, ball, paddle), shape)), 0, False)]

    start_distribution = np.zeros(shape)
    start_distribution[0, :, column_count // 2] = 1 / column_count
    return Task.tabulate(
        get_outcomes, start_distribution.ravel(), 3, 1.0, row_count, cap_regret_scale=False
    )


def create_river_swim() -> Task:
    """Create Strehl and Littman's RiverSwim: 6 states, reward 5 downstream and 10,000 upstream."""

    def get_outcomes(state: int, upstream: int) -> list[Outcome]:
        lower_state = max(state - 1, 0)
        if not upstream:
            return [(1, lower_state, 5 * (state == 0), False)]
        if state == 5:
            return [(0.3, state, 10_000, False), (0.7, lower_state, 0, False)]
        return [(0.3, state + 1, 0, False), (0.6, state, 0, False), (0.1, lower_state, 0, False)]

    return Task.tabulate(get_outcomes, np.array([0, 0.5, 0.5, 0, 0, 0]), 2, 0.95, time_limit=50)


def create_forest() -> Task:
    """Create a continuing task: cut a forest early, or risk fire while it grows through 10 ages."""
    max_age = 9

    def get_outcomes(age: int, cut: int) -> list[Outcome]:
        if cut:
            return [(1, 0, (age > 0) + (age == max_age), False)]
        reward = 4 * (age == max_age)
        return [(0.9, min(age + 1, max_age), reward, False), (0.1, 0, reward, False)]

    return Task.tabulate(
        get_outcomes, create_one_hot_distribution(0, max_age + 1), 2, 0.95, time_limit=50
    )


def create_chain() -> Task:
    """Create a continuing 5-state chain: going back gives 2, the last state 10; 20% slip."""

    def get_outcomes(state: int, go_back: int) -> list[Outcome]:
        forward_probability = 0.2 if go_back else 0.8
        return [
            (forward_probability, min(state + 1, 4), 10 * (state == 4), False),
            (1 - forward_probability, 0, 2, False),
        ]

    return Task.tabulate(get_outcomes, create_one_hot_distribution(0, 5), 2, 0.95, time_limit=50)


def create_windy_grid() -> Task:
    """Create Sutton and Barto's windy gridworld, with stochastic wind and γ = 1."""
    winds, moves = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0), [(-1, 0), (0, 1), (1, 0), (0, -1)]

    def get_outcomes(state: int, action: int) -> Iterator[Outcome]:
        (row, column), (down, right) = divmod(state, 10), moves[action]
        gusts = (-1, 0, 1) if winds[column] else (0,)
        for gust in gusts:
            next_state = 10 * np.clip(row + down - winds[column] - gust, 0, 6) + np.clip(
                column + right, 0, 9
            )
            yield 1 / len(gusts), next_state, -1, next_state == 37

    return Task.tabulate(get_outcomes, create_one_hot_distribution(30, 70), 4, 1.0, time_limit=300)


def create_gambler() -> Task:
    """Create Sutton and Barto's gambler's problem, with goal 24 and win probability 0.25."""
    goal = 24

    def get_outcomes(state: int, action: int) -> list[Outcome]:
        capital, stake = state + 1, action + 1
        if stake > min(capital, goal - capital):
            return []
        results = ((0.25, capital + stake), (0.75, capital - stake))
        return [
            (
                probability,
                np.clip(next_capital - 1, 0, goal - 2),
                next_capital == goal,
                next_capital in (0, goal),
            )
            for probability, next_capital in results
        ]

    labels = [f"${capital}" for capital in range(1, goal)]
    return Task.tabulate(
        get_outcomes, create_uniform_distribution(goal - 1), goal // 2, 1.0, 100, labels=labels
    )


def _mark_square(board: str, square: int, mark: str) -> str:
    return board[:square] + mark + board[square + 1 :]


def _has_won(board: str, mark: str) -> bool:
    return any(board[a] == board[b] == board[c] == mark for a, b, c in WINNING_LINES)


def create_tic_tac_toe() -> Task:
    """Create tic-tac-toe as X, moving first. O wins if it can, and otherwise moves at random."""
    boards, board_indices = ["." * 9], {"." * 9: 0}

    def get_outcomes(state: int, square: int) -> list[Outcome]:
        if boards[state][square] != ".":
            return []
        board = _mark_square(boards[state], square, "X")
        replies = [
            _mark_square(board, free_square, "O")
            for free_square in range(9)
            if board[free_square] == "."
        ]
        if _has_won(board, "X") or not replies:
            return [(1, 0, _has_won(board, "X"), True)]
        if any(_has_won(reply, "O") for reply in replies):
            return [(1, 0, -1, True)]
        for reply in replies:
            if board_indices.setdefault(reply, len(boards)) == len(boards):
                boards.append(reply)
        return [(1 / len(replies), board_indices[reply], 0, False) for reply in replies]

    table = [[get_outcomes(state, square) for square in range(9)] for state, _ in enumerate(boards)]
    start_distribution = create_one_hot_distribution(0, len(boards))
    return Task.tabulate(
        lambda state, square: table[state][square],
        start_distribution,
        9,
        1.0,
        time_limit=5,
        labels=boards,
    )
