"""Repacking matrices into panels while they are read."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import (
    RUN,
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Layout,
    RowRecords,
    ShortPanels,
    TrellisPanels,
)
from treadle.backends.cpu.thread_pool import single_call
from treadle.backends.packing import fill_slabs, planes, round_up
from treadle.weights import Dense, Grouped, StoredMatrix
from treadle.weights.dense import BF16
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.spans import Bytes
from treadle.weights.stored import unpacked
from treadle.weights.trellis import RowTrellis, Trellis

_SLAB_WEIGHTS = 1 << 21  # small enough for the passes over a slab to stay in cache

Words = NDArray[np.uint32]


@dataclass(frozen=True)
class CpuMatrix:
    """A stored matrix with its layout in memory.

    The gate and the rest of a gated matrix are two parts, each starting on its own panel.
    """

    stored: StoredMatrix
    layout: Layout
    parts: int = 1
    experts: int = 1

    @property
    def part_rows(self) -> int:
        return self.stored.shape[0] // self.parts // self.experts

    @property
    def panels(self) -> int:
        """How many panels one expert has."""
        return round_up(self.parts * -(-self.part_rows // self.layout.height), self.layout.multiple)

    @property
    def panel_words(self) -> int:
        return self.layout.panel_words(self.stored.shape[1])

    @property
    def words(self) -> int:
        used = self.experts * self.panels * self.panel_words
        return round_up(used, 16)  # the next starts on a cache line

    def padded(self, bias: NDArray[np.float32]) -> NDArray[np.float32]:
        """A number for each row, placed as the rows are."""
        padding = self.panels * self.layout.height // self.parts - self.part_rows
        return np.pad(bias.reshape(self.parts, -1), ((0, 0), (0, padding)))

    def slabs(self, memory: Words) -> Iterator[tuple[int, int, Words]]:
        """Ranges of stored rows, each with the panels that it fills."""
        height = self.layout.height
        rows = round_up(_SLAB_WEIGHTS // self.stored.shape[1] + 1, height)
        used = memory[: self.experts * self.panels * self.panel_words]
        parts = used.reshape(self.experts * self.parts, -1, self.panel_words)
        for index, part in enumerate(parts):
            first = index * self.part_rows
            for start in range(0, self.part_rows, rows):
                stop = min(start + rows, self.part_rows)
                yield first + start, first + stop, part[start // height : -(-stop // height)]


def load(placed: Sequence[tuple[CpuMatrix, Words]], isa: Isa, threads: int) -> None:
    """Read each matrix into its memory."""

    def fill(matrix: CpuMatrix, start: int, stop: int, target: Words) -> None:
        stored = matrix.stored.read(start, stop)
        match unpacked(stored) if (stop - start) % isa.lanes else stored, matrix.layout:
            case GroupedBlocks(_, data, unpack), GroupedPanels() as layout:
                _bit_mover(unpack, data.shape[2], layout, isa)(np.ascontiguousarray(data), target)
            case Grouped() as rows, GroupedPanels() as layout:
                _pack_grouped(rows, layout, target)
            case Dense() as rows, DensePanels():
                _pack_dense(rows, isa.lanes, target)
            case Dense() as rows, Float8Panels():
                _pack_float8s(rows, isa, target)
            case Dense() as rows, ShortPanels():
                _pack_shorts(rows, isa, target)
            case Trellis() as rows, TrellisPanels():
                _pack_trellis(rows, target)
            case RowTrellis(_, records), RowRecords():
                target.view(np.uint16)[:, : records[0].size] = records.reshape(len(records), -1)

    slabs: dict[StoredMatrix, list[Any]] = defaultdict(list)
    for matrix, memory in placed:
        slabs[matrix.stored] += [(matrix, *slab) for slab in matrix.slabs(memory)]
    fill_slabs(fill, slabs, threads)


@cache
def _bit_mover(
    unpack: Callable[[Bytes], Grouped], block_bytes: int, layout: GroupedPanels, isa: Isa
) -> Callable[[Bytes, Words], None]:
    """A function that repacks stored blocks with one kernel, several times as fast as NumPy.

    Unpacking a block and packing it into a panel only moves and flips bits. Doing so to a few
    patterns shows where each bit goes, so neither the formats nor the layout are written twice.
    """
    # Pattern n has binary digit n - 1 of each bit's number, counted from 1. Pattern 0 is blank.
    numbers = np.arange(1, 8 * block_bytes + 1)
    digits = np.arange(len(numbers).bit_length())[:, None]
    patterns = np.packbits(np.vstack([0 * numbers, numbers >> digits & 1]), -1, "little")
    panels = np.zeros((len(patterns), layout.block_words), np.uint32)
    _pack_grouped(unpack(patterns.repeat(layout.lanes, 0)[:, None]), layout, panels)

    fields, moves = [], []
    for at, size in layout.fields():
        bits = np.unpackbits(panels.view(np.uint8)[:, at : at + size], -1, bitorder="little")
        sources = ((bits[1:] ^ bits[0]).astype(int) << digits).sum(0) - 1
        masks = _masks(sources.tolist(), block_bytes)
        flips = int(bits[0] @ (1 << np.arange(8 * size)))
        fields.append((at, size, flips, len(masks)))
        moves += [(word, max(-up, 0), max(up, 0), mask) for (word, up), mask in masks.items()]
    tables = {"fields": np.array(fields, np.uint32), "moves": np.array(moves, np.uint32)}
    sizes = {"block_bytes": block_bytes, "target_block_bytes": 4 * layout.block_words}
    kernel = partial(single_call(Spec("repack.move_bits"), isa), field_count=len(fields), **sizes)

    def move(data: Bytes, target: Words) -> None:
        """Fill whole panels from `[rows, blocks, block_bytes]`. Both must be contiguous."""
        blocks = data.shape[1]
        scratch = np.empty(blocks * -(-block_bytes // 4) * layout.lanes, np.int32)
        kernel(scratch, source=data, target=target, panels=len(target), blocks=blocks, **tables)

    return move


def _masks(sources: list[int], block_bytes: int) -> dict[tuple[int, int], int]:
    """A field's bits, by the word that they come from and how far up they move."""
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for place, source in enumerate(sources):
        if source >= 0:
            word = source // 32
            first_bit = 8 * min(4 * word, block_bytes - 4)  # the last word stays within the block
            masks[word, place - (source - first_bit)] |= 1 << place
    return masks


