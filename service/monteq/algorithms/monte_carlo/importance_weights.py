"""Products of importance ratios (5.3), as a float and a power of two to avoid overflow.

Scaling by powers of two is exact, so a weight within float64's range equals the plain product.
"""

import math

import numpy as np

from monteq.jit import compile_inline

type ScaledWeight = tuple[float, int]  # (x, k) represents x · 2^k

UNIT_WEIGHT: ScaledWeight = (1.0, 0)

_MIN_FACTOR, _MAX_FACTOR = 2.0**-300, 2.0**300


@compile_inline
def multiply_weight(weight: ScaledWeight, numerator: float, denominator: float) -> ScaledWeight:
    """Return weight · numerator / denominator."""
    factor, exponent = weight
    product = factor * (numerator / denominator)
    if _MIN_FACTOR < product < _MAX_FACTOR:
        return product, exponent
    if factor == 0 or numerator == 0:
        return 0.0, 0
    factor, factor_exponent = math.frexp(factor)
    numerator, numerator_exponent = math.frexp(numerator)
    denominator, denominator_exponent = math.frexp(denominator)
    exponent += factor_exponent + numerator_exponent - denominator_exponent
    return factor * (numerator / denominator), exponent


@compile_inline
def to_float(weight: ScaledWeight) -> float:
    """Return the weight as a float, which may underflow to 0 or overflow to infinity."""
    factor, exponent = weight
    # Unlike math.ldexp, np.ldexp does not raise on overflow when the JIT is disabled.
    return factor if exponent == 0 else np.ldexp(factor, max(-4000, min(exponent, 4000)))


@compile_inline
def align_exponents(first: ScaledWeight, second: ScaledWeight) -> tuple[float, float, int]:
    """Return both factors scaled to a common exponent, and that exponent."""
    if first[0] == 0 or (second[0] != 0 and second[1] > first[1]):
        return to_float((first[0], first[1] - second[1])), second[0], second[1]
    return first[0], to_float((second[0], second[1] - first[1])), first[1]
