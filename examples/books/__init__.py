"""The experiments from two textbooks' Monte Carlo chapters, run through the HTTP API.

Sutton and Barto, Reinforcement Learning: An Introduction, 2nd edition, chapter 5, and
Shiyu Zhao, Mathematical Foundations of Reinforcement Learning, chapter 5.

With a service running, each module prints its results and redraws its figures in docs/figures/:

    python -m examples.books.coin
    python -m examples.books.blackjack
    python -m examples.books.infinite_variance
    python -m examples.books.grid
"""
