"""The scalar and vectorized paths of `encode` must agree."""

import pytest

from monteq.core.spaces import UNKNOWN_INDEX, Labels, Product, Range

RANGE = Range(3, start=-1)
PAIRS = Product({"a": RANGE, "b": Labels(["x", "1"])})
INVALID_VALUES = ["0", "", None, 0.5, 2, -2, 10**400, float("nan"), float("inf"), [0], {}]


@pytest.mark.parametrize(
    ("space", "element", "index"),
    [
        *((RANGE, element, index) for element, index in [(-1, 0), (0.0, 1), (True, 2)]),
        *((RANGE, value, UNKNOWN_INDEX) for value in INVALID_VALUES),
        *((PAIRS, element, index) for element, index in [([-1, "x"], 0), ((1.0, "1"), 5)]),
        *((PAIRS, [value, "x"], UNKNOWN_INDEX) for value in INVALID_VALUES),
        *(
            (PAIRS, value, UNKNOWN_INDEX)
            for value in ([0, 1], [0, ["x"]], [0], [0, "x", 0], "0x", None)
        ),
    ],
    ids=lambda value: repr(value)[:20] if not hasattr(value, "size") else type(value).__name__,
)
def test_encode_gives_same_index_on_scalar_and_vectorized_paths(space, element, index):
    for count in 1, 100:
        assert space.encode([element] * count).tolist() == [index] * count
