"""Fields of 2 to 8 bits that follow one another without gaps, from the lowest bit up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.formats.safetensors import Tensor
from treadle.weights import GroupCoding, Grouped, Matrix
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.spans import Bytes


def fields(words: NDArray[Any], bits: int) -> Bytes:
    """The fields of each row, a byte for each."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    # Put the bits of `count` fields in one integer, then move halves, quarters, ... apart.
    count = 8 // int(np.gcd(bits, 8))
    size, integer = count * bits // 8, np.dtype(f"u{count}")
    if size == 1:
        spread = data.astype(integer)
    else:
        padded = np.concatenate([data.ravel(), np.zeros(8, np.uint8)])
        spread = np.ndarray(data.size // size, integer, padded, strides=size) & (1 << 8 * size) - 1
    while count := count // 2:
        low = sum(
            ((1 << count * bits) - 1) << at for at in range(0, 8 * integer.itemsize, 16 * count)
        )
        high = spread & integer.type(low << count * bits)
        spread ^= high
        spread |= high * integer.type(1 << count * (8 - bits))
    return spread.view(np.uint8).reshape(len(data), -1)


def stream(codes: Bytes, bits: int) -> Bytes:
    """What `fields` undoes. A row has a multiple of 8 codes."""
    eights = np.ascontiguousarray(codes).view(np.uint64)
    joined = np.zeros_like(eights)
    for index in range(8):
        joined |= (eights >> 8 * index & 255) << bits * index
    return joined[..., None].view(np.uint8)[..., :bits].reshape(len(codes), -1)


def as_rows(words: NDArray[Any]) -> NDArray[Any]:
    """Each column as a row. It goes by bands, as whole columns would miss the cache."""
    height = math.gcd(len(words), 16)
    bands = words.reshape(-1, height, words.shape[1]).swapaxes(1, 2).copy()
    return bands.view(f"V{height * words.itemsize}")[..., 0].T.copy().view(words.dtype)


def row_fields(words: Tensor, bits: int, start: int, stop: int) -> Bytes:
    """Some fields of each row of a scattered tensor of 32-bit words, as `[fields, rows]`."""
    first, end = start // 32, -(-stop // 32)
    return fields(words.columns(first * bits, end * bits), bits).T[start - 32 * first :][
        : stop - start
    ]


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


Indices = NDArray[np.intp]
NO_INPUT = 2**31 - 1


@dataclass(frozen=True)
class EvenGroups:
    size: int
    owners: Indices  # for each even group, the file's group that it is a part of
    sources: Indices  # for each place in them, its input, or NO_INPUT where a group is filled up

    @classmethod
    def of(cls, lengths: Indices, inputs: Indices) -> "EvenGroups":
        """`inputs` are those of the first group, then those of the second, and so on."""
        # A place costs about 4 bits, and a group about 24.
        size = min((128, 64, 32), key=lambda n: int((-(-lengths // n)).sum()) * (4 * n + 24))
        counts = -(-lengths // size)
        filling = counts * size - lengths
        sources = np.full(counts.sum() * size, NO_INPUT)
        sources[np.arange(len(inputs)) + (filling.cumsum() - filling).repeat(lengths)] = inputs
        return cls(size, np.arange(len(lengths)).repeat(counts), sources)

    @cached_property
    def is_in_order(self) -> bool:
        return bool((self.sources == np.arange(len(self.sources))).all())

    def matrix(
        self,
        coding: GroupCoding,
        streams: NDArray[Any],
        halves: NDArray[Any] | None,
        numbers: NDArray[Any] | None,
    ) -> Matrix:
        """From each row's stream of codes, and any scales and bytes for the file's groups."""
        halves, numbers = (x if x is None else x[:, self.owners] for x in (halves, numbers))
        if self.is_in_order:
            return joined(coding, streams, halves, numbers)
        # Filling meets only zeros, so it may be any code.
        codes = fields(streams, coding.bits).take(self.sources, 1, mode="clip")
        return Grouped(
            coding,
            codes,
            None if halves is None else halves[..., None],
            None if numbers is None else numbers[..., None, None],
        )
