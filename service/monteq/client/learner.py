"""The client-side handle of a learner: sends episodes and reads results."""

import random
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from monteq.client.array_batches import (
    ColumnLike,
    build_batch_from_arrays,
    convert_batch_to_episodes,
    to_list,
)
from monteq.client.connection import JsonObject, encode_json
from monteq.client.function_policy import FunctionPolicy
from monteq.client.policy import Policy
from monteq.client.policy_inputs import (
    PolicyLike,
    convert_policy,
    evaluate_on_log,
    get_provenance,
    select_compared_batches,
    to_function_policy,
)
from monteq.client.recorder import Recorder
from monteq.client.samplers import resolve_epsilon
from monteq.client.saved_policy import SavedPolicy, parse_actions
from monteq.client.session import LearnerSession
from monteq.client.tables import (
    ActionValues,
    Choices,
    Values,
    parse_elements,
    replace_nan,
    to_hashable,
    to_hashable_tuple,
)
from monteq.core.batch import Batch
from monteq.core.mdp import Mdp
from monteq.errors import MonteqError
from monteq.schemas.algorithms import ALGORITHMS, AlgorithmName
from monteq.schemas.batches import Receipt, UploadFormat
from monteq.schemas.comparisons import Comparison
from monteq.schemas.learners import LearnerInfo
from monteq.schemas.overviews import LogOverview
from monteq.schemas.reads import Actions, Evaluation, History, PolicyKind, Starts

if TYPE_CHECKING:
    import pyarrow as pa


