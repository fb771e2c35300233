"""Codes packed into bytes, and the groups of them that kernels take.

A bit stream is codes of 2 to 8 bits that follow one another without gaps, from the lowest bit up.
A stream block holds one group: its codes as a bit stream, then any float16 scale, then any byte.
Back ends repack blocks much faster than unpacked codes, so formats join their tensors into these.
"""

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

Indices = NDArray[np.intp]
NO_INPUT = 2**31 - 1
WORD_CODES = 32  # so many codes fill whole 32-bit words, whatever their bits


def unpack_bits(words: NDArray[Any], bits: int) -> Bytes:
    """The codes in each row's bit stream, a byte for each."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    # Put the bits of `count` codes in one integer, then move halves, quarters, ... apart.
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


def pack_bits(codes: Bytes, bits: int) -> Bytes:
    """Each row's codes as a bit stream. A row has a multiple of 8 codes."""
    eights = np.ascontiguousarray(codes).view(np.uint64)
    joined = np.zeros_like(eights)
    for index in range(8):
        joined |= (eights >> 8 * index & 255) << bits * index
    return joined[..., None].view(np.uint8)[..., :bits].reshape(len(codes), -1)


def words_of(codes: range, bits: int) -> range:
    """The 32-bit words of a bit stream that hold these codes."""
    return range(codes.start // WORD_CODES * bits, -(-codes.stop // WORD_CODES) * bits)


def transpose_words(words: NDArray[Any]) -> NDArray[Any]:
    """The transpose, as a copy. It goes by bands, as whole columns would miss the cache."""
    height = math.gcd(len(words), 16)
    bands = words.reshape(-1, height, words.shape[1]).swapaxes(1, 2).copy()
    return bands.view(f"V{height * words.itemsize}")[..., 0].T.copy().view(words.dtype)


def unpack_columns(words: Tensor, bits: int, start: int, stop: int) -> Bytes:
    """Codes `start` to `stop` of each row of a tensor of 32-bit words, as `[codes, rows]`."""
    own = words_of(range(start, stop), bits)
    codes = unpack_bits(words.columns(own.start, own.stop), bits).T
    return codes[start % WORD_CODES :][: stop - start]


def join_blocks(
    coding: GroupCoding, streams: NDArray[Any], *terms: NDArray[Any] | None
) -> GroupedBlocks:
    """Stream blocks of each row's bit stream, and of any scales and bytes as `[out, groups]`."""
    # NumPy copies a group's codes quickly only as one opaque element.
    codes = streams.view(f"V{coding.group * coding.bits // 8}")
    parts = [codes, *(each.reshape(codes.shape) for each in terms if each is not None)]
    records = np.rec.fromarrays(parts).view(np.ndarray)
    return stream_blocks(coding, records.view(np.uint8).reshape(*codes.shape, -1))


def stream_blocks(coding: GroupCoding, data: Bytes) -> GroupedBlocks:
    """The matrix whose stream blocks are `data`, shaped `[out, groups, bytes]`."""
    return GroupedBlocks(coding, data, _unpacker(coding))


@cache
def _unpacker(coding: GroupCoding) -> Callable[[Bytes], Grouped]:
    end = coding.group * coding.bits // 8

    def unpack(data: Bytes) -> Grouped:
        codes = unpack_bits(data[..., :end].reshape(len(data), -1), coding.bits)
        scales = data[..., end : end + 2].copy().view(np.float16) if coding.halves else None
        return Grouped(coding, codes, scales, data[..., -1:, None] if coding.has_byte else None)

    return unpack


@dataclass(frozen=True)
class EvenGroups:
    """A file's groups of inputs, of any lengths, cut and padded to one size that kernels take."""

    size: int
    owners: Indices  # for each even group, the file's group that it is a part of
    sources: Indices  # for each place in them, its input, or NO_INPUT where it is padding

    @classmethod
    def of(cls, lengths: Indices, inputs: Indices) -> "EvenGroups":
        """The cheapest fit. `inputs` lists the first group's, then the second's, and so on."""
        # A place costs about 4 bits, and a group about 24.
        size = min((128, 64, 32), key=lambda n: int((-(-lengths // n)).sum()) * (4 * n + 24))
        counts = -(-lengths // size)
        padding = counts * size - lengths
        sources = np.full(counts.sum() * size, NO_INPUT)
        sources[np.arange(len(inputs)) + (padding.cumsum() - padding).repeat(lengths)] = inputs
        return cls(size, np.arange(len(lengths)).repeat(counts), sources)

    def within(self, places: range) -> tuple["EvenGroups", range, range]:
        """The groups in these places; and the file's inputs and groups that they count from."""
        owners = self.owners[places.start // self.size : places.stop // self.size]
        sources = self.sources[places.start : places.stop]
        is_input = sources != NO_INPUT
        first, end = int(sources.min()), int(sources[is_input].max()) + 1
        inputs = range(first - first % WORD_CODES, end + -end % WORD_CODES)
        own = EvenGroups(self.size, owners - owners[0], sources - inputs.start * is_input)
        return own, inputs, range(owners[0], owners[-1] + 1)

    @cached_property
    def is_in_order(self) -> bool:
        return bool((self.sources == np.arange(len(self.sources))).all())

    def matrix(
        self,
        coding: GroupCoding,
        streams: NDArray[Any],
        scales: NDArray[Any] | None,
        factors: NDArray[Any] | None,
    ) -> Matrix:
        """The matrix of each row's bit stream, and of any scales and bytes of the file's groups."""
        scales, factors = (x if x is None else x[:, self.owners] for x in (scales, factors))
        if self.is_in_order:
            return join_blocks(coding, streams, scales, factors)
        # Padding meets only zeros, so it may be any code.
        codes = unpack_bits(streams, coding.bits).take(self.sources, 1, mode="clip")
        return Grouped(
            coding,
            codes,
            None if scales is None else scales[..., None],
            None if factors is None else factors[..., None, None],
        )
