"""Encodes an array as a MessagePack list: `[dtype, shape, bytes]`, bit-packed if it is long.

A long integer array appends `minimum, bit_width`. Its bytes are 64-bit words that hold each
value − minimum in `bit_width` bits: the first values fill the lowest bits of every word, the next
values the bits above, and so on. A long float array with few distinct values is dictionary-encoded:
it also appends those values, and its words hold indices into them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Floats, ensure_c_array
from monteq.jit import compile_function, compile_kernel

_MIN_BIT_PACKED_LENGTH = 2048  # for shorter arrays, the call overhead outweighs the saving

type PackedWords = NDArray[np.uint64]


def pack_array(array: NDArray[Any]) -> list[Any]:
    header = [array.dtype.str, array.shape]
    if array.ndim == 1 and len(array) >= _MIN_BIT_PACKED_LENGTH:
        if array.dtype.kind == "i":
            words, minimum, bit_width = _pack_bits(ensure_c_array(array))
            return [*header, words.data, minimum, bit_width]
        if array.dtype == np.float64:
            # Rewards and probabilities usually have few distinct values.
            codes, values = _encode_dictionary(ensure_c_array(array).view(np.uint64))
            if len(values):
                words, minimum, bit_width = _pack_bits(codes)
                return [*header, words.data, minimum, bit_width, values.tobytes()]
        return [*header, np.ascontiguousarray(array).data]  # a copy would hold the GIL
    return [*header, array.tobytes()]


def unpack_array(
    dtype: str,
    shape: list[int],
    data: bytes,
    minimum: int = 0,
    bit_width: int = 0,
    dictionary: bytes = b"",
) -> NDArray[Any]:
    if not bit_width:
        # Copy, because Numba would compile a second specialization for read-only arrays.
        return np.ndarray(shape, dtype, bytearray(data))
    integers = np.empty(shape, np.uint8 if dictionary else dtype)
    _unpack_bits(np.frombuffer(data, np.uint64), minimum, bit_width, integers)
    return _decode_dictionary(integers, np.frombuffer(dictionary)) if dictionary else integers


@compile_function
def _pack_bits(integers: NDArray[Any]) -> tuple[PackedWords, int, int]:
    minimum = maximum = integers[0]
    for index in range(len(integers)):
        minimum, maximum = min(minimum, integers[index]), max(maximum, integers[index])
    # Numba widens integer arithmetic to 64 bits. The casts do the same under NUMBA_DISABLE_JIT.
    offset, bit_width = np.int64(minimum), 1
    while (np.int64(maximum) - offset) >> bit_width:
        bit_width += 1
    words = np.zeros(-(-len(integers) // (64 // bit_width)), np.uint64)
    for layer in range(64 // bit_width):
        chunk = integers[layer * len(words) : (layer + 1) * len(words)]
        for index in range(len(chunk)):
            words[index] |= np.uint64(np.int64(chunk[index]) - offset) << np.uint64(
                layer * bit_width
            )
    return words, int(offset), bit_width


@compile_kernel
def _unpack_bits(words: PackedWords, minimum: int, bit_width: int, integers: NDArray[Any]) -> None:
    for layer in range(64 // bit_width):
        chunk = integers[layer * len(words) : (layer + 1) * len(words)]
        for index in range(len(chunk)):
            chunk[index] = minimum + (
                np.int64(words[index]) >> layer * bit_width & (1 << bit_width) - 1
            )


@compile_function
def _encode_dictionary(bits: NDArray[np.uint64]) -> tuple[NDArray[np.uint8], NDArray[np.uint64]]:
    """Return a code for each value and the dictionary, which is empty above 255 entries."""
    codes, values = np.empty(len(bits), np.uint8), np.empty(256, np.uint64)
    slots, entry_count = np.full(4096, 255, np.uint8), 0
    for index, value in enumerate(bits):
        slot = (value * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(52)
        while slots[slot] != 255 and values[slots[slot]] != value:
            slot = (slot + np.uint64(1)) & np.uint64(4095)
        if slots[slot] == 255:
            if entry_count == 255:
                return codes, values[:0]
            slots[slot], values[entry_count] = entry_count, value
            entry_count += 1
        codes[index] = slots[slot]
    return codes, values[:entry_count]


@compile_function
def _decode_dictionary(codes: NDArray[np.uint8], values: Floats) -> Floats:
    decoded = np.empty(len(codes))
    for index, code in enumerate(codes):
        decoded[index] = values[code]
    return decoded
