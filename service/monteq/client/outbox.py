"""A recorder's send queue. Each episode is stored exactly once, or an error is raised."""

import uuid
from typing import Any

import msgspec
import numpy as np

from monteq.client.connection import JsonObject
from monteq.client.session import LearnerSession
from monteq.errors import InvalidInput, MonteqError, TooLarge

# How long to wait for a batch to be applied or to fail. After that, the next send polls it.
APPLY_WAIT_SECONDS = 10


class Outbox:
    """Encodes with msgspec, which is faster but writes NaN as null: episodes are validated."""

    def __init__(self, session: LearnerSession, tag: str | None) -> None:
        self._session, self._tag = session, tag
        # An unacknowledged batch is resent unchanged, with the same idempotency key.
        self.unsent_batches: list[tuple[list[JsonObject], str]] = []
        self._unapplied_sequences: list[int] = []

    def send(self, episodes: list[JsonObject]) -> None:
        """Send `episodes` as one batch, after any batches left unsent by an earlier error.

        A rejected batch is bisected, so that only its invalid episodes are dropped. The first
        rejection is raised after the other episodes are stored.
        """
        if episodes:
            self.unsent_batches.append((episodes, uuid.uuid4().hex))
        first_rejection = None
        while self.unsent_batches:
            batch, key = self.unsent_batches[0]
            try:
                wait = None if self._unapplied_sequences else APPLY_WAIT_SECONDS
                body = msgspec.json.encode({"episodes": batch}, enc_hook=_to_json_value)
                receipt = self._session.send_batch("episodes", body, key, wait=wait, tag=self._tag)
            except (InvalidInput, TooLarge) as error:
                if middle := len(batch) // 2:
                    halves = batch[:middle], batch[middle:]
                    self.unsent_batches[:1] = [(half, uuid.uuid4().hex) for half in halves]
                else:
                    del self.unsent_batches[0]
                    first_rejection = first_rejection or error
            else:
                del self.unsent_batches[0]
                if receipt.status != "applied":
                    self._unapplied_sequences.append(receipt.sequence)
        if first_rejection:
            raise first_rejection
        self._raise_failures()

    def _raise_failures(self) -> None:
        while self._unapplied_sequences:
            receipt = self._session.get_receipt(self._unapplied_sequences[0])
            if receipt.status == "accepted" and receipt.reason is None:
                return
            del self._unapplied_sequences[0]
            if receipt.reason is not None:  # the batch failed, or the learner is quarantined
                raise MonteqError(
                    f"learner {receipt.learner} failed to apply batch {receipt.sequence}: "
                    f"{receipt.reason}"
                )


def _to_json_value(value: Any) -> object:
    """Convert a value that msgspec cannot encode, such as a NumPy scalar or a str subclass."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return str.__str__(value) if isinstance(value, str) else float(value)
