"""The client's entry point: creates, finds and lists MDPs, learners and saved policies."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from monteq.client.connection import Connection, JsonObject, build_resource_path
from monteq.client.function_policy import FunctionPolicy
from monteq.client.learner import Learner
from monteq.client.policy_inputs import (
    PolicyLike,
    convert_policy,
    get_provenance,
    should_stay_external,
    to_function_policy,
)
from monteq.client.saved_policy import SavedPolicy
from monteq.client.session import LearnerSession
from monteq.client.tables import Solution, fetch_mdp
from monteq.core.default_algorithm import select_default_algorithm
from monteq.errors import InvalidInput
from monteq.schemas.algorithms import AlgorithmName
from monteq.schemas.learners import POLICY_FIELDS, LearnerInfo, LearnerSummary, PolicyInput, Replay
from monteq.schemas.mdps import MdpInfo, SpaceSpec
from monteq.schemas.policies import PolicyInfo

DEFAULT_URL = "http://127.0.0.1:8000"

SpaceLike = int | range | Sequence[str] | Mapping[str, Any] | SpaceSpec


class Client:
    """A thread-safe connection to a service.

    `url` and `api_key` default to MONTEQ_URL and MONTEQ_API_KEY. After a connection error, a
    full backlog or a database outage, a request is retried for up to `retry_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 120,
        retry_seconds: float = 60,
    ) -> None:
        url = url or os.environ.get("MONTEQ_URL") or DEFAULT_URL
        api_key = os.environ.get("MONTEQ_API_KEY", "") if api_key is None else api_key
        self._connection = Connection(url, api_key.strip(), timeout, retry_seconds)
        self.url = self._connection.url

    def __repr__(self) -> str:
        return f"Client({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def create_mdp(
        self,
        name: str,
        *,
        states: SpaceLike,
        actions: SpaceLike,
        gamma: float | None = None,
        **spec: Any,
    ) -> MdpInfo:
        """Create an MDP, or return an identical one. `spec` takes the API's optional fields.

        A space is a count, a range, a list of labels, or an API space spec. Pass `gamma` or
        `objective="average_reward"`.
        """
        spaces = {"states": _to_space_spec(states), "actions": _to_space_spec(actions)}
        body = {"name": name, "gamma": gamma, **spaces, **spec}
        return MdpInfo.model_validate(self._connection.post("/v1/mdps", body))

    def mdp(self, name: str, *, transitions: bool = False) -> MdpInfo:
        document = self._connection.get(build_resource_path("mdps", name), transitions=transitions)
        return MdpInfo.model_validate(document)

    def mdps(self) -> list[MdpInfo]:
        return list(map(MdpInfo.model_validate, self._connection.iter_items("/v1/mdps", "mdps")))

    def delete_mdp(self, name: str) -> None:
        self._connection.request("DELETE", build_resource_path("mdps", name))

    def solution(self, mdp: str, *, epsilon: float = 0) -> Solution:
        """Compute the optimal ε-greedy policy of an MDP that has `transitions`."""
        path = f"{build_resource_path('mdps', mdp)}/solution"
        return Solution._from_document(
            self._connection.get_table(path, epsilon=epsilon), fetch_mdp(self._connection, mdp)
        )

    def create_learner(
        self, name: str, *, mdp: str, algorithm: AlgorithmName | None = None, **settings: Any
    ) -> Learner:
        """Create a learner, or return an identical one. `settings` are the API's fields.

        Without `algorithm`, a new learner gets the default, and an existing one keeps its own.
        `target_policy`, `initial_policy` and `baseline` also accept policy objects and functions.
        """
        external_baseline = None
        for field in POLICY_FIELDS:
            if isinstance(policy := settings.get(field), Mapping | PolicyInput | None):
                continue
            model = fetch_mdp(self._connection, mdp)
            converted = convert_policy(policy, model)
            if not isinstance(converted, FunctionPolicy):
                settings[field] = converted
            elif (
                field == "baseline"
                and (algorithm or select_default_algorithm(model)) == "fitted_q"
                and should_stay_external(converted, model)
            ):
                settings[field], external_baseline = {"external": True}, converted
            elif model.is_enumerable:
                open_states = self._list_replayed_states(settings) if model.open else []
                settings[field] = converted.tabulate(open_states) | get_provenance(policy)
            else:
                raise InvalidInput(
                    f"needs states that can be listed, but {model.non_enumerable_reason}: give it "
                    "to fitted_q as its baseline, or evaluate it with Learner.compare()",
                    f"/{field}",
                )
        body = {"name": name, "mdp": mdp, "algorithm": algorithm} | settings
        info = LearnerInfo.model_validate(self._connection.post("/v1/learners", body))
        session = LearnerSession(self._connection, info, info.accepted if info.replay else 0)
        session.baseline = external_baseline
        return Learner(session)

    def _list_replayed_states(self, settings: JsonObject) -> list[str]:
        if not settings.get("replay"):
            return []
        source = self.learner(Replay.model_validate(settings["replay"]).learner)
        source.wait()
        return source.policy().states

    def learner(self, name: str, *, baseline: PolicyLike | None = None) -> Learner:
        """Find a learner. `baseline` supplies the function of an external baseline again."""
        document = self._connection.get(build_resource_path("learners", name))
        session = LearnerSession(self._connection, info := LearnerInfo.model_validate(document))
        if baseline is not None:
            if not (info.baseline and info.baseline.external):
                raise InvalidInput(f"the learner {name} has no external baseline", "/baseline")
            session.baseline = to_function_policy(baseline, session.mdp)
        return Learner(session)

    def learners(self) -> list[LearnerSummary]:
        items = self._connection.iter_items("/v1/learners", "learners")
        return list(map(LearnerSummary.model_validate, items))

    def saved_policy(self, name: str) -> SavedPolicy:
        document = self._connection.get(build_resource_path("policies", name), limit=1)
        return SavedPolicy(self._connection, document)

    def saved_policies(self) -> list[PolicyInfo]:
        items = self._connection.iter_items("/v1/policies", "policies")
        return list(map(PolicyInfo.model_validate, items))


def _to_space_spec(space: SpaceLike) -> object:
    if isinstance(space, Integral):
        return {"size": space}
    if isinstance(space, range):
        if space.step != 1:
            raise InvalidInput(f"a range must have step 1, got {space}: pass its values as labels")
        return {"size": len(space), "start": space.start}
    return space if isinstance(space, Mapping | SpaceSpec) else {"labels": space}
