"""Functions of tiles that kernels share."""

import math

import numpy as np

from treadle.backends.cpu.kernels.language import Tile, inline
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    as_float,
    fma,
    maximum,
    minimum,
    row_max,
    row_sum,
    sqrt,
)
from treadle.backends.cpu.layouts import SHORT_LIMIT

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # stands in for minus infinity
TINY = 1e-30  # stands in for a divisor of zero
# Adding this rounds a small float to a whole number, and leaves that in the low bits.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# The Taylor series of 2 ** x, good to 2e-7 for x within a half of zero.
_C1, _C2, _C3, _C4, _C5, _C6 = (math.log(2) ** n / math.factorial(n) for n in range(1, 7))
# A shorter polynomial, through 2 ** x at Chebyshev's nodes, which is good to 4e-6.
_NODES = np.cos((np.arange(5) + 0.5) * np.pi / 5) / 2
_S4, _S3, _S2, _S1, _S0 = np.polyfit(_NODES, 2**_NODES, 4).round(9).tolist()
# By Abramowitz and Stegun's 7.1.28, erfc(x) is this polynomial to the power of -16, within 3e-7.
_ERFC = 1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638
# The same for the tail of the normal distribution, which is erfc(x / sqrt(2)) / 2.
_T0, _T1, _T2, _T3, _T4, _T5, _T6 = (c * 2 ** (1 / 16 - n / 2) for n, c in enumerate(_ERFC))


@inline
def scale_and_round(x: Tile, factor: Tile) -> Tile:
    return as_bits(fma(x, factor, ROUNDER)) - ROUNDER_BITS


@inline
def short_pairs(low: Tile, high: Tile, factor: Tile) -> Tile:
    """Two tiles scaled and rounded to int16, as the halves of words."""
    return as_bits(fma(low, factor, ROUNDER)) & 0xFFFF | as_bits(fma(high, factor, ROUNDER)) << 16


@inline
def magnitudes(x: Tile) -> Tile:
    """Absolute values as integers, whose order is the same and whose maximum keeps a NaN."""
    return as_bits(x) & 0x7FFFFFFF


@inline
def peak_scale(x: Tile, limit: int) -> Tile:
    """The scale under which the largest magnitude is the limit."""
    return maximum(TINY, as_float(row_max(magnitudes(x))) * (1 / limit))


@inline
def round_by_peak(x: Tile, limit: int) -> tuple[Tile, Tile]:
    """Codes whose largest magnitude is the limit, and their scale."""
    scale = peak_scale(x, limit)
    return scale_and_round(x, 1.0 / scale), scale


@inline
def length(x: Tile) -> Tile:
    return maximum(TINY, sqrt(row_sum(x * x)))


@inline
def round_by_length(x: Tile) -> tuple[Tile, Tile]:
    """Codes for int16 and their scale. Their length bounds any dot product with them."""
    scale = length(x) * (1 / SHORT_LIMIT)
    return scale_and_round(x, 1.0 / scale), scale


@inline
def _split(x: Tile) -> tuple[Tile, Tile]:
    """The nearest whole number from -80 up, in the place of a float's exponent, and the rest."""
    bounded = maximum(-80.0, x)
    shifted = bounded + ROUNDER
    return as_bits(shifted) << 23, bounded - (shifted - ROUNDER)


@inline
def exp2(x: Tile) -> Tile:
    """2 ** x for x up to 100. It stops at 2 ** -80, as subnormal numbers would be slow."""
    exponent, rest = _split(x)
    series = fma(fma(fma(fma(fma(rest, _C6, _C5), rest, _C4), rest, _C3), rest, _C2), rest, _C1)
    return as_float(as_bits(fma(series, rest, 1.0)) + exponent)


@inline
def short_exp2(x: Tile) -> Tile:
    """The same, only as exactly as is of use for a result that is rounded to int16."""
    exponent, rest = _split(x)
    series = fma(fma(fma(fma(rest, _S4, _S3), rest, _S2), rest, _S1), rest, _S0)
    return as_float(as_bits(series) + exponent)


@inline
def exp(x: Tile) -> Tile:
    """e ** x, which stops at exp(69), short of infinity."""
    return exp2(minimum(69.0, x) * LOG2_E)


@inline
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (exp2(maximum(-60.0, x) * -LOG2_E) + 1.0)


@inline
def silu(x: Tile) -> Tile:
    return x / (exp2(maximum(x, -60.0) * -LOG2_E) + 1.0)


@inline
def exact_gelu(x: Tile) -> Tile:
    """max(x, 0), less |x| times the normal distribution's tail beyond |x|."""
    a = minimum(8.0, as_float(magnitudes(x)))
    root = fma(fma(fma(fma(fma(fma(a, _T6, _T5), a, _T4), a, _T3), a, _T2), a, _T1), a, _T0)
    for _ in range(4):
        root = root * root
    return maximum(0.0, x) - a / root


@inline
def tanh(x: Tile) -> Tile:
    return sigmoid(x + x) * 2.0 - 1.0


@inline
def softplus(x: Tile) -> Tile:
    """max(x, 0) + log(1 + z) for z = exp(-|x|), by the series of 2 atanh(z / (2 + z))."""
    z = exp2(as_float(magnitudes(x)) * -LOG2_E)
    u = z / (z + 2.0)
    series = u * 0.0
    for power in range(13, 0, -2):
        series = fma(series, u * u, 2 / power)
    return fma(series, u, maximum(0.0, x))
