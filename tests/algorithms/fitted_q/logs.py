"""Small MDPs, batches and learners for the tests of `fitted_q`."""

import numpy as np

from monteq.algorithms.base import SizeLimits
from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.update import compute_delta
from monteq.core.batch import FINAL_TERMINATED, Batch, compute_offsets
from monteq.core.mdp import Mdp
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec

LIMITS = SizeLimits(cells=1000, transitions=1000)


def create_learner(action_count=2, gamma=0.9, dimension_count=1, **settings):
    dimensions = [{"name": f"x{index}", "continuous": True} for index in range(dimension_count)]
    objective = {"objective": "average_reward"} if gamma is None else {"gamma": gamma}
    spaces = {"states": {"dimensions": dimensions}, "actions": {"size": action_count}}
    mdp = Mdp(MdpSpec(name="m", **spaces, **objective))
    return create_algorithm(mdp, LearnerSpec(name="l", mdp="m", algorithm="fitted_q", **settings))


def build_batch(states, actions, rewards, length=1, final_states=None, legal=None, **columns):
    """Return episodes of `length` steps, which are truncated if they have `final_states`."""
    states = np.array(states, float).reshape(len(rewards), -1)
    episode_count = len(rewards) // length
    finals = np.full((episode_count, states.shape[1]), np.nan)
    if final_states is not None:
        finals[:] = np.reshape(final_states, (-1, states.shape[1]))
    if legal is not None:
        columns["legal_offsets"] = compute_offsets(legal.sum(axis=1))
        columns["legal_actions"] = legal.nonzero()[1].astype(np.int32)
    return Batch(
        np.arange(0, len(rewards) + 1, length),
        np.zeros(len(rewards), np.int32),
        np.array(actions, np.int32),
        np.array(rewards, float),
        np.full(episode_count, FINAL_TERMINATED if final_states is None else 0, np.int32),
        measurements={"states": states, "finals": finals},
        **columns,
    )


def learn_batches(learner, *batches):
    numbered = dict(enumerate(batches, learner.version + 1))
    delta, failures = compute_delta(learner, numbered, LIMITS)
    assert not failures
    learner.apply_delta(delta, max(numbered))
    return learner


def to_column(*values):
    return np.array(values, float)[:, None]
