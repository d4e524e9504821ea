"""A local copy of a policy, so that sampling an action needs no request."""

import random
from bisect import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from monteq.client.connection import JsonObject
from monteq.client.tables import Element, Table, parse_elements, to_hashable_tuple
from monteq.core.arrays import Floats
from monteq.core.fixed_policy import FixedPolicy
from monteq.core.mdp import Mdp
from monteq.core.spaces import UNKNOWN_INDEX
from monteq.core.stepping import CategoricalDistribution, build_categorical
from monteq.errors import InvalidInput, format_value
from monteq.schemas.reads import PolicyKind

MAX_CACHED_DISTRIBUTIONS = 200_000
_DEFAULT_RNG = random.Random()


@dataclass(frozen=True, eq=False)
class Policy(Table):
    """One version of a learner's policy. `probabilities` has a column per action."""

    _PER_ACTION_FIELDS = ("probabilities",)

    learner: str
    version: int
    kind: PolicyKind
    actions: list[Element]
    greedy: list[Element | None] = field(repr=False)
    probabilities: Floats = field(repr=False)

    def __getitem__(self, state: Element) -> Element | None:
        """Return the greedy action in `state`, or None if the state has no data."""
        row = self._find_row(state)
        return None if row == UNKNOWN_INDEX else self.greedy[row]

    def sample(
        self,
        state: Element,
        legal_actions: Sequence[Element] | None = None,
        rng: random.Random = _DEFAULT_RNG,
    ) -> tuple[Element, float]:
        """Sample an action, and return it with its probability.

        Probabilities are renormalized over `legal_actions`, or uniform if those sum to 0.
        """
        legal = None if legal_actions is None else to_hashable_tuple(legal_actions)
        outcomes, cumulative = self._get_distribution(state, legal)
        return outcomes[bisect(cumulative, rng.random())]

    def as_input(self, mdp: Mdp | None = None) -> JsonObject:
        """Convert to an API policy input, such as a `baseline`, for `mdp` or the original MDP."""
        provenance = {"learner": self.learner, "version": self.version}
        if mdp is None or mdp.name == self._mdp.name:
            table = {name: getattr(self, name) for name in ("states", "actions", "probabilities")}
            return table | provenance | ({"otherwise": "uniform"} if self._mdp.open else {})
        has_data = np.array([action is not None for action in self.greedy], bool)
        rows = np.where(has_data[:, None], self.probabilities, np.nan)
        return convert_policy_input(rows, self.states, self._mdp, mdp) | provenance

    def _merge_update(self, table: JsonObject) -> Self:
        """Return a copy at the version of `table`, with the rows that it lists replaced."""
        rows = self._space.encode(table["states"])
        probabilities, greedy = self.probabilities.copy(), self.greedy.copy()
        probabilities[rows] = np.reshape(table["probabilities"], (-1, len(self.actions)))
        for row, action in zip(rows.tolist(), parse_elements(table["greedy"]), strict=True):
            greedy[row] = action
        return replace(self, version=table["version"], greedy=greedy, probabilities=probabilities)

    @cached_property
    def _distribution_cache(self) -> dict[Hashable, CategoricalDistribution]:
        return {}

    def _find_row(self, state: Element) -> int:
        """Return the row of `state`, or UNKNOWN_INDEX for an unseen state of an open space."""
        if self._mdp.open and isinstance(state, str):
            return self._space.index(state)
        return self.row(state)

    def _get_distribution(
        self, state: Element, legal: tuple[Element, ...] | None
    ) -> CategoricalDistribution:
        row, mdp = self._find_row(state), self._mdp
        # The MDP spec's legal actions also apply to an open state that the learner has not seen.
        spec_index = mdp.states.index(state) if row == UNKNOWN_INDEX else UNKNOWN_INDEX
        cache_key = row, spec_index, legal
        if distribution := self._distribution_cache.get(cache_key):
            return distribution
        weights = (
            ~mdp.illegal[spec_index] if row == UNKNOWN_INDEX else self.probabilities[row]
        ).tolist()
        actions = self.actions
        if legal is not None:
            columns = self._encode_legal_actions(legal)
            actions, weights = list(columns.values()), [weights[column] for column in columns]
        if len(self._distribution_cache) >= MAX_CACHED_DISTRIBUTIONS:
            self._distribution_cache.clear()
        distribution = self._distribution_cache[cache_key] = build_categorical(actions, weights)
        return distribution

    def _encode_legal_actions(self, legal: Sequence[Element]) -> dict[int, Element]:
        """Map the column index of each distinct legal action to that action."""
        if not legal:
            raise InvalidInput("legal_actions is empty, so no action is legal: end the episode")
        columns = {self._mdp.actions.index(action): action for action in legal}
        if UNKNOWN_INDEX in columns:
            action = format_value(columns[UNKNOWN_INDEX])
            raise InvalidInput(f"{action} is not one of the actions {format_value(self.actions)}")
        return columns


def convert_policy_input(
    rows: Floats, states: list[Element], source: Mdp, target: Mdp
) -> JsonObject:
    """Convert probabilities on `source` (NaN without data) to a policy input for `target`."""
    policy = FixedPolicy(rows, states if source.open else [], True).convert_to_mdp(source, target)
    open_state_fields = {"states": policy.labels, "otherwise": "uniform"} if target.open else {}
    return {"probabilities": policy.probabilities} | open_state_fields
