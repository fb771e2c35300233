"""ggml's block types, decoded into grouped matrices."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from treadle.formats.checkpoint import TensorType, float_type
from treadle.weights import Dense, GroupCoding, Grouped, Matrix
from treadle.weights.dense import BF16, F16, F32
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.spans import Bytes

# Codes, the bytes of the float16 scales, and the factors or the bytes of a rule.
Parts = tuple[Bytes, Bytes | None, Bytes | None]

_BIT_4 = np.uint8(16)  # NumPy multiplies bytes faster than it shifts them
_SIGN = np.uint8(128)  # in a float16's second byte
# 4-bit floats, doubled to make them whole.
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)
MXFP4 = GroupCoding(
    4,
    zero=12,
    rule="power",
    table=tuple(12 + sign * n for sign in (1, -1) for n in _E2M1),
    unit=0.5,
)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4 = GroupCoding(4, zero=128, table=tuple(128 + level for level in _IQ4_LEVELS))


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack `run` bytes at a time: the lowest field of each, then the next of each, and so on."""
    # NumPy copies a run quickly only as one opaque element.
    whole_run = np.dtype((np.void, run))
    runs = packed.view(whole_run).copy().view(np.uint8)
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    joined = np.stack([field.view(whole_run) for field in fields], -1)
    return joined.view(np.uint8).reshape(*packed.shape[:2], -1)


def _four_bits(scale_bytes: int) -> Callable[[Bytes], Parts]:
    return lambda data: (_fields(data[..., scale_bytes:], 4, 16), data[..., :scale_bytes], None)


def _five_bits(scale_bytes: int) -> Callable[[Bytes], Parts]:
    def split(data: Bytes) -> Parts:
        codes = _fields(data[..., -16:], 4, 16)
        top: Bytes = np.unpackbits(data[..., scale_bytes:-16], bitorder="little").reshape(
            codes.shape
        )
        return codes | top * _BIT_4, data[..., :scale_bytes], None

    return split


def _q8_0(data: Bytes) -> Parts:
    codes: Bytes = data[..., 2:] ^ np.uint8(128)
    return codes, data[..., :2], None


def _q2_k(data: Bytes) -> Parts:
    scales = data[..., 80:].copy()
    scales[..., 3] ^= _SIGN  # the minimum is subtracted
    factors = _fields(data[..., :16], 4, 16).reshape(*data.shape[:2], 2, 16)
    return _fields(data[..., 16:80], 2, 32), scales, factors


def _q3_k(data: Bytes) -> Parts:
    codes = _fields(data[..., 32:96], 2, 32) | _fields(data[..., :32], 1, 32) * np.uint8(4)
    factors = _fields(data[..., 96:104], 4, 8) | _fields(data[..., 104:108], 2, 4) * _BIT_4
    return codes, data[..., 108:], factors[:, :, None]


def _iq4_xs(data: Bytes) -> Parts:
    factors = _fields(data[..., 4:8], 4, 1) | _fields(data[..., 2:4], 2, 1) * _BIT_4
    return _fields(data[..., 8:], 4, 16), data[..., :2], factors[:, :, None]


def _mxfp4(data: Bytes) -> Parts:
    return _fields(data[..., 1:], 4, 16), None, data[..., None, :1]


def _q4_k(data: Bytes) -> Parts:
    # Twelve bytes hold eight scales and eight minimums of six bits each.
    first: Bytes = data[..., 4:12].reshape(*data.shape[:2], 2, 4)
    last = _fields(data[..., 12:16], 4, 4).reshape(first.shape) | (first >> 6) * _BIT_4
    scales = data[..., :4].copy()
    scales[..., 3] ^= _SIGN  # the minimum is subtracted, so flip its sign
    return _fields(data[..., -128:], 4, 32), scales, np.concatenate([first & 63, last], -1)


def _q5_k(data: Bytes) -> Parts:
    codes, scales, factors = _q4_k(data)
    return codes | _fields(data[..., 16:48], 1, 32) * _BIT_4, scales, factors


def _q6_k(data: Bytes) -> Parts:
    codes = _fields(data[..., :128], 4, 64) | _fields(data[..., 128:192], 2, 32) * _BIT_4
    return codes, data[..., 208:], data[..., None, 192:208] ^ np.uint8(128)


def _block_type(split: Callable[[Bytes], Parts], coding: GroupCoding) -> TensorType:
    def unpack(data: Bytes) -> Grouped:
        codes, scales, factors = split(data)
        halves = None if scales is None else scales.view(np.float16)
        return Grouped(coding, codes.reshape(len(data), -1), halves, factors)

    size = round(coding.bits_per_weight * coding.block / 8)
    return TensorType(coding, coding.block, size, lambda data: GroupedBlocks(coding, data, unpack))


# By ggml's type id.
TYPES = {
    0: float_type(F32),
    1: float_type(F16),
    2: _block_type(_four_bits(2), GroupCoding(4, zero=8)),
    3: _block_type(_four_bits(4), GroupCoding(4, has_offsets=True)),
    6: _block_type(_five_bits(2), GroupCoding(5, zero=16)),
    7: _block_type(_five_bits(4), GroupCoding(5, has_offsets=True)),
    8: _block_type(_q8_0, GroupCoding(8, zero=128)),
    10: _block_type(_q2_k, GroupCoding(2, has_offsets=True, group=16, block=256, factor_bits=4)),
    11: _block_type(
        _q3_k, GroupCoding(3, zero=4, group=16, block=256, factor_bits=6, factor_zero=32)
    ),
    12: _block_type(_q4_k, GroupCoding(4, has_offsets=True, block=256, factor_bits=6)),
    13: _block_type(_q5_k, GroupCoding(5, has_offsets=True, block=256, factor_bits=6)),
    14: _block_type(
        _q6_k, GroupCoding(6, zero=32, group=16, block=256, factor_bits=8, factor_zero=128)
    ),
    20: _block_type(_four_bits(2), _IQ4),
    23: _block_type(_iq4_xs, replace(_IQ4, block=256, factor_bits=6, factor_zero=32)),
    30: float_type(BF16),
    39: _block_type(_mxfp4, MXFP4),
}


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
