"""The keys and row widths in stored blobs. Released databases depend on each of them."""

import numpy as np
import pytest

from monteq.algorithms.registry import create_algorithm
from monteq.algorithms.saved_policy import SavedPolicy
from monteq.algorithms.undo_log import Delta, Patch
from monteq.core.batch import Batch
from monteq.core.mdp import Mdp
from monteq.core.transitions import TransitionArrays
from monteq.schemas.learners import LearnerSpec
from monteq.schemas.mdps import MdpSpec
from monteq.storage import blobs

COMMON_WIDTHS = {"illegal": 3, "starts": 1, "totals": 12}
AUDIT_WIDTHS = {"audit": 2, "rewards_seen": 3}
MONTE_CARLO_WIDTHS = AUDIT_WIDTHS | {"cells": 8, "pooled": 8, "extremes": 12}
WIDTHS = {
    "mc_prediction": MONTE_CARLO_WIDTHS,
    "mc_basic": MONTE_CARLO_WIDTHS,
    "mc_exploring_starts": MONTE_CARLO_WIDTHS,
    "mc_epsilon_greedy": MONTE_CARLO_WIDTHS,
    "off_policy_prediction": MONTE_CARLO_WIDTHS | {"cells": 14, "pooled": 14},
    "off_policy_control": MONTE_CARLO_WIDTHS | {"cells": 9, "pooled": 9},
    "mc_control": {"cells": 13, "discarded": 4, "drift_window": 5, "summary": 26},
    "empirical_model": AUDIT_WIDTHS
    | {"counts": 5, "recent": 5, "reweighted": 5, "undecayed": 5, "ages": 2, "times": 4}
    | {"plan": 5, "priors": 32, "chances": 63},
}


def test_batch_keys():
    indices, numbers = np.zeros(1, np.int32), np.ones(1)
    batch = Batch(
        offsets=np.array([0, 1]),
        states=indices,
        actions=indices,
        rewards=numbers,
        finals=indices,
        probabilities=numbers,
        legal_offsets=np.array([0, 1]),
        legal_actions=indices,
        labels=["a"],
        durations=numbers,
        continued=np.ones(1, bool),
        measurements={"states": numbers[None], "finals": numbers[None]},
    )
    blob = blobs.pack_batch(batch)
    # Idempotency digests cover the order of the keys.
    assert list(blobs.unpack_fields(blob)) == [
        "lengths",
        "states",
        "actions",
        "rewards",
        "finals",
        "probabilities",
        "legal_counts",
        "legal_actions",
        "labels",
        "durations",
        "continued",
        "measurements.states",
        "measurements.finals",
    ]
    assert blobs.pack_batch(blobs.unpack_batch(blob)) == blob


def test_delta_keys():
    delta = Delta([], {"cells": Patch(np.zeros(1, np.int64), np.ones((1, 2)))}, [])
    keys = list(blobs.unpack_fields(blobs.pack_delta(delta)))
    assert keys == ["labels", "points", "cells.ids", "cells.rows"]


def test_saved_policy_keys():
    stored = SavedPolicy(0, 1, 2, 3, 4).to_stored()
    assert stored == {"scores": 0, "illegal": 1, "values": 2, "standard_errors": 3, "labels": 4}


def test_transition_keys():
    arrays = TransitionArrays(*np.zeros((7, 1)))
    keys = " ".join(arrays.to_stored_arrays())
    assert keys == "states actions probabilities next_states rewards terminated durations"


@pytest.mark.parametrize("algorithm", WIDTHS)
def test_learner_array_names_and_row_widths(algorithm):
    mdp = Mdp(MdpSpec(name="m", states={"size": 3}, actions={"size": 2}, gamma=0.9))
    settings = {"target_policy": {"greedy": [0, 0, 0]}} if "off_policy_pred" in algorithm else {}
    spec = LearnerSpec(name="l", mdp="m", algorithm=algorithm, **settings)
    arrays = create_algorithm(mdp, spec).get_stored_arrays()
    widths = {name: array.shape[1] for name, array in arrays.items()}
    assert widths == COMMON_WIDTHS | WIDTHS[algorithm]
