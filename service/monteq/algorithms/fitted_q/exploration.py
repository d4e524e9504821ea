"""The schedule of ε, perturbations of Q, and a novelty reward while no reward is found."""

import numpy as np

from monteq.algorithms.fitted_q import hyperparameters as hp
from monteq.algorithms.fitted_q.dataset import Dataset
from monteq.algorithms.fitted_q.transitions import Transitions, unpack_masks
from monteq.core.arrays import Floats
from monteq.core.network import NetworkPolicy

_GAP_SAMPLE_ROWS = 2048


def compute_epsilon(step_count: float, follows_baseline: bool) -> float:
    epsilon = max(hp.MIN_EPSILON, 1 - step_count / hp.EPSILON_DECAY_STEPS)
    return min(epsilon, hp.MAX_BASELINE_EPSILON) if follows_baseline else epsilon


def measure_action_gap(policy: NetworkPolicy, transitions: Transitions) -> float:
    """Return the median advantage of the best legal action over the second, in recent states."""
    rows, action_count = transitions.select(slice(-_GAP_SAMPLE_ROWS, None)), policy.action_count
    q = np.where(unpack_masks(rows.masks, action_count), np.nan, policy.compute_q(rows.coordinates))
    gaps = np.diff(np.sort(-q, axis=1)[:, :2], axis=1)  # NaN sorts last
    return float(np.median(gaps[gaps >= 0])) if (gaps >= 0).any() else 0.0


def draw_action_biases(action_gap: float, action_count: int, seed: int) -> list[float]:
    """Return a perturbation of Q that shifts the decision boundaries for a whole segment.

    Independent random actions cancel out under feedback, whereas a shifted boundary leads to other
    states (parameter space noise; Plappert et al. 2018).
    """
    random = np.random.default_rng(seed)
    scale = action_gap * np.exp(random.uniform(*np.log(hp.ACTION_BIAS_SCALES)))
    biases: list[float] = random.normal(0, scale, action_count).tolist()
    return biases


def has_informative_rewards(data: Dataset) -> bool:
    rewards = data.rewards[data.steps]
    is_informative = (rewards != np.median(rewards)) | data.is_terminal[data.steps]
    return int(np.count_nonzero(is_informative)) >= hp.MIN_INFORMATIVE_STEPS


def compute_novelty_rewards(data: Dataset) -> Floats:
    """Return 1 / √(visit count) - 1 of each next state, averaged over random grids."""
    random = np.random.default_rng(0)  # the same grids at every refit
    is_varying = np.ptp(data.features, axis=0) > 0
    novelty = np.zeros(data.row_count)
    for _ in range(hp.NOVELTY_GRIDS * is_varying.any()):
        axes = random.choice(np.flatnonzero(is_varying), 2)
        cells = np.floor(data.features[:, axes] * hp.NOVELTY_CELLS_PER_SCALE + random.random(2))
        _, inverse, counts = np.unique(cells @ [1, 1000], return_inverse=True, return_counts=True)
        novelty += counts[inverse] ** -0.5 / hp.NOVELTY_GRIDS
    return np.where(data.is_step, np.roll(novelty, -1) - 1, 0)
