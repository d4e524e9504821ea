"""Reads of a `fitted_q` learner: its networks, its actions, and its tables where they exist."""

from typing import Any

import numpy as np

from monteq.algorithms.fitted_q.algorithm import FittedQAlgorithm
from monteq.algorithms.fitted_q.features import build_encoding
from monteq.algorithms.fitted_q.hyperparameters import Q_HIDDEN_UNITS
from monteq.algorithms.network_snapshot import NetworkSnapshot, StateArrays
from monteq.algorithms.network_tables import NetworkTables
from monteq.algorithms.policy_snapshot import Decision, PolicySnapshot
from monteq.core.arrays import Floats
from monteq.core.mdp import Mdp
from monteq.core.network import Mlp, NetworkPolicy
from monteq.core.network_behavior import SegmentState
from monteq.errors import Conflict, InvalidInput, TooLarge
from monteq.formats.trails import Trail
from monteq.schemas.queries import NetworkQuery
from monteq.schemas.reads import Network
from monteq.services import inference, state_cache
from monteq.services.context import AppContext
from monteq.services.learners import LearnerVersion

_CELLS_PER_WEIGHT = 10  # a learner holds several networks, and a fit has its optimizer state


def get_current_network_state(context: AppContext, version: LearnerVersion) -> FittedQAlgorithm:
    algorithm = state_cache.get_current_state(context, version)
    if not isinstance(algorithm, FittedQAlgorithm):
        raise InvalidInput(f"{algorithm.spec.algorithm} has a table, not a network: read `policy`")
    return algorithm


def get_network(
    context: AppContext, learner_version: LearnerVersion, version: int | None, query: NetworkQuery
) -> Network:
    algorithm = get_current_network_state(context, learner_version)
    snapshot = inference.create_network_snapshot(learner_version.learner, algorithm, blocking=True)
    inference.check_version(snapshot.version, version)
    baseline = None
    if query.baseline and isinstance(policy := snapshot.baseline, NetworkPolicy):
        baseline = {"network": policy.to_document(compact=True)}
    elif query.baseline and (table := learner_version.learner.policy):
        baseline = {"probabilities": table.probabilities.tolist()}
    behavior = snapshot.behavior.to_document()
    return Network.model_construct(version=snapshot.version, behavior=behavior, baseline=baseline)


def get_network_tables(context: AppContext, learner_version: LearnerVersion) -> NetworkTables:
    learner, mdp = learner_version.learner, learner_version.learner.mdp
    if not is_listable(context, mdp):
        raise InvalidInput(
            f"the states cannot be listed, since {mdp.non_enumerable_reason}: use `act`, with "
            "include_q for the values"
        )
    key = "network tables", learner.id
    with context.cache.get_key_lock(key):
        tables: NetworkTables | None = context.cache.peek(key)
        if tables is None or tables.version < learner_version.version:
            algorithm = get_current_network_state(context, learner_version)
            with algorithm.lock:
                snapshot = NetworkSnapshot(
                    mdp, algorithm.version, algorithm.behavior, learner.baseline
                )
                rows = algorithm.get_buffer_rows().rows.copy()
            context.cache.put(key, tables := NetworkTables(snapshot, learner.spec, rows))
        return tables


def check_network_size(context: AppContext, mdp: Mdp) -> None:
    if mdp.open:
        detail = "fitted_q needs states with dimensions, and open states have none"
        raise InvalidInput(detail, "/algorithm")
    feature_count, action_count = len(build_encoding(mdp).kinds), mdp.actions.size
    weight_count = Mlp.count_parameters(feature_count, Q_HIDDEN_UNITS, action_count)
    if weight_count > (limit := context.settings.max_cells // _CELLS_PER_WEIGHT):
        raise TooLarge(
            f"a network for {feature_count:,} features and {action_count:,} actions has "
            f"{weight_count:,} weights, and MONTEQ_MAX_CELLS allows {limit:,}: use fewer actions "
            "or labels, or the algorithm empirical_model"
        )


def is_listable(context: AppContext, mdp: Mdp) -> bool:
    return mdp.is_enumerable and mdp.states.size * mdp.actions.size <= context.settings.max_cells


def select_step_action(
    decision: Decision, trail: Trail, snapshot: PolicySnapshot, _blocking: bool
) -> tuple[int, Any, float, tuple[float, ...]]:
    """Return `/step`'s version, action and probability, and the trail's next `behavior_state`.

    That is the `SegmentState`, and whether the next request cuts the segment. It is decided now, so
    that a retry of that request stores the same batch even if the learner has changed.
    """
    assert isinstance(snapshot, NetworkSnapshot)
    if snapshot.follows_external_baseline:
        raise Conflict("the learner follows an external baseline, which only the recorder can play")
    behavior, uniform = snapshot.behavior, trail.uniform_sample
    legal_actions = None if decision.legal_actions is None else [decision.legal_actions]
    states = StateArrays.from_elements(snapshot.mdp, [decision.state], legal_actions)

    def get_baseline() -> Floats:
        assert snapshot.baseline
        row: Floats = states.compute_policy(snapshot.baseline)[0]
        return row

    values: list[Any] = list(trail.behavior_state[:-1])
    try:
        if values:
            segment = SegmentState(*values)
        else:  # the sample's low bits draw the segment's policy, and its high bits the action
            segment = behavior.start_segment(uniform * 2**26 % 1, trail.stored_step_count > 0)
        action, probability, segment = behavior.select_action(
            segment, states.coordinates[0], states.illegal[0], uniform, get_baseline
        )
    except TypeError, IndexError, ZeroDivisionError:
        raise InvalidInput("has an invalid segment state", "/trail") from None
    element = snapshot.mdp.actions.decode(np.array([action]))[0]
    return snapshot.version, element, probability, (*segment, int(behavior.should_cut(segment)))
