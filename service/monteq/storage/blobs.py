"""Blob layout: a format version, a checksum that covers it and the rest, and an LZ4 block.

The block is a MessagePack map of arrays encoded by `array_codec.py`, with strings under "labels".
"""

from collections.abc import Mapping
from typing import Any

import lz4.block
import msgspec
import numpy as np
import xxhash

from monteq.algorithms.history import HistoryPoint
from monteq.algorithms.undo_log import Delta, Patch
from monteq.core.batch import Batch, compute_offsets
from monteq.errors import MonteqError, Unavailable
from monteq.storage.array_codec import pack_array, unpack_array

FORMAT_VERSION = 1
# The stored key of each `Batch` field. Released databases hold these strings: never change one.
_BATCH_KEYS = {
    "offsets": "lengths",
    "states": "states",
    "actions": "actions",
    "rewards": "rewards",
    "finals": "finals",
    "probabilities": "probabilities",
    "legal_offsets": "legal_counts",
    "legal_actions": "legal_actions",
    "labels": "labels",
    "durations": "durations",
    "continued": "continued",
    "policy_ids": "policy_ids",
}
_OFFSET_FIELDS = "offsets", "legal_offsets"  # stored as differences, which pack into fewer bits
_MEASUREMENT_KEY_PREFIX = "measurements."
_UNORDERED_KEY = "unordered"  # present only if `Batch.is_unordered`


class DamagedBlob(MonteqError):
    """Stored bytes fail their checksum."""


def pack_fields(fields: Mapping[str, Any]) -> bytes:
    entries = {
        name: value if name == "labels" else pack_array(value) for name, value in fields.items()
    }
    block: bytes = lz4.block.compress(msgspec.msgpack.encode(entries), "fast", acceleration=16)
    # Unlike +, join releases the GIL while it copies a large block.
    return b"".join([bytes([FORMAT_VERSION]), _compute_checksum(FORMAT_VERSION, block), block])


def _compute_checksum(format_version: int, block: bytes | memoryview) -> bytes:
    """Hash `block` with seed `format_version` − 1. Every later format must do the same."""
    return xxhash.xxh3_64_digest(block, seed=format_version - 1)


def decompress_blob(blob: bytes) -> bytes:
    """Verify and decompress `blob`. Digests use the result, as LZ4's output may vary by release."""
    checksum, block = blob[1:9], memoryview(blob)[9:]
    if not blob or not blob[0] or checksum != _compute_checksum(blob[0], block):
        raise DamagedBlob("the stored data is damaged: it fails its checksum")
    if blob[0] > FORMAT_VERSION:
        raise Unavailable(f"a newer Monteq stored this data (format {blob[0]}): upgrade")
    return bytes(lz4.block.decompress(block))


def get_decompressed_size(blob: bytes) -> int:
    """Read the size from the LZ4 block's header, without verifying the checksum."""
    return int.from_bytes(blob[9:13], "little")


def unpack_fields(blob: bytes) -> dict[str, Any]:
    entries = msgspec.msgpack.decode(decompress_blob(blob))
    return {
        name: value if name == "labels" else unpack_array(*value) for name, value in entries.items()
    }


def pack_batch(batch: Batch) -> bytes:
    """Serialize `batch`, omitting empty fields."""
    entries = {
        key: value[1:] - value[:-1] if name in _OFFSET_FIELDS else value
        for name, key in _BATCH_KEYS.items()
        if len(value := getattr(batch, name))
    }
    for name, values in batch.measurements.items():
        entries[_MEASUREMENT_KEY_PREFIX + _BATCH_KEYS[name]] = values
    if batch.is_unordered:
        entries[_UNORDERED_KEY] = np.ones(1, bool)
    return pack_fields(entries)


def unpack_batch(blob: bytes) -> Batch:
    entries = unpack_fields(blob)
    fields: dict[str, Any] = {"measurements": {}, "is_unordered": _UNORDERED_KEY in entries}
    for name, key in _BATCH_KEYS.items():
        if key in entries:
            fields[name] = compute_offsets(entries[key]) if name in _OFFSET_FIELDS else entries[key]
        if _MEASUREMENT_KEY_PREFIX + key in entries:
            fields["measurements"][name] = entries[_MEASUREMENT_KEY_PREFIX + key]
    return Batch(**fields)


def pack_delta(delta: Delta) -> bytes:
    fields: dict[str, Any] = {"labels": delta.labels, "points": np.array(delta.points, float)}
    for name, patch in delta.patches.items():
        fields[f"{name}.ids"], fields[f"{name}.rows"] = patch
    return pack_fields(fields)


def unpack_delta(blob: bytes) -> Delta:
    fields = unpack_fields(blob)
    names = [key.removesuffix(".ids") for key in fields if key.endswith(".ids")]
    patches = {name: Patch(fields[f"{name}.ids"], fields[f"{name}.rows"]) for name in names}
    return Delta(
        fields["labels"], patches, [HistoryPoint(*row) for row in fields["points"].tolist()]
    )