def _by_panel(rows: NDArray[Any], lanes: int) -> NDArray[Any]:
    """`[rows, ...]` seen as `[panels, ..., lanes]`, the last panel filled up with zeros."""
    if missing := -len(rows) % lanes:
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    return np.moveaxis(rows.reshape(-1, lanes, *rows.shape[1:]), 1, -1)


def _whole_runs(matrix: Dense) -> NDArray[Any]:
    """A dense matrix's bits as unsigned integers, each row padded to whole runs."""
    values = np.ascontiguousarray(matrix.values).view(f"u{matrix.values.itemsize}")
    return np.pad(values, ((0, 0), (0, missing))) if (missing := -values.shape[1] % RUN) else values


def _pack_shorts(matrix: Dense, isa: Isa, target: Words) -> None:
    pairs = _by_panel(_whole_runs(matrix).view(np.uint32), isa.lanes)
    target.reshape(len(target), -1, isa.lanes)[:, :-1] = pairs
    convert = single_call(Spec("repack.to_shorts", (matrix.coding == BF16,)), isa)
    convert(target, target=target, panels=len(target), panel_words=target.shape[1])


def _pack_dense(matrix: Dense, lanes: int, target: Words) -> None:
    panels = _by_panel(_whole_runs(matrix), lanes)
    target.view(panels.dtype).reshape(panels.shape)[:] = panels


