"""Requests to one learner, with read-your-writes consistency."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from threading import Lock
from typing import Any

from monteq.client.connection import Connection, JsonObject, build_resource_path
from monteq.client.function_policy import FunctionPolicy
from monteq.client.tables import fetch_mdp
from monteq.core.mdp import Mdp
from monteq.errors import Conflict, InvalidInput, format_value
from monteq.schemas.batches import Receipt
from monteq.schemas.learners import LearnerInfo

WAIT_SECONDS = 60
# After this timeout, a read checks that the learner has not been replaced, and then waits again.
FIRST_WAIT_SECONDS = 0.5


class LearnerSession:
    """Shared by a `Learner` and its recorders. Tracks the last sequence number that they sent."""

    def __init__(self, connection: Connection, info: LearnerInfo, last_sequence: int = 0) -> None:
        self.connection, self.path = connection, build_resource_path("learners", info.name)
        self.cached_info, self.last_sent_sequence = info, last_sequence
        self.baseline: FunctionPolicy | None = None  # an external baseline
        self._lock = Lock()

    @cached_property
    def mdp(self) -> Mdp:
        return fetch_mdp(self.connection, self.cached_info.mdp)

    def refresh_info(self) -> LearnerInfo:
        last_sequence = self.last_sent_sequence
        info = LearnerInfo.model_validate(self.connection.get(self.path))
        # The learner was deleted and recreated, or the database was restored from a backup.
        if info.created_at != self.cached_info.created_at or info.accepted < last_sequence:
            self.last_sent_sequence = min(last_sequence, info.accepted)
            vars(self).pop("mdp", None)
        self.cached_info = info
        return info

    def check_enumerable(self, subject: str) -> None:
        if not self.mdp.is_enumerable:
            raise InvalidInput(
                f"{subject} lists every state, but {self.mdp.non_enumerable_reason}: query states "
                "with `act` (`include_q` adds the values), or export a saved policy and act on that"
            )

    def send_batch(self, route: str, body: bytes, key: str | None, **query: Any) -> Receipt:
        """Post a batch to `route`, which is `episodes` or `uploads`."""
        if key is not None and not (key.isascii() and key.isprintable() and key == key.strip()):
            raise InvalidInput(
                f"key must be printable ASCII with no surrounding spaces, got {format_value(key)}"
            )
        headers = {
            "Content-Type": f"application/{'json' if route == 'episodes' else 'octet-stream'}",
            "Idempotency-Key": key or uuid.uuid4().hex,
        }
        response = self.connection.request("POST", f"{self.path}/{route}", query, body, headers)
        receipt = Receipt.model_validate(self.connection.parse_json(response))
        with self._lock:
            self.last_sent_sequence = max(self.last_sent_sequence, receipt.sequence)
        return receipt

    def get_receipt(self, sequence: int) -> Receipt:
        return Receipt.model_validate(self.connection.get(f"{self.path}/batches/{sequence:d}"))

    def get(self, route: str, min_version: int | None = None) -> JsonObject:
        read = partial(self.connection.get, f"{self.path}/{route}")
        return self._read_at_version(read, min_version)

    def post(
        self, route: str, body: JsonObject, min_version: int | None = None, *, slow: bool = False
    ) -> JsonObject:
        read = partial(self.connection.post, f"{self.path}/{route}", body, slow=slow)
        return self._read_at_version(read, min_version)

    def get_table(self, route: str, min_version: int | None = None, **query: Any) -> JsonObject:
        read = partial(self.connection.get_table, f"{self.path}/{route}", **query)
        return self._read_at_version(read, min_version)

    def _read_at_version(
        self, read: Callable[..., JsonObject], min_version: int | None
    ) -> JsonObject:
        """Call `read` at `min_version`, which defaults to the last sequence number sent."""
        if min_version is None and self.last_sent_sequence:
            with suppress(Conflict):
                return read(min_version=self.last_sent_sequence, wait=FIRST_WAIT_SECONDS)
            self.refresh_info()
        version = self.last_sent_sequence if min_version is None else min_version
        return read(min_version=version, wait=WAIT_SECONDS) if version else read()
