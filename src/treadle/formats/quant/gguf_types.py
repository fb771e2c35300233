"""GGUF's (that is, ggml's) quantization types, decoded into grouped matrices.

To add a type, write a function that splits its blocks into codes and scales, and give it a row in
`TYPES` with its `GroupCoding`. The kernels of every back end follow from that coding.

A type without a row still loads, through `recoded_type`, but may take more memory.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from treadle.formats.checkpoint import TensorType, float_type
from treadle.weights import Dense, GroupCoding, Grouped, Matrix
from treadle.weights.dense import BF16, F16, F32
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.spans import Bytes

# A block's codes, the bytes of its float16 scales, and its groups' factors (see `GroupCoding`).
_Parts = tuple[Bytes, Bytes | None, Bytes | None]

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


def _unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack `run` bytes at a time: the lowest field of each, then the next of each, and so on."""
    # NumPy copies a run quickly only as one opaque element.
    whole_run = np.dtype((np.void, run))
    runs = packed.view(whole_run).copy().view(np.uint8)
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    joined = np.stack([field.view(whole_run) for field in fields], -1)
    return joined.view(np.uint8).reshape(*packed.shape[:2], -1)


def _four_bits(scale_bytes: int) -> Callable[[Bytes], _Parts]:
    return lambda data: (_unpack(data[..., scale_bytes:], 4, 16), data[..., :scale_bytes], None)


def _five_bits(scale_bytes: int) -> Callable[[Bytes], _Parts]:
    def split(data: Bytes) -> _Parts:
        codes = _unpack(data[..., -16:], 4, 16)
        top: Bytes = np.unpackbits(data[..., scale_bytes:-16], bitorder="little")
        return codes | top.reshape(codes.shape) * _BIT_4, data[..., :scale_bytes], None

    return split


def _q8_0(data: Bytes) -> _Parts:
    codes: Bytes = data[..., 2:] ^ np.uint8(128)
    return codes, data[..., :2], None


def _q2_k(data: Bytes) -> _Parts:
    scales = data[..., 80:].copy()
    scales[..., 3] ^= _SIGN  # the minimum is subtracted
    factors = _unpack(data[..., :16], 4, 16).reshape(*data.shape[:2], 2, 16)
    return _unpack(data[..., 16:80], 2, 32), scales, factors


def _q3_k(data: Bytes) -> _Parts:
    codes = _unpack(data[..., 32:96], 2, 32) | _unpack(data[..., :32], 1, 32) * np.uint8(4)
    factors = _unpack(data[..., 96:104], 4, 8) | _unpack(data[..., 104:108], 2, 4) * _BIT_4
    return codes, data[..., 108:], factors[:, :, None]


def _iq4_xs(data: Bytes) -> _Parts:
    factors = _unpack(data[..., 4:8], 4, 1) | _unpack(data[..., 2:4], 2, 1) * _BIT_4
    return _unpack(data[..., 8:], 4, 16), data[..., :2], factors[:, :, None]


def _mxfp4(data: Bytes) -> _Parts:
    return _unpack(data[..., 1:], 4, 16), None, data[..., None, :1]


def _q4_k(data: Bytes) -> _Parts:
    # Twelve bytes hold eight scales and eight minimums of six bits each.
    first: Bytes = data[..., 4:12].reshape(*data.shape[:2], 2, 4)
    last = _unpack(data[..., 12:16], 4, 4).reshape(first.shape) | (first >> 6) * _BIT_4
    scales = data[..., :4].copy()
    scales[..., 3] ^= _SIGN  # the minimum is subtracted, so flip its sign
    return _unpack(data[..., -128:], 4, 32), scales, np.concatenate([first & 63, last], -1)


def _q5_k(data: Bytes) -> _Parts:
    codes, scales, factors = _q4_k(data)
    return codes | _unpack(data[..., 16:48], 1, 32) * _BIT_4, scales, factors


def _q6_k(data: Bytes) -> _Parts:
    codes = _unpack(data[..., :128], 4, 64) | _unpack(data[..., 128:192], 2, 32) * _BIT_4
    return codes, data[..., 208:], data[..., None, 192:208] ^ np.uint8(128)


