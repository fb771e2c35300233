"""Blocks of one group: its codes as a bit stream, then any float16 scale, then any byte.

Back ends repack blocks much faster than unpacked codes, so formats join their tensors into these.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.formats.quant.bit_streams import fields
from treadle.weights import GroupCoding, Grouped
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.spans import Bytes


def joined(
    coding: GroupCoding, streams: NDArray[Any], *terms: NDArray[Any] | None
) -> GroupedBlocks:
    """From each row's stream, and the scales and bytes as `[out, groups]` where there are any."""
    # NumPy copies a group's codes quickly only as one opaque element.
    codes = streams.view(f"V{coding.group * coding.bits // 8}")
    parts = [codes, *(each.reshape(codes.shape) for each in terms if each is not None)]
    records = np.rec.fromarrays(parts).view(np.ndarray)
    return stream_blocks(coding, records.view(np.uint8).reshape(*codes.shape, -1))


def stream_blocks(coding: GroupCoding, data: Bytes) -> GroupedBlocks:
    return GroupedBlocks(coding, data, _unpacker(coding))


@cache
def _unpacker(coding: GroupCoding) -> Callable[[Bytes], Grouped]:
    end = coding.group * coding.bits // 8

    def unpack(data: Bytes) -> Grouped:
        codes = fields(data[..., :end].reshape(len(data), -1), coding.bits)
        scales = data[..., end : end + 2].copy().view(np.float16) if coding.halves else None
        return Grouped(coding, codes, scales, data[..., -1:, None] if coding.has_byte else None)

    return unpack
