"""ggml's rarer block types. The `gguf` package decodes them, and they are coded anew without loss.

Most are a float16 times an odd factor times one of a few whole numbers, which a 4-bit table holds.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from treadle.formats.tensor_file import TensorType
from treadle.weights import Dense, GroupCoding, Grouped, Matrix
from treadle.weights.dense import BF16, F32
from treadle.weights.spans import Bytes

_ONE = 0x3C00  # as float16
_FACTOR_BITS = 5
_FACTORS = np.arange(1, 1 << _FACTOR_BITS, 2)
# The sizes of a type's levels, their unit, and how many weights share a factor.
_LATTICES = {
    "IQ1_S": ((1, 7, 9), 1 / 8, 32),
    "IQ1_M": ((1, 7, 9), 1 / 8, 16),
    "IQ2_XXS": ((8, 25, 43), 1 / 8, 32),
    "IQ2_XS": ((8, 25, 43), 1 / 8, 16),
    "IQ2_S": ((8, 25, 43), 1 / 8, 16),
    "IQ3_XXS": ((4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, 32),
    "IQ3_S": ((1, 3, 5, 7, 9, 11, 13, 15), 1.0, 32),
}
_TERNARY = GroupCoding(2, zero=1, group=128, block=128)
Values = Callable[[Bytes], NDArray[np.float32]]


@cache
def recoded_type(type_id: int) -> TensorType | None:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(type_id)
        block, size = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, KeyError, NotImplementedError):
        return None

    def values(data: Bytes) -> NDArray[np.float32]:
        return np.asarray(gguf.dequantize(data.reshape(len(data), -1), kind))

    if kind.name in _LATTICES:
        return _lattice_type(kind.name, size, values)
    if kind.name in ("TQ1_0", "TQ2_0"):
        return TensorType(_TERNARY, block, size, lambda data: _ternary(data, values))
    coding = BF16 if kind.name == "NVFP4" else F32
    return TensorType(coding, block, size, lambda data: Dense.rounded(values(data), coding))


def _unscaled(data: Bytes, at: int | None) -> tuple[Bytes, NDArray[np.float16]]:
    """The blocks with a scale of one, and their scales, which lie at this 16-bit word."""
    words = data.copy().view(np.uint16)
    if at is not None:
        scales, words[..., at] = words[..., at].copy(), _ONE
    else:  # in the top four bits of each of the last four words
        places = np.arange(0, 16, 4, dtype=np.uint16)
        scales = np.bitwise_or.reduce(words[..., -4:] >> 12 << places, -1)
        words[..., -4:] = words[..., -4:] & 0xFFF | np.uint16(_ONE) >> places << 12
    return words.view(np.uint8), scales.view(np.float16)[..., None]


def _ternary(data: Bytes, values: Values) -> Matrix:
    plain, scales = _unscaled(data, -1)
    return Grouped(_TERNARY, (values(plain) + 1).astype(np.uint8), scales.repeat(2, 1))


def _lattice_type(name: str, block_bytes: int, values: Values) -> TensorType:
    sizes, unit, group = _LATTICES[name]
    levels, zero = np.resize([*sizes, *(-size for size in sizes)], 16), max(sizes)
    table = tuple((levels + zero).tolist())
    coding = GroupCoding(4, zero, False, group, 256, _FACTOR_BITS, table=table, unit=unit)
    # For each product, counted from the end if it is negative: its code under each factor, and
    # a bit for each factor that can make it.
    products = np.outer(_FACTORS, levels)
    codes = np.zeros((len(_FACTORS), 2 * products.max() + 1), np.uint8)
    makers = np.zeros(codes.shape[1], np.uint16)
    for index, made in enumerate(products):
        codes[index, made] = np.arange(16)
        makers[made] |= 1 << index

    def decode(data: Bytes) -> Matrix:
        plain, scales = _unscaled(data, None if name == "IQ1_M" else 0)
        whole = (values(plain) / unit).astype(np.int16).reshape(*data.shape[:2], 1, -1, group)
        chosen = np.frexp(np.bitwise_and.reduce(makers[whole], -1))[1] - 1
        chosen_codes = codes[chosen[..., None], whole].reshape(len(data), -1)
        return Grouped(coding, chosen_codes, scales, _FACTORS[chosen].astype(np.uint8))

    return TensorType(coding, 256, block_bytes, decode)