def _block_type(split: Callable[[Bytes], _Parts], coding: GroupCoding) -> TensorType:
    """The type whose blocks `split` takes apart. They stay packed until that is needed."""

    def unpack(data: Bytes) -> Grouped:
        codes, scales, factors = split(data)
        halves = None if scales is None else scales.view(np.float16)
        return Grouped(coding, codes.reshape(len(data), -1), halves, factors)

    size = round(coding.bits_per_weight * coding.block / 8)
    return TensorType(coding, coding.block, size, lambda data: GroupedBlocks(coding, data, unpack))


_K_QUANT = partial(GroupCoding, block=256)  # its super-block holds groups with factors of their own
# By ggml's type id.
TYPES = {
    0: float_type(F32),
    1: float_type(F16),
    2: _block_type(_four_bits(2), GroupCoding(4, zero=8)),  # Q4_0
    3: _block_type(_four_bits(4), GroupCoding(4, has_offsets=True)),  # Q4_1
    6: _block_type(_five_bits(2), GroupCoding(5, zero=16)),  # Q5_0
    7: _block_type(_five_bits(4), GroupCoding(5, has_offsets=True)),  # Q5_1
    8: _block_type(_q8_0, GroupCoding(8, zero=128)),
    10: _block_type(_q2_k, _K_QUANT(2, has_offsets=True, group=16, factor_bits=4)),
    11: _block_type(_q3_k, _K_QUANT(3, zero=4, group=16, factor_bits=6, factor_zero=32)),
    12: _block_type(_q4_k, _K_QUANT(4, has_offsets=True, factor_bits=6)),
    13: _block_type(_q5_k, _K_QUANT(5, has_offsets=True, factor_bits=6)),
    14: _block_type(_q6_k, _K_QUANT(6, zero=32, group=16, factor_bits=8, factor_zero=128)),
    20: _block_type(_four_bits(2), _IQ4),  # IQ4_NL
    23: _block_type(_iq4_xs, replace(_IQ4, block=256, factor_bits=6, factor_zero=32)),
    30: float_type(BF16),
    39: _block_type(_mxfp4, MXFP4),
}

# The rest of this file recodes the rarer types.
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
_Dequantize = Callable[[Bytes], NDArray[np.float32]]


@cache
def recoded_type(type_id: int) -> TensorType | None:
    """A type that the `gguf` package decodes, coded anew without loss. None if it cannot."""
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


def _ternary(data: Bytes, values: _Dequantize) -> Matrix:
    plain, scales = _unscaled(data, -1)
    return Grouped(_TERNARY, (values(plain) + 1).astype(np.uint8), scales.repeat(2, 1))


def _lattice_type(name: str, block_bytes: int, values: _Dequantize) -> TensorType:
    """An IQ1, IQ2 or IQ3 type, recoded with a 4-bit table.

    Each weight is a float16 times an odd factor times one of a few whole numbers, its levels.
    """
    sizes, unit, group = _LATTICES[name]
    levels, zero = np.resize([*sizes, *(-size for size in sizes)], 16), max(sizes)
    table = tuple((levels + zero).tolist())
    coding = _K_QUANT(4, zero, group=group, factor_bits=_FACTOR_BITS, table=table, unit=unit)
    # For each factor times level, counted from the end if it is negative: its code under each
    # factor, and a bit for each factor that can make it.
    multiples = np.outer(_FACTORS, levels)
    codes = np.zeros((len(_FACTORS), 2 * multiples.max() + 1), np.uint8)
    makers = np.zeros(codes.shape[1], np.uint16)
    for index, made in enumerate(multiples):
        codes[index, made] = np.arange(16)
        makers[made] |= 1 << index

    def decode(data: Bytes) -> Matrix:
        plain, scales = _unscaled(data, None if name == "IQ1_M" else 0)
        whole = (values(plain) / unit).astype(np.int16).reshape(*data.shape[:2], 1, -1, group)
        chosen = np.frexp(np.bitwise_and.reduce(makers[whole], -1))[1] - 1
        chosen_codes = codes[chosen[..., None], whole].reshape(len(data), -1)
        return Grouped(coding, chosen_codes, scales, _FACTORS[chosen].astype(np.uint8))

    return TensorType(coding, 256, block_bytes, decode)