class Learner:
    """Reads wait until all batches sent through this object are applied, unless `min_version=0`.

    Each method that sends a batch accepts `wait` (seconds to wait until it is applied), `tag`
    (stored in its receipt) and `key` (an idempotency key).
    """

    def __init__(self, session: LearnerSession) -> None:
        self.name = session.cached_info.name
        self._session, self._connection, self._path = session, session.connection, session.path

    def __repr__(self) -> str:
        return f"<Learner {self.name}: {self.algorithm} on {self.mdp_name}>"

    @property
    def algorithm(self) -> AlgorithmName:
        return self._session.cached_info.algorithm

    @property
    def mdp_name(self) -> str:
        return self._session.cached_info.mdp

    @property
    def mdp(self) -> Mdp:
        """The MDP's spaces and restrictions, without its transitions."""
        return self._session.mdp

    def info(self) -> LearnerInfo:
        """Fetch the learner's settings and current progress."""
        return self._session.refresh_info()

    def wait(self) -> LearnerInfo:
        """Wait until every batch accepted so far, from any client, is applied."""
        info = self.info()
        accepted = info.accepted
        while info.version < min(accepted, info.accepted):  # the timeout restarts at each version
            self.act([], min_version=info.version + 1)  # the cheapest read that waits
            info = self.info()
        return info

    def delete(self) -> None:
        self._connection.request("DELETE", self._path)

    def recorder(
        self,
        policy: PolicyLike | PolicyKind | None = None,
        *,
        epsilon: float | None = None,
        seed: int | None = None,
        batch_steps: int | None = None,
        tag: str | None = None,
    ) -> Recorder:
        """Create a recorder, which selects a simulator's actions and buffers its episodes.

        `policy` is a fixed policy or function, or the kind of the learner's current policy to
        follow, by default `behavior`.
        """
        source = (
            policy or "behavior"
            if policy is None or isinstance(policy, str | Policy)
            else to_function_policy(policy, self.mdp)
        )
        return Recorder(self._session, source, epsilon, seed, batch_steps, tag)

    def send(
        self,
        episodes: Iterable[Mapping[str, Any]],
        *,
        wait: float | None = None,
        tag: str | None = None,
        key: str | None = None,
    ) -> Receipt:
        """Send episodes in the JSON API's format, as one batch."""
        episodes = list(episodes)
        body = encode_json({"episodes": episodes})
        if b"NaN" in body and not self.mdp.is_enumerable:
            episodes = [{**item, "states": replace_nan(item.get("states"))} for item in episodes]
            body = encode_json({"episodes": episodes})
        return self._session.send_batch("episodes", body, key, wait=wait, tag=tag)

    def send_arrays(
        self,
        *,
        lengths: ColumnLike,
        states: ColumnLike,
        actions: ColumnLike | None = None,
        rewards: ColumnLike,
        behavior_probabilities: ColumnLike | None = None,
        durations: ColumnLike | None = None,
        legal_actions: ColumnLike | None = None,
        truncated: ColumnLike | None = None,
        final_states: ColumnLike | None = None,
        continued: ColumnLike | None = None,
        policy_ids: ColumnLike | None = None,
        wait: float | None = None,
        tag: str | None = None,
        key: str | None = None,
    ) -> Receipt:
        """Send concatenated episodes as one batch. With pyarrow, this is the fastest method.

        `lengths`, `truncated`, `final_states` and `continued` have one entry per episode, the
        others one per step. A product space takes one column per dimension. `final_states` is read
        only for truncated episodes. `legal_actions` is lists of actions or a boolean mask.
        NaN or None in a continuous dimension is a missing value.
        """
        batch = build_batch_from_arrays(
            self.mdp,
            lengths=lengths,
            states=states,
            actions=actions,
            rewards=rewards,
            behavior_probabilities=behavior_probabilities,
            legal_actions=legal_actions,
            truncated=truncated,
            final_states=final_states,
            continued=continued,
            durations=durations,
            policy_ids=policy_ids,
        )
        return self.send_batch(batch, wait=wait, tag=tag, key=key)

    def send_batch(
        self,
        batch: Batch,
        *,
        wait: float | None = None,
        tag: str | None = None,
        key: str | None = None,
    ) -> Receipt:
        """Send a batch of state and action indices, as Arrow or, without pyarrow, as JSON."""
        if find_spec("pyarrow") is None:
            episodes = convert_batch_to_episodes(batch, self.mdp)
            return self.send(episodes, wait=wait, tag=tag, key=key)
        from monteq.formats.batch_to_table import serialize_batch

        return self.upload(serialize_batch(batch, self.mdp), "arrow", wait=wait, tag=tag, key=key)

    def upload(
        self,
        data: bytes,
        format: UploadFormat,
        *,
        ended: bool = False,
        unordered: bool = False,
        wait: float | None = None,
        tag: str | None = None,
        key: str | None = None,
    ) -> Receipt:
        """Send a file's bytes as one batch. `ended` marks unflagged episodes as terminated.

        `unordered` says that the rows are not ordered in time, and so are no evidence of drift.
        """
        query = {"format": format, "ended": ended or None, "wait": wait, "tag": tag}
        query["unordered"] = unordered or None
        return self._session.send_batch("uploads", data, key, **query)

    def receipt(self, sequence: int) -> Receipt:
        return self._session.get_receipt(sequence)

    def receipts(self, *, newest_first: bool = False) -> Iterator[Receipt]:
        order = "desc" if newest_first else None
        previous_sequence = None
        for item in self._connection.iter_items(f"{self._path}/batches", "batches", order=order):
            # A new batch shifts the page offsets, so the next page may repeat receipts.
            if not (newest_first and previous_sequence and item["sequence"] >= previous_sequence):
                previous_sequence = item["sequence"]
                yield Receipt.model_validate(item)

    def log(self) -> LogOverview:
        """Summarize the log: its reward ranges, and its outlying and failed batches."""
        return LogOverview.model_validate(self._connection.get(f"{self._path}/log"))

    def episodes(self, sequence: int) -> pa.Table:
        """Fetch a stored batch as an Arrow table with one row per step. Requires pyarrow."""
        if find_spec("pyarrow") is None:
            raise MonteqError("Learner.episodes() requires pyarrow: run `pip install pyarrow`")
        import pyarrow as pa

        response = self._connection.request("GET", f"{self._path}/batches/{sequence:d}/episodes")
        return pa.ipc.open_stream(response.content).read_all()

    def retry(self, sequence: int) -> Receipt:
        """Retry the batch that caused this learner to be set aside (quarantined)."""
        return self._post_batch_action("retry", sequence)

    def skip(self, sequence: int) -> Receipt:
        """Mark the batch that caused this learner to be set aside as failed, and resume."""
        return self._post_batch_action("skip", sequence)

    def _post_batch_action(self, route: str, sequence: int) -> Receipt:
        response = self._connection.request("POST", f"{self._path}/batches/{sequence:d}/{route}")
        return Receipt.model_validate(self._connection.parse_json(response))

    def prune(self, through: int | None = None) -> LearnerInfo:
        """Permanently delete the episodes of applied batches. Tables and receipts remain."""
        document = self._connection.post(f"{self._path}/prune", {"through": through})
        return LearnerInfo.model_validate(document)

    def policy(
        self,
        kind: PolicyKind = "greedy",
        *,
        epsilon: float | None = None,
        min_version: int | None = None,
    ) -> Policy:
        """Fetch a policy: `greedy` is for deployment, and `behavior` for exploration."""
        table = self._get_table("policy", min_version, kind=kind, epsilon=epsilon)
        return Policy._from_document(table, self.mdp)

    def values(self, *, min_version: int | None = None) -> Values:
        return Values._from_document(self._get_table("values", min_version), self.mdp)

    def q(self, *, min_version: int | None = None) -> ActionValues:
        return ActionValues._from_document(self._get_table("q", min_version), self.mdp)

    def choices(self, *, min_version: int | None = None) -> Choices:
        """Fetch each state's greedy action, and whether it is significantly the best."""
        return Choices._from_document(self._get_table("choices", min_version), self.mdp)

    def _get_table(self, route: str, min_version: int | None, **query: Any) -> JsonObject:
        self._session.check_enumerable(f"`{route}`")
        return self._session.get_table(route, min_version, **query)

    def evaluation(self, *, min_version: int | None = None) -> Evaluation:
        return Evaluation.model_validate(self._session.get("evaluation", min_version))

    def compare(
        self,
        candidates: Mapping[str, PolicyLike | Mapping[str, Any]] | None = None,
        *,
        min_version: int | None = None,
    ) -> Comparison:
        """Evaluate policies on this learner's log. The default is `{"learned": True}`."""
        candidates, policy_inputs, functions = candidates or {}, {}, {}
        for name, policy in candidates.items():
            converted = (
                dict(policy) if isinstance(policy, Mapping) else convert_policy(policy, self.mdp)
            )
            if isinstance(converted, FunctionPolicy):
                functions[name], converted = converted, get_provenance(policy)
            policy_inputs[name] = converted
        if functions:
            for name, fields in self._convert_functions(functions, min_version).items():
                policy_inputs[name] |= fields
        document = self._session.post(
            "compare", {"candidates": policy_inputs}, min_version, slow=True
        )
        return Comparison.model_validate(document)

    def _convert_functions(
        self, functions: Mapping[str, FunctionPolicy], min_version: int | None
    ) -> dict[str, JsonObject]:
        """Convert all at one version, as the service requires even while batches arrive."""
        if min_version:
            self.act([], min_version=min_version)
        info = self.wait()
        if ALGORITHMS[self.algorithm].tabular:
            open_states = self.policy().states if self.mdp.open else []
            return {name: function.tabulate(open_states) for name, function in functions.items()}
        receipts = self.receipts(newest_first=True)
        sequences = select_compared_batches(receipts, info.pruned_through, info.version)
        results = evaluate_on_log(functions, self.mdp, sequences, self._fetch_columns)
        return {
            name: {"logged_states": columns | {"through": info.version}}
            for name, columns in results.items()
        }

    def _fetch_columns(self, sequence: int, names: list[str]) -> list[list[Any]]:
        if find_spec("pyarrow"):
            return [column.to_pylist() for column in self.episodes(sequence).select(names).columns]
        path = f"{self._path}/batches/{sequence:d}/episodes"
        columns = self._connection.get(path, format="json")
        return [columns[name] for name in names]

    def history(self, *, min_version: int | None = None) -> History:
        return History.model_validate(self._session.get("history", min_version))

    def act(
        self,
        states: ColumnLike,
        kind: PolicyKind = "greedy",
        *,
        epsilon: float | None = None,
        legal_actions: ColumnLike | None = None,
        seed: int | None = None,
        include_q: bool = False,
        min_version: int | None = None,
    ) -> Actions:
        """Request an action for each state. `include_q` adds each state's action values as `q`."""
        body = {
            "states": replace_nan(states),
            "kind": kind,
            "epsilon": epsilon,
            "legal_actions": legal_actions,
            "seed": seed,
            "include_q": include_q or None,
        }
        if self._session.baseline is None:
            return parse_actions(self._session.post("act", body, min_version))
        # While it follows an external baseline, the service has no greedy action in any state.
        greedy_body = body | {"kind": "greedy", "epsilon": None}
        result = parse_actions(self._session.post("act", greedy_body, min_version))
        if None not in result.actions:
            if kind == "greedy" and epsilon is None:
                return result
            return parse_actions(self._session.post("act", body, result.version))
        rng, epsilon = random.Random(seed), resolve_epsilon(self._session, kind, epsilon)
        for index, state in enumerate(to_list(states)):
            legal = None if legal_actions is None else to_hashable_tuple(legal_actions[index])
            outcome = self._session.baseline.sample(to_hashable(state), legal, epsilon, rng)
            result.actions[index], result.probabilities[index] = outcome
        return result

    def starts(
        self,
        count: int,
        *,
        states: ColumnLike | None = None,
        seed: int | None = None,
        min_version: int | None = None,
    ) -> Starts:
        """Sample state-action pairs for exploring starts."""
        body = {"count": count, "states": states, "seed": seed}
        document = self._session.post("starts", body, min_version)
        return Starts(
            version=document["version"],
            states=parse_elements(document["states"]),
            actions=parse_elements(document["actions"]),
        )

    def save_policy(self, name: str) -> SavedPolicy:
        """Save an immutable copy of the greedy policy and its values under `name`."""
        if self._session.last_sent_sequence:
            self.act([])  # waits until the sent batches are applied
        # min_version makes the request idempotent: a retry finds the policy already saved.
        body = {"name": name, "learner": self.name, "min_version": self.info().version}
        document = self._connection.post("/v1/policies", body)
        return SavedPolicy(self._connection, document)
