"""The trail of `/step`: a client-held token with an episode's steps that are not yet stored.

Its dot-separated segments are a checksum, a header with any behavior state and, for each call,
base64-encoded MessagePack values, six per step. A call only appends; values are decoded once, when
they become a batch. The checksum is not a signature: it detects corruption and trails of other
learners. A forged trail is validated like any other batch.
"""

import os
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import xxhash

from monteq.errors import InvalidInput, TooLarge

MAX_LENGTH = 2**19
MAX_STEPS = 2**16 - 1
_HEADER = struct.Struct("<16sQH")  # run_id, stored_step_count, step_count
_STEP_FIELDS = (
    "states",
    "actions",
    "behavior_probabilities",
    "legal_actions",
    "rewards",
    "durations",
)
_ARRAY_HEADER = struct.Struct(">BI")
_ARRAY_32 = 0xDD  # MessagePack's "array 32" type byte, followed by the length
_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_behavior_state = msgspec.msgpack.Decoder(tuple[int | float, ...]).decode


@dataclass(slots=True)
class Trail:
    run_id: bytes
    stored_step_count: int = 0
    step_count: int = 0  # steps whose reward has been received
    encoded_segments: str = ""  # the segments of earlier calls, each preceded by a dot
    pending_bytes: bytes = b""  # the MessagePack values of the current call
    # A `fitted_q` learner's SegmentState, whose first number is the steps' policy id.
    behavior_state: Sequence[int | float] = ()

    @classmethod
    def create(cls) -> Self:
        return cls(os.urandom(16))

    @classmethod
    def decode(cls, text: str, learner_id: int) -> Self:
        checksum, _, payload = text.partition(".")
        header, dot, segments = payload.partition(".")
        if len(segments) > MAX_LENGTH or checksum != _compute_checksum(payload, learner_id):
            raise _build_invalid_trail_error()
        try:
            header_bytes = bytes.fromhex(header)
            run_id, stored_step_count, step_count = _HEADER.unpack_from(header_bytes)
            state_bytes = header_bytes[_HEADER.size :]
            behavior_state = _decode_behavior_state(state_bytes) if state_bytes else ()
        except ValueError, struct.error, msgspec.DecodeError:
            raise _build_invalid_trail_error() from None
        if step_count == MAX_STEPS or stored_step_count >= 2**63:
            raise _build_invalid_trail_error()
        return cls(run_id, stored_step_count, step_count, dot + segments, b"", behavior_state)

    def encode(self, learner_id: int) -> str:
        segments = f"{self.encoded_segments}.{urlsafe_b64encode(self.pending_bytes).decode()}"
        if len(segments) > MAX_LENGTH or self.step_count == MAX_STEPS:
            raise TooLarge(
                f"the trail exceeds {MAX_LENGTH:,} characters or {MAX_STEPS - 1:,} steps: "
                'end the episode with "truncated", or post it whole to /episodes'
            )
        header = _HEADER.pack(self.run_id, self.stored_step_count, self.step_count)
        if self.behavior_state:
            header += _encode_msgpack(tuple(self.behavior_state))
        payload = header.hex() + segments
        return f"{_compute_checksum(payload, learner_id)}.{payload}"

    @property
    def idempotency_key(self) -> str:
        """The key of these steps in the log, which is the same for a retried request."""
        return f"step-{self.run_id.hex()}-{self.stored_step_count}"

    @property
    def uniform_sample(self) -> float:
        """The next step's sample from [0, 1), which is the same for a retried request."""
        step_index = self.stored_step_count + self.step_count
        return (xxhash.xxh3_64_intdigest(self.run_id, step_index) >> 11) / 2**53

    def add_decision(self, state: Any, action: Any, probability: float, legal_actions: Any) -> None:
        decision = state, action, probability, legal_actions
        try:
            packed = _encode_msgpack(decision)
        except OverflowError:  # a measurement sent as an integer of over 64 bits
            packed = _encode_msgpack(_convert_large_integers(decision))
        self.pending_bytes += packed[1:]  # without the array header

    def add_outcome(self, reward: float, duration: float | None) -> None:
        self.pending_bytes += _encode_msgpack((reward, 1 if duration is None else duration))[1:]
        self.step_count += 1

    def create_continuation(self) -> Self:
        """Return an empty trail for the same run, to use once this trail's steps are stored."""
        return type(self)(self.run_id, self.stored_step_count + self.step_count)

    def to_episodes_body(self, *final_state: Any) -> bytes:
        """Build a request body for `/episodes`. With `final_state`, the episode is truncated."""
        field_count = len(_STEP_FIELDS)
        try:
            segments = map(urlsafe_b64decode, self.encoded_segments.split("."))
            array_header = _ARRAY_HEADER.pack(_ARRAY_32, field_count * self.step_count)
            values = msgspec.msgpack.decode(b"".join([array_header, *segments, self.pending_bytes]))
            episode = {
                field: values[index::field_count] for index, field in enumerate(_STEP_FIELDS)
            }
            episode["states"] += final_state
            if not any(episode["legal_actions"]):
                del episode["legal_actions"]
            if episode["durations"].count(1) == self.step_count:
                del episode["durations"]
            if self.behavior_state:
                episode["policy_ids"] = [self.behavior_state[0]] * self.step_count
            flags = {"truncated": bool(final_state), "continued": self.stored_step_count > 0}
            return msgspec.json.encode({"episodes": [episode | flags]})
        except msgspec.MsgspecError, TypeError, ValueError, RecursionError:
            raise _build_invalid_trail_error() from None


def _compute_checksum(text: str, learner_id: int) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(), learner_id)


def _convert_large_integers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_convert_large_integers, value))
    return float(value) if isinstance(value, int) and abs(value) >= 2**63 else value


def _build_invalid_trail_error() -> InvalidInput:
    detail = "is not a trail issued by this learner: send the last response's trail unchanged"
    return InvalidInput(detail, "/trail")
