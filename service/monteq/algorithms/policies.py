"""Greedy and ε-greedy policies over action preferences, and sampling from them.

A preference is the score that the greedy policy maximizes. It is NaN for an untried action.
"""

import numpy as np

from monteq.core.arrays import Bools, Floats, Ints
from monteq.jit import compile_function, compile_inline

NO_ACTION = -1


@compile_inline
def find_best_action(values: Floats, visits: Floats, illegal: Bools) -> tuple[int, float]:
    """Return a state's best visited legal action and its value, or (NO_ACTION, −∞).

    Ties go to the lowest index, and NaN values are skipped.
    """
    best, value = NO_ACTION, -np.inf
    for action in range(len(values)):
        # Branchless, because the processor cannot predict which action is best.
        candidate = values[action] if (visits[action] > 0) & (not illegal[action]) else -np.inf
        best = action if candidate > value else best
        value = candidate if candidate > value else value
    return best, value


@compile_function
def select_greedy_actions(preferences: Floats, illegal: Bools) -> Ints:
    """Return each row's best legal action, or NO_ACTION."""
    actions, visited = np.empty(len(preferences), np.int64), np.ones(preferences.shape[1])
    for row in range(len(preferences)):
        actions[row], _ = find_best_action(preferences[row], visited, illegal[row])
    return actions


@compile_inline
def decay_epsilon(epsilon: float, decay: float, visits: float) -> float:
    return epsilon * decay / (decay + visits) if decay > 0 else epsilon


@compile_function
def decay_epsilons(epsilon: float, decay: float, visits: Floats) -> Floats:
    return np.array([decay_epsilon(epsilon, decay, count) for count in visits], np.float64)


@compile_function
def compute_epsilon_greedy_policy(
    preferences: Floats, illegal: Bools, epsilons: Floats, untried_first: bool
) -> Floats:
    """Divide ε among the legal actions and 1 − ε among the best. A row without data is uniform.

    With `untried_first`, 1 − ε goes to the untried legal actions while there are any.
    """
    probabilities = np.zeros(preferences.shape)
    for row, best in enumerate(select_greedy_actions(preferences, illegal)):
        legal_count, untried_count, tied_count = 0, 0, 0
        for action, preference in enumerate(preferences[row]):
            if not illegal[row, action]:
                legal_count += 1
                untried_count += np.isnan(preference)
                tied_count += preference == preferences[row, best]
        explores = best == NO_ACTION or (untried_first and untried_count > 0)
        epsilon = 1.0 if best == NO_ACTION else epsilons[row]
        for action, preference in enumerate(preferences[row]):
            if not illegal[row, action]:
                probability = epsilon / legal_count
                if np.isnan(preference) if explores else preference == preferences[row, best]:
                    probability += (1 - epsilon) / (untried_count if explores else tied_count)
                probabilities[row, action] = min(probability, 1.0)
    return probabilities


def make_deterministic_policy(actions: Ints, illegal: Bools) -> Floats:
    """Return one-hot rows. A row with NO_ACTION is uniform over its legal actions."""
    support = np.arange(illegal.shape[1]) == actions[:, None]
    support[actions == NO_ACTION] = ~illegal[actions == NO_ACTION]
    probabilities: Floats = support / support.sum(axis=1, keepdims=True)
    return probabilities


@compile_function
def sample_actions(probabilities: Floats, uniforms: Floats) -> tuple[Ints, Floats]:
    """Sample each row by its inverse CDF, and return the actions and their probabilities.

    Rounding errors never select an action of probability 0.
    """
    actions, action_probabilities = np.zeros(len(uniforms), np.int64), np.zeros(len(uniforms))
    for row, remainder in enumerate(uniforms):
        for action, probability in enumerate(probabilities[row]):
            if probability > 0 and remainder >= 0:
                actions[row], action_probabilities[row] = action, probability
                remainder -= probability
    return actions, action_probabilities


def sample_exploring_starts(
    allowed: Bools, count: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Return the rows and columns of `count` allowed pairs, drawn as successive permutations."""
    pairs = np.flatnonzero(allowed)
    permutation_count, remainder = divmod(count, len(pairs))
    permutations = rng.permuted(np.tile(pairs, (permutation_count, 1)), axis=1).ravel()
    sampled = np.concatenate([permutations, rng.choice(pairs, remainder, replace=False)])
    return np.divmod(sampled, allowed.shape[1])
