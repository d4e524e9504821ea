"""Fits on a whole log, for the evaluator. `spec` has its defaults applied."""

import math
from collections.abc import Callable

import numpy as np

from monteq.algorithms.fitted_q.replay_buffer import compute_capacity
from monteq.algorithms.fitted_q.trainer import Objective, Trainer
from monteq.algorithms.fitted_q.transitions import Transitions
from monteq.core.arrays import Bools, Floats
from monteq.core.batch import Batch
from monteq.core.mdp import Mdp
from monteq.core.network import NetworkPolicy
from monteq.errors import InvalidInput
from monteq.schemas.learners import LearnerSpec


def fit_policy(mdp: Mdp, spec: LearnerSpec, batch: Batch) -> NetworkPolicy:
    """Return the policy that a learner serves after `batch`, if it is a log."""
    recent = slice(-compute_capacity(mdp, spec.half_life_steps), None)
    transitions = Transitions.from_batch(mdp, batch, spec.bootstraps).select(recent)
    if not transitions.has_steps:
        raise InvalidInput("the log has no step whose outcome is known")
    policy = Trainer(mdp, Objective.from_spec(spec)).refit(
        transitions, batch.steps, math.inf, False
    )
    if policy is None:
        raise InvalidInput("the network's fit to this log diverged")
    return policy


def fit_action_probabilities(mdp: Mdp, batch: Batch) -> Callable[[Floats, Bools | None], Floats]:
    """Return the estimated behavior policy, as a function of coordinates and illegal actions."""
    transitions = Transitions.from_batch(mdp, batch, bootstraps=False)
    recent = transitions.select(slice(-compute_capacity(mdp, None), None))
    encoding, network = Trainer(mdp, Objective(None)).fit_action_logits(recent)

    def compute_probabilities(coordinates: Floats, illegal: Bools | None = None) -> Floats:
        logits = network.predict(encoding.encode(coordinates))
        if illegal is not None:
            logits[illegal] = -np.inf
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities: Floats = weights / weights.sum(axis=1, keepdims=True)
        return probabilities

    return compute_probabilities
