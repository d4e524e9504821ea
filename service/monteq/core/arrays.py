"""Array type aliases and conversions."""

import math
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.signedinteger[Any]]
type Bools = NDArray[np.bool_]

UNKNOWN_INDEX = -1  # the index of a value that is not an element of its space


def to_floats(numbers: Sequence[Any]) -> Floats:
    """Convert `numbers` to an array. `struct` is faster than numpy and rejects strings like "3"."""
    return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))


def coerce_to_floats(values: Sequence[Any]) -> Floats:
    """Convert `values` to an array, with NaN for None and infinity for other non-numbers."""
    with suppress(struct.error, OverflowError):
        return to_floats(values)
    with suppress(struct.error, OverflowError):
        return to_floats([math.nan if value is None else value for value in values])
    return to_floats(list(map(coerce_to_float, values)))


def coerce_to_float(value: Any) -> float:
    try:
        return math.ldexp(value, 0)  # float() would parse a string
    except TypeError, OverflowError:
        return math.nan if value is None else math.inf


def ensure_c_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return a contiguous, aligned, writable array, so that Numba compiles one specialization."""
    return array if array.flags.carray else array.copy()