def _pack_float8s(matrix: Dense, isa: Isa, target: Words) -> None:
    assert matrix.scales is not None
    blocks = target.reshape(len(target), matrix.scales.shape[1], -1)
    blocks[..., : isa.lanes].view(np.float32)[:] = _by_panel(matrix.scales, isa.lanes)
    pairs = _by_panel(_whole_runs(matrix).view(np.uint16), isa.lanes)
    shape = *blocks.shape[:2], -1, isa.lanes
    blocks[..., isa.lanes :].view(np.uint16).reshape(shape)[:] = pairs.reshape(shape)
    convert = single_call(Spec("repack.to_shifted_integers"), isa)
    convert(target, target=target, blocks=matrix.scales.shape[1] * len(target))


def _pack_trellis(matrix: Trellis, target: Words) -> None:
    panels, halves, blocks = len(target), matrix.coding.pair_bits, matrix.words.shape[1] // 2
    tiles = len(matrix.words) // panels
    if halves % 2:  # an eighth of a ring ends in mid-word, so join each lane's two by halves
        pieces = (matrix.words << 16 | matrix.words >> 16).copy().view(np.uint16)
        joined = pieces.reshape(-1, 2, 8, halves).swapaxes(1, 2).copy().reshape(-1).view(np.uint32)
        words: NDArray[Any] = joined << 16 | joined >> 16
        words = words.reshape(panels, tiles, blocks, 8, halves)
        target.reshape(panels, blocks, halves, tiles, 8)[:] = words.transpose(0, 2, 4, 1, 3)
    else:
        words = matrix.words.reshape(panels, tiles, blocks, 2, 8, halves // 2)
        target.reshape(panels, blocks, 2, -1, tiles, 8)[:] = words.transpose(0, 2, 3, 5, 1, 4)


def _pack_grouped(matrix: Grouped, layout: GroupedPanels, target: Words) -> None:
    coding, lanes = matrix.coding, layout.lanes
    rows, blocks = len(matrix.codes), matrix.codes.shape[1] // coding.block
    records = target.reshape(len(target), blocks, layout.block_words)

    def vectors(start: int, stop: int, *leading: int) -> Words:
        return records[..., start:stop].reshape(len(target), blocks, *leading, -1, lanes)

    if matrix.scales is not None:
        scales = records[..., : layout.factors_at].view(np.float16)
        scales.reshape(len(target), blocks, -1, lanes)[:] = _by_panel(matrix.scales, lanes)
    if matrix.factors is not None and coding.has_byte:
        numbers = records[..., layout.factors_at : layout.codes_at].view(np.uint8)
        numbers[:] = _by_panel(matrix.factors.reshape(rows, blocks), lanes)
    elif matrix.factors is not None:
        factors = _by_panel(matrix.factors.reshape(rows, blocks, -1), lanes)
        _pack_factors(factors, coding.factor_bits, vectors(layout.factors_at, layout.codes_at))
    codes = matrix.codes ^ 128 if layout.signed and not coding.table else matrix.codes
    runs = coding.block // RUN
    quads = _by_panel(codes.view(np.uint32).reshape(rows, blocks, runs, RUN // 4), lanes)
    _pack_planes(quads, coding.bits, vectors(layout.codes_at, layout.block_words, runs))


def _pack_factors(factors: Bytes, bits: int, target: Words) -> None:
    """Pack `[..., factors, lanes]` without gaps, from the lowest bit of a lane's first word up."""
    target[:] = 0
    for index, factor in enumerate(np.moveaxis(factors, -2, 0).astype(np.uint32)):
        word, shift = divmod(index * bits, 32)
        target[..., word, :] |= factor << shift
        if shift + bits > 32:
            target[..., word + 1, :] |= factor >> 32 - shift


def _pack_planes(quads: Words, bits: int, target: Words) -> None:
    """Pack a run's `[..., quads, lanes]` into planes of bits, filling each byte of a word."""
    if bits == 8:
        target[:] = quads
        return
    by_quad = np.ascontiguousarray(np.moveaxis(quads, -2, 0))
    low = 0
    for width in planes(bits):
        plane = by_quad if width == bits else by_quad >> low & ((1 << width) - 1) * 0x01010101
        for index, (packed, *others) in enumerate(np.split(plane, width)):
            for place, quad in enumerate(others, 1):
                packed |= quad << place * width
            target[..., low + index, :] = packed
        low += width
