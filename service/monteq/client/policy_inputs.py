"""Conversion of the client's policy objects and Python functions to the API's policy inputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from monteq.client.connection import JsonObject
from monteq.client.function_policy import (
    FunctionPolicy,
    PolicyFunction,
    encode_illegal_mask,
    list_actions,
)
from monteq.client.policy import Policy
from monteq.client.saved_policy import ExportedPolicy, SavedPolicy
from monteq.client.tables import Element, fetch_mdp, parse_elements
from monteq.core.arrays import Floats
from monteq.core.mdp import Mdp
from monteq.core.spaces import UNKNOWN_INDEX, Labels, Product, get_axes, get_dimension_names
from monteq.errors import InvalidInput, format_value
from monteq.schemas.batches import Receipt

type PolicyLike = Policy | SavedPolicy | ExportedPolicy | PolicyFunction

# `fitted_q` calls a baseline function in the client if its table would have more rows than this.
MAX_TABULATED_STATES = 100_000
# `/compare` scores at most the latest batches within these limits, so no others are downloaded.
MAX_COMPARED_BATCHES, MAX_COMPARED_STEPS = 20_000, 1_000_000


def to_function_policy(policy: PolicyLike, mdp: Mdp) -> FunctionPolicy:
    """Make `policy` callable in the states of `mdp`, which may differ from its own MDP."""
    if isinstance(policy, SavedPolicy):
        policy = policy._download()
    if isinstance(policy, Policy | ExportedPolicy):
        return FunctionPolicy(_adapt_to_mdp(policy, mdp), mdp)
    if not callable(policy):
        raise InvalidInput(f"expected a policy or a function, got {format_value(policy)}")
    return FunctionPolicy(policy, mdp)


def convert_policy(policy: PolicyLike, mdp: Mdp) -> JsonObject | FunctionPolicy:
    """Return an API policy input, or a `FunctionPolicy` if only the client can evaluate it."""
    if isinstance(policy, SavedPolicy) and (mdp.is_enumerable or _has_same_spaces(policy, mdp)):
        return policy.as_input(mdp)
    if mdp.is_enumerable and (
        isinstance(policy, Policy) or (isinstance(policy, ExportedPolicy) and not policy._network)
    ):
        return policy.as_input(mdp)
    return to_function_policy(policy, mdp)


def _has_same_spaces(policy: SavedPolicy, mdp: Mdp) -> bool:
    source = fetch_mdp(policy._connection, policy.info.mdp)
    return (source.state_dimensions, list_actions(source)) == (
        mdp.state_dimensions,
        list_actions(mdp),
    )


def get_provenance(policy: object) -> JsonObject:
    """Name the learner that produced `policy`, so that its training data does not score it."""
    if isinstance(policy, SavedPolicy | ExportedPolicy | Policy):
        source = policy if isinstance(policy, Policy) else policy.info
        return {"learner": source.learner, "version": source.version}
    return {}


def should_stay_external(baseline: FunctionPolicy, mdp: Mdp) -> bool:
    """Whether a `fitted_q` baseline is better left to the client than tabulated."""
    return (
        not mdp.is_enumerable
        or mdp.states.size > MAX_TABULATED_STATES
        or baseline.takes_legal_actions
    )


def select_compared_batches(
    newest_first: Iterable[Receipt], pruned_through: int, version: int
) -> list[int]:
    """Return, in ascending order, the sequence numbers that `/compare` may score at `version`."""
    sequences: list[int] = []
    step_count, first_sequence = 0, max(pruned_through, version - MAX_COMPARED_BATCHES) + 1
    for receipt in newest_first:
        if receipt.sequence < first_sequence or step_count >= MAX_COMPARED_STEPS:
            break
        if receipt.status == "applied" and receipt.sequence <= version:
            sequences.append(receipt.sequence)
            step_count += receipt.steps
    return sequences[::-1]


def evaluate_on_log(
    policies: Mapping[str, FunctionPolicy],
    mdp: Mdp,
    sequences: Iterable[int],
    fetch_columns: Callable[[int, list[str]], list[list[Any]]],
) -> dict[str, JsonObject]:
    """Call each of `policies` in the state of each step of the batches `sequences`."""
    rows: dict[str, list[Floats]] = {name: [] for name in policies}
    names = get_dimension_names(mdp.states)
    for sequence in sequences:
        *columns, legal_lists = fetch_columns(sequence, [*(names or ["state"]), "legal_actions"])
        states = zip(*columns, strict=True) if names else columns[0]
        for state, legal in zip(states, legal_lists, strict=True):
            legal = legal and [_parse_logged_action(mdp, action) for action in legal]
            illegal = encode_illegal_mask(mdp, state, legal)
            for name, policy in policies.items():
                rows[name].append(policy.compute_row(state, illegal))
    return {
        name: {"probabilities": rows[name]}
        if (actions := policy.extract_actions(rows[name])) is None
        else {"actions": actions}
        for name, policy in policies.items()
    }


def _parse_logged_action(mdp: Mdp, action: Any) -> Element:
    """Restore the numbers of a product action, which Arrow lists as strings beside a label."""
    if not isinstance(mdp.actions, Product):
        return action
    pairs = zip(get_axes(mdp.actions), action, strict=True)
    return tuple(value if isinstance(axis, Labels) else float(value) for axis, value in pairs)


def _adapt_to_mdp(policy: Policy | ExportedPolicy, mdp: Mdp) -> PolicyFunction:
    """Match state dimensions by name, and actions by value."""
    source = policy._mdp
    source_names, names = get_dimension_names(source.states), get_dimension_names(mdp.states)
    if bool(source_names) != bool(names) or not set(source_names) <= set(names):
        raise InvalidInput(
            f"the policy reads the state dimensions {format_value(source_names)}, "
            f"but the MDP {mdp.name} has {format_value(names)}"
        )
    axes = list(map(names.index, source_names))

    def select_action(state: Element, legal_actions: list[Element]) -> Mapping[Any, float] | None:
        state = tuple(state[axis] for axis in axes) if axes else state
        indices = source.actions.encode(legal_actions).tolist()
        known = {
            index: action
            for index, action in zip(indices, legal_actions, strict=True)
            if index != UNKNOWN_INDEX
        }
        if not known:
            return None
        if isinstance(policy, Policy):
            return dict(policy._get_distribution(state, tuple(known.values()))[0])
        [action] = parse_elements(policy.act([state], legal_actions=[list(known.values())]).actions)
        return None if action is None else {known[source.actions.index(action)]: 1.0}

    return select_action
