"""ggml's block types, decoded into grouped matrices."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from treadle.formats.tensor_file import TensorType, float_type
from treadle.weights import GroupCoding, Grouped
from treadle.weights.dense import BF16, F16, F32

Bytes = NDArray[np.uint8]
# Codes, the bytes of the float16 scales, and the factors of a two-level coding.
Parts = tuple[Bytes, Bytes, Bytes | None]

_BIT_4 = np.uint8(16)  # NumPy multiplies bytes faster than it shifts them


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


def _q4_k(data: Bytes) -> Parts:
    # Twelve bytes hold eight scales and eight minimums of six bits each.
    first: Bytes = data[..., 4:12].reshape(*data.shape[:2], 2, 4)
    last = _fields(data[..., 12:16], 4, 4).reshape(first.shape) | (first >> 6) * _BIT_4
    scales = data[..., :4].copy()
    scales[..., 3] ^= 128  # the minimum is subtracted, so flip its sign
    return _fields(data[..., -128:], 4, 32), scales, np.concatenate([first & 63, last], -1)


def _q5_k(data: Bytes) -> Parts:
    codes, scales, factors = _q4_k(data)
    return codes | _fields(data[..., 16:48], 1, 32) * _BIT_4, scales, factors


def _q6_k(data: Bytes) -> Parts:
    codes = _fields(data[..., :128], 4, 64) | _fields(data[..., 128:192], 2, 32) * _BIT_4
    return codes, data[..., 208:], data[..., None, 192:208] ^ np.uint8(128)


def _block_type(split: Callable[[Bytes], Parts], coding: GroupCoding) -> TensorType:
    def decode(data: Bytes) -> Grouped:
        codes, scales, factors = split(data)
        return Grouped(coding, codes.reshape(len(data), -1), scales.view(np.float16), factors)

    return TensorType(
        coding, coding.block, round(coding.bits_per_weight * coding.block / 8), decode
    )


# By ggml's type id.
TYPES = {
    0: float_type(F32),
    1: float_type(F16),
    2: _block_type(_four_bits(2), GroupCoding(4, zero=8)),
    3: _block_type(_four_bits(4), GroupCoding(4, has_offsets=True)),
    6: _block_type(_five_bits(2), GroupCoding(5, zero=16)),
    7: _block_type(_five_bits(4), GroupCoding(5, has_offsets=True)),
    8: _block_type(_q8_0, GroupCoding(8, zero=128)),
    12: _block_type(_q4_k, GroupCoding(4, has_offsets=True, block=256, factor_bits=6)),
    13: _block_type(_q5_k, GroupCoding(5, has_offsets=True, block=256, factor_bits=6)),
    14: _block_type(
        _q6_k, GroupCoding(6, zero=32, group=16, block=256, factor_bits=8, factor_zero=128)
    ),
    30: float_type(BF16),
}
