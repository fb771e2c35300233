"""ggml's block types, decoded into grouped matrices."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treadle.formats.tensor_file import TensorType, float_type
from treadle.weights import GroupCoding, Grouped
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
