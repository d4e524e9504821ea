"""Restricting a fixed policy to the legal actions of a step.

The policy is renormalized over the legal actions. If they all have probability 0, it takes the
legal action with the highest preference, or is uniform over them if it has no preferences.
"""

import numpy as np

from monteq.algorithms.episodes import BatchArrays
from monteq.core.arrays import Bools, Floats
from monteq.jit import compile_inline, compile_kernel


@compile_inline
def has_mask(steps: BatchArrays, t: int) -> bool:
    return len(steps.legal_offsets) > 0 and steps.legal_offsets[t + 1] > steps.legal_offsets[t]


@compile_inline
def hash_mask(steps: BatchArrays, t: int) -> float:
    """Return a positive, order-independent hash of step t's legal actions that fits a float64."""
    digest = np.uint64(0)
    for position in range(steps.legal_offsets[t], steps.legal_offsets[t + 1]):
        bits = np.uint64(steps.legal_actions[position] + 1) * np.uint64(0x9E3779B97F4A7C15)
        digest += (bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return float(digest >> np.uint64(12)) + 1


@compile_kernel
def fill_masked_policy(
    steps: BatchArrays, t: int, policy: Floats, preferences: Floats, out: Floats
) -> None:
    """Write one state's `policy` under step t's mask to `out`. `preferences` may be empty."""
    legal_actions = steps.legal_actions[steps.legal_offsets[t] : steps.legal_offsets[t + 1]]
    for action in range(len(out)):
        out[action] = 0
    for action in legal_actions:
        out[action] = policy[action]
    legal_mass, illegal_mass = 0.0, 0.0
    for action in range(len(out)):
        legal_mass += out[action]
        illegal_mass += policy[action] - out[action]
    if legal_mass == 0 and len(preferences):
        best, value = 0, -np.inf
        for action in legal_actions:
            if preferences[action] > value or (preferences[action] == value and action < best):
                best, value = action, preferences[action]
        legal_mass = out[best] = 1.0 if value > -np.inf else 0.0
    if legal_mass == 0:
        for action in legal_actions:  # which may contain duplicates
            legal_mass, out[action] = legal_mass + 1 - out[action], 1.0
    if illegal_mass > 0:
        for action in range(len(out)):
            out[action] /= legal_mass


def mask_policy(policy: Floats, illegal: Bools) -> Floats:
    """Restrict each row of `policy` to its legal actions, without preferences."""
    rows = np.where(illegal, 0.0, policy)
    rows = np.where(rows.any(axis=1, keepdims=True), rows, ~illegal)
    is_restricted = ((policy > 0) & illegal).any(axis=1, keepdims=True)
    normalized = rows / np.maximum(rows.sum(axis=1, keepdims=True), 1e-300)
    return np.where(is_restricted, normalized, policy)
