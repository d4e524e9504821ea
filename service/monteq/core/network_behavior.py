"""The behavior policy of a `fitted_q` learner, shared by the recorder and `/step`.

Each segment of an episode is played by one policy, drawn at its start: the served policy, the
challenger, or exploration. Usage:

    segment = behavior.start_segment(uniform)
    for each step:
        if behavior.should_cut(segment):
            send the steps so far as a truncated segment
            segment = behavior.start_segment(uniform, is_continued=True)
        action, probability, segment = behavior.select_action(segment, row, illegal, uniform)

Record `segment.policy_id` as the `policy_ids` of all of the segment's steps. If the episode was
abandoned, or the caller chose one of the actions, record EXPLORATION_POLICY_ID instead, since the
return is then no sample of the policy's value. `behavior` may be replaced between any two steps.

The returned probability is that of the mixture, given the segment's earlier actions. Its product
over a segment is the probability of the action sequence, and every legal action has support, so
importance sampling over all segments is unbiased (the balance heuristic; Veach and Guibas 1995).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from monteq.core.arrays import Bools, Floats
from monteq.core.network import NetworkPolicy

NO_POLICY_ID = 0  # a log, or actions from the stateless `act`
BASELINE_POLICY_ID = 1
EXPLORATION_POLICY_ID = 2  # tells the learner that a simulator will test its networks

_NETWORK_FIELDS = "served", "challenger", "latest"
_NEGLIGIBLE_WEIGHT = 1e-12  # a mixture component below this is no longer evaluated

# Returns the baseline's probability of each action in the current state. Called only if needed.
type BaselineCallback = Callable[[], Floats]


class SegmentState(NamedTuple):
    """A flat tuple of JSON numbers: `SegmentState(*values)` restores it."""

    policy_id: int  # the policy that plays this segment
    step_count: int = 0
    previous_action: int = 0
    repeat_count: int = 0  # consecutive uses of `previous_action`, if it began as non-greedy
    # The mixture's components, and the posterior probability of each given the actions so far.
    served_id: int = NO_POLICY_ID
    challenger_id: int = NO_POLICY_ID
    served_weight: float = 0.0
    challenger_weight: float = 0.0
    exploration_weight: float = 1.0


@dataclass(frozen=True, eq=False)
class NetworkBehavior:
    """What simulators play at one version. The learner sets every field."""

    action_count: int
    served: NetworkPolicy | None = None
    challenger: NetworkPolicy | None = None
    latest: NetworkPolicy | None = None  # exploration is ε-greedy on this network
    follows_baseline: bool = False  # the baseline is the served policy
    served_fraction: float = 0.0  # the probability that the served policy plays a segment
    challenger_fraction: float = 0.0
    epsilon: float = 1.0  # of `compute_epsilon_greedy`
    action_biases: Sequence[float] = ()  # added to the Q of `latest` in an exploration segment
    repeat_start_probability: float = 1.0  # of a uniform action in an exploration segment
    repeat_offset: float = 1.5  # an action used k times repeats with probability k / (k + this)
    max_repeat_count: int = 1
    is_continuing: bool = False  # episodes do not end, so an evaluation may start at any cut
    exploration_steps: int = 100  # the maximum length of an exploration segment
    evaluation_steps: int = 100  # the maximum length of any other segment

    def start_segment(self, uniform: float, is_continued: bool = False) -> SegmentState:
        """Draw the policy of a segment. `is_continued`: it is not the start of an episode."""
        if is_continued and not self.is_continuing:
            return SegmentState(EXPLORATION_POLICY_ID)
        served_id = self.served.policy_id if self.served else NO_POLICY_ID
        served_id = BASELINE_POLICY_ID if self.follows_baseline else served_id
        challenger_id = self.challenger.policy_id if self.challenger else NO_POLICY_ID
        served = self.served_fraction if served_id else 0.0
        challenger = self.challenger_fraction if challenger_id else 0.0
        policy_id = EXPLORATION_POLICY_ID
        if uniform < served + challenger:
            policy_id = served_id if uniform < served else challenger_id
        weights = served, challenger, 1 - served - challenger
        return SegmentState(policy_id, 0, 0, 0, served_id, challenger_id, *weights)

    def get_step_limit(self, segment: SegmentState) -> int:
        is_exploring = segment.policy_id == EXPLORATION_POLICY_ID
        return self.exploration_steps if is_exploring else self.evaluation_steps

    def should_cut(self, segment: SegmentState) -> bool:
        """Whether the segment is at its step limit, or its policy has been retired."""
        return segment.step_count > 0 and (
            segment.step_count >= self.get_step_limit(segment)
            or not (segment.policy_id == EXPLORATION_POLICY_ID or self._has(segment.policy_id))
        )

    def select_action(
        self,
        segment: SegmentState,
        coordinates: Floats,
        illegal: Bools | None,
        uniform: float,
        get_baseline: BaselineCallback | None = None,
    ) -> tuple[int, float, SegmentState]:
        """Return an action index, its behavior probability and the next segment state.

        `coordinates` (dimensions,) and `illegal` (actions,) describe one state. `get_baseline` is
        required while `follows_baseline` is true.
        """
        legal = np.ones(self.action_count, bool) if illegal is None else ~illegal
        rows: dict[int, Floats] = {}

        def get_row(policy_id: int) -> Floats:
            if policy_id not in rows:
                rows[policy_id] = self._compute_row(policy_id, coordinates, legal, get_baseline)
            return rows[policy_id]

        ids = segment.served_id, segment.challenger_id, EXPLORATION_POLICY_ID
        weights = segment.served_weight, segment.challenger_weight, segment.exploration_weight
        # A retired policy is replaced by exploration.
        ids_in_use = [item if self._has(item) else EXPLORATION_POLICY_ID for item in ids]
        policy_id = segment.policy_id if self._has(segment.policy_id) else EXPLORATION_POLICY_ID
        components = list(zip(ids_in_use, weights, strict=True))
        greedy = None
        if any(weight and item == EXPLORATION_POLICY_ID for item, weight in components):
            if self.latest:
                greedy = self._compute_guide_row(self.latest, coordinates, legal)
            elif self.follows_baseline:
                greedy = get_row(BASELINE_POLICY_ID)
            rows[EXPLORATION_POLICY_ID] = self._compute_exploration_row(segment, greedy, legal)

        cumulative = get_row(policy_id).cumsum()
        threshold = min(uniform, 1 - 2**-52) * cumulative[-1]
        action = int(cumulative.searchsorted(threshold, side="right"))
        joint = [weight and weight * float(get_row(item)[action]) for item, weight in components]
        probability = sum(joint)
        served, challenger, exploration = (
            weight / probability
            if item == policy_id or weight > _NEGLIGIBLE_WEIGHT * probability
            else 0.0
            for item, weight in zip(ids_in_use, joint, strict=True)
        )
        if 0 < segment.repeat_count < self.max_repeat_count and action == segment.previous_action:
            repeat_count = segment.repeat_count + 1
        else:
            repeat_count = int(greedy is None or greedy[action] == 0)
        progress = policy_id, segment.step_count + 1, action, repeat_count
        next_segment = SegmentState(*progress, *ids[:2], served, challenger, exploration)
        return action, min(probability, 1.0), next_segment

    def compute_epsilon_greedy(
        self, coordinates: Floats, illegal: Bools, epsilon: float | None = None
    ) -> Floats:
        """Return the stateless behavior (states, actions): ε-greedy on the latest network."""
        probabilities: Floats = ~illegal / np.maximum((~illegal).sum(axis=1, keepdims=True), 1)
        if self.latest is None:
            return probabilities
        epsilon = self.epsilon if epsilon is None else epsilon
        actions = self.latest.select_actions(coordinates, illegal)
        probabilities *= epsilon
        probabilities[np.arange(len(actions)), actions] += (1 - epsilon) * ~illegal.all(axis=1)
        return probabilities

    def _find_network(self, policy_id: int) -> NetworkPolicy | None:
        for network in self.served, self.challenger, self.latest:
            if network and network.policy_id == policy_id:
                return network
        return None

    def _has(self, policy_id: int) -> bool:
        if policy_id == BASELINE_POLICY_ID:
            return self.follows_baseline
        return self._find_network(policy_id) is not None

    def _compute_row(
        self,
        policy_id: int,
        coordinates: Floats,
        legal: Bools,
        get_baseline: BaselineCallback | None,
    ) -> Floats:
        """Return the action probabilities of a network or of the baseline."""
        if network := self._find_network(policy_id):
            row = np.zeros(self.action_count)
            row[network.select_actions(coordinates[None], ~legal[None])[0]] = 1
            return row
        if get_baseline is None:
            raise ValueError("get_baseline is required while follows_baseline is true")
        masked = get_baseline() * legal
        normalized: Floats = masked / masked.sum() if masked.any() else legal / legal.sum()
        return normalized

    def _compute_guide_row(
        self, latest: NetworkPolicy, coordinates: Floats, legal: Bools
    ) -> Floats:
        preferences = latest.compute_preferences(coordinates[None], ~legal[None])[0]
        row = np.zeros(self.action_count)
        row[np.where(legal, preferences + (self.action_biases or 0.0), -np.inf).argmax()] = 1
        return row

    def _compute_exploration_row(
        self, segment: SegmentState, greedy: Floats | None, legal: Bools
    ) -> Floats:
        """Temporally extended ε-greedy (Dabney et al. 2021), as a function of the history."""
        row: Floats = legal / np.count_nonzero(legal)
        if greedy is not None:
            row = greedy + self.repeat_start_probability * (row - greedy)
        if 0 < segment.repeat_count < self.max_repeat_count and legal[segment.previous_action]:
            repeat_probability = segment.repeat_count / (segment.repeat_count + self.repeat_offset)
            row *= 1 - repeat_probability
            row[segment.previous_action] += repeat_probability
        return row

    def to_document(self) -> dict[str, Any]:
        """Return plain JSON. Each distinct network is listed once, and referenced by its id."""
        document = {field.name: getattr(self, field.name) for field in fields(self)}
        networks = {item.policy_id: item for name in _NETWORK_FIELDS if (item := document[name])}
        document |= {name: document[name] and document[name].policy_id for name in _NETWORK_FIELDS}
        document["networks"] = [item.to_document(compact=True) for item in networks.values()]
        return document

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        networks = {
            item["policy_id"]: NetworkPolicy.from_document(item) for item in document["networks"]
        }
        values = {field.name: document[field.name] for field in fields(cls)}
        values.update((name, networks.get(values[name])) for name in _NETWORK_FIELDS)
        return cls(**values)
