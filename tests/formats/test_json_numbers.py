"""The compiled number parser either matches Python's parser or returns None."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from monteq.formats.json_numbers import NULL_LENGTH, read_numbers

SHORT_NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,6})(\.[0-9]{1,8})?", fullmatch=True)
WHITESPACE = st.sampled_from(["", " ", "\r\n\t"])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e20, 1e20) | st.text("1[n", max_size=2),
    lambda inner: st.lists(inner, max_size=3),
)


@given(st.lists(st.none() | st.lists(SHORT_NUMBERS), min_size=1), WHITESPACE)
@example([["0.1", "0.00000000000001", "999999999999999", "-123456.789012345"]], "")
def test_short_numbers_match_python_floats(arrays, space):
    texts = [
        "null" if array is None else f"[{space}{f'{space},'.join(array)}{space}]"
        for array in arrays
    ]
    result = read_numbers(",".join(texts).encode(), len(arrays), rank=0, allow_booleans=False)
    assert result.lengths.tolist() == [
        NULL_LENGTH if array is None else len(array) for array in arrays
    ]
    assert result.numbers.tolist() == [float(number) for array in arrays for number in array or ()]


@given(st.lists(ANY_JSON, min_size=1, max_size=3), st.integers(0, 2), st.booleans())
@example([[[14, 3], [2, True]], None, []], 2, True)
def test_parsed_arrays_have_requested_shape_and_input_values(arrays, rank, allow_booleans):
    if result := read_numbers(
        json.dumps(arrays)[1:-1].encode(), len(arrays), rank, allow_booleans=allow_booleans
    ):
        items = [item for array in arrays for item in ([] if array is None else array)]
        assert not rank or {len(item) for item in items} <= {rank}
        numbers = [number for item in items for number in item] if rank else items
        assert result.numbers.tolist() == numbers
        assert allow_booleans or bool not in map(type, numbers)
        assert result.lengths.tolist() == [
            NULL_LENGTH if array is None else len(array) for array in arrays
        ]


@pytest.mark.parametrize(
    ("text", "rank"),
    [
        ("[1e2]", 0),
        ("[0.1234567890123456]", 0),
        ("[true]", 0),
        ("[null]", 0),
        ("[[1]]", 0),
        ("[1]", 1),
        ("[[1,2],[3]]", 2),
        ("[[1,2,3],[4]]", 2),
        ("7", 0),
    ],
)
def test_unsupported_input_returns_none(text, rank):
    assert read_numbers(text.encode(), 1, rank, allow_booleans=False) is None


def test_results_are_identical_with_jit_disabled():
    # Each mantissa overflows uint8, the dtype of the text.
    text = b"[256, -1000, 0.375, 999999999999999, -123456.789012345, true, false], null, []"
    script = f"""
from monteq.formats.json_numbers import read_numbers
result = read_numbers({text!r}, 3, rank=0, allow_booleans=True)
print([result.lengths.tolist(), result.numbers.tolist()])
"""
    output = subprocess.check_output(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", script],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
    )
    compiled = read_numbers(text, 3, rank=0, allow_booleans=True)
    expected = [[7, NULL_LENGTH, 0], json.loads(b"[%b]" % text)[0]]
    assert json.loads(output) == [compiled.lengths.tolist(), compiled.numbers.tolist()] == expected
