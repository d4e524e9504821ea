"""A compiled parser from JSON arrays of short numbers to numpy.

Such arrays are nearly all of a batch, and a Python object per number would cost four times as much
as parsing. The input must be valid JSON, which msgspec has already checked.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monteq.core.arrays import Floats, Ints
from monteq.jit import compile_function

NULL_LENGTH = -1  # the length reported for a null

# Up to 15 digits, mantissa and power of ten are exact floats, so the quotient rounds correctly.
_MAX_DIGITS = 15
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DIGITS + 1)])
_OPEN, _CLOSE, _COMMA, _SPACE, _MINUS, _POINT, _ZERO, _NINE = b"[], -.09"
_TRUE, _FALSE, _NULL = b"tfn"


class NumberArrays(NamedTuple):
    lengths: Ints
    numbers: Floats  # concatenated
    all_integers: bool  # no number has a decimal point


def read_numbers(
    text: bytes, array_count: int, rank: int, *, allow_booleans: bool
) -> NumberArrays | None:
    """Parse `array_count` comma-separated arrays or nulls.

    If `rank` > 0, each item is an array of `rank` numbers. With `allow_booleans`, true is 1 and
    false is 0. Return None for any other input, including exponents and over 15 digits.
    """
    characters = np.frombuffer(text, np.uint8)
    result = NumberArrays(*_scan_numbers(characters, array_count, rank, allow_booleans))
    return result if len(result.lengths) == array_count else None


@compile_function
def _scan_numbers(
    text: NDArray[np.uint8], array_count: int, rank: int, allow_booleans: bool
) -> tuple[Ints, Floats, bool]:
    lengths, numbers = np.empty(array_count, np.int64), np.empty(len(text) // 2)
    offset = depth = array_index = number_count = array_start = item_start = 0
    all_integers = True
    while offset < len(text):
        char = int(text[offset])
        offset += 1
        if char == _COMMA or char <= _SPACE:
            continue
        expects_number = depth == (2 if rank else 1)
        if expects_number and (_ZERO <= char <= _NINE or char == _MINUS):
            digit_count, point_index, mantissa = 0, -1, 0
            offset -= char != _MINUS
            while _ZERO <= text[offset] <= _NINE or text[offset] == _POINT:  # a "]" always follows
                if text[offset] == _POINT:
                    point_index = digit_count
                else:
                    # Without int(), uncompiled code (NUMBA_DISABLE_JIT=1) would overflow in uint8.
                    mantissa = 10 * mantissa + (int(text[offset]) - _ZERO)
                    digit_count += 1
                offset += 1
            if digit_count > _MAX_DIGITS:
                break
            numbers[number_count] = -mantissa if char == _MINUS else mantissa
            if point_index >= 0:
                numbers[number_count] /= _POWERS_OF_TEN[digit_count - point_index]
                all_integers = False
            number_count += 1
        elif expects_number and allow_booleans and char in (_TRUE, _FALSE):
            numbers[number_count] = char == _TRUE
            number_count, offset = number_count + 1, offset + (3 if char == _TRUE else 4)
        elif char == _OPEN and not expects_number:
            depth, item_start = depth + 1, number_count
        elif char == _CLOSE and depth == 2 and number_count - item_start == rank:
            depth = 1
        elif char == _CLOSE and depth == 1:
            lengths[array_index] = (number_count - array_start) // max(rank, 1)
            depth, array_index, array_start = 0, array_index + 1, number_count
        elif char == _NULL and depth == 0:
            lengths[array_index] = NULL_LENGTH
            array_index, offset = array_index + 1, offset + 3
        else:
            break
    return lengths[:array_index], numbers[:number_count], all_integers
