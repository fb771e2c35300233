"""Matmuls with a trellis (EXL3), which is decoded on the way. `TrellisPanels` has the layout.

A weight's level is a hash of its state, which is the last 16 bits of its ring up to that weight.
Both kernels add up the same integers, so the bits do not depend on the batch.
"""

from treadle.backends.cpu.kernels import dots
from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    floats_at,
    inline,
    shorts_at,
)
from treadle.backends.cpu.kernels.matmul import job_of
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.strips import LOOKAHEAD
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    column,
    fma,
    from_half,
    lane,
    load,
    load_column,
    prefetch,
    rearranger,
    row_sum,
    spread,
    store,
    to_float,
    zeros,
)
from treadle.backends.cpu.layouts import RUN, RowRecords, TrellisPanels
from treadle.weights import trellis
from treadle.weights.trellis import FOLD_FLIP, FOLD_MASK, MUL1_SLOPE, MUL1_START, RING

WIDTH = 2 * LANES  # of a panel's words; each lane serves two outputs
FOLD_UNIT = 2.0**-13
_FRACTIONS, _LEADING_ONES = 0x03FF03FF, 0x04000400

# The ring goes on from the lane before, and from a tile's last lane to its first.
_from_lane_before = rearranger(lambda place, _: place & ~7 | (place - 1) & 7)
# From all tiles' first eight outputs and then their last eight, to the outputs in order.
_in_output_order = rearranger(lambda at, length: at // 16 * 8 + at % 8 + at // 8 % 2 * length // 2)


def _hasher(layout: TrellisPanels) -> Function:
    """(block, tile row, position in a lane's 32): the hash of its state."""
    halves = layout.coding.pair_bits  # 16-bit pieces that a lane has of each tile row
    multiplier, addend = layout.coding.multiplier, layout.coding.addend

    # Shifts stand for divisions here, whose longer code would stop LLVM from unrolling the loops.
    @inline
    def half(block: Words, index: int) -> Tile:
        return load(block + (index >> 1) * WIDTH, 2) >> (~index & 1) * 16 & 0xFFFF

    @inline
    def hashed(block: Words, row: int, position: int) -> Tile:
        last_bit = ((position + 1) * halves >> 1) - 1
        at = row * halves + (last_bit >> 4)
        earlier = (
            half(block, at - 1)
            if last_bit >> 4
            else _from_lane_before(half(block, at + halves - 1))
        )
        state = (earlier << 16 | half(block, at)) >> (~last_bit & 15) & 0xFFFF
        return state * multiplier + addend

    return hashed


@inline
def _byte_sum(hashes: Tile) -> Tile:
    return dots.dot_byte_sums(as_bits(zeros(1, 2)), hashes, dots.NARROW_ONES)


@inline
def _folded(hashes: Tile) -> Tile:
    """The sum of two float16, exactly. The mask leaves each with one of four exponents."""
    significands = hashes & FOLD_MASK & _FRACTIONS ^ (FOLD_FLIP & _FRACTIONS | _LEADING_ONES)
    return dots.dot_shorts(as_bits(zeros(1, 2)), significands, dots.signed_powers(hashes))


def _adder(layout: TrellisPanels, rows: int) -> Function:
    """Adds a group's integer sums to the outputs so far."""
    is_linear = layout.coding.codebook == "mul1"
    slope, start = (MUL1_SLOPE, MUL1_START) if is_linear else (FOLD_UNIT, 0.0)
    scale_at, sum_at = layout.inputs.scale_at, layout.inputs.sum_at

    @inline
    def add(sums: Tile, record: Words, x_stride: int, out: Floats, stride: int, group: int) -> None:
        scales = spread(floats_at(record) + scale_at, rows, x_stride) * slope
        offsets = spread(floats_at(record) + sum_at, rows, x_stride) * start
        values = fma(to_float(_in_output_order(sums)), scales, offsets)
        for col in range(4):
            total = column(values, col)
            if group:
                total = total + load_column(out + col * LANES, rows, stride)
            store(out + col * LANES, total, stride)

    return add


def _group_summers(
    layout: TrellisPanels, rows: int, expands: bool, uses_winograd: bool
) -> tuple[Function, Function]:
    """Two stages for a group of inputs: one for each panel, and one for each tile of rows."""
    hashed, block_words = _hasher(layout), layout.block_words
    is_linear = layout.coding.codebook == "mul1"
    level: Function = _byte_sum if is_linear else _folded
    level_mask = -1 if is_linear else 0xFFFF
    blocks, lines = layout.inputs.group // RUN, -(-block_words // 16)
    pairs = layout.inputs.group // 8  # in a quarter of a group
    later = pairs * 2 * WIDTH  # where the second quarter's levels start

    @inline
    def fetch_ahead(block: Words) -> None:
        for line in range(lines):
            prefetch(block + LOOKAHEAD + 16 * line)

    @inline
    def expand(words: Words, scratch: Words) -> None:
        """To pairs of 16-bit levels, for two neighbouring inputs."""
        for index in range(blocks):
            block = words + index * block_words
            fetch_ahead(block)
            for row in range(2):
                for quarter in range(4):
                    for step in range(4):
                        at, pair = 8 * quarter + 2 * step, quarter + 4 * (step & 1)
                        first = level(hashed(block, row, at)) & level_mask
                        levels = first | level(hashed(block, row, at + 1)) << 16
                        place = (2 * index + row) * 16 + 2 * pair + (step >> 1)
                        store(scratch + place * WIDTH, levels)

    @inline
    def sum_expanded(words: Words, scratch: Words, record: Words, x_stride: int) -> Tile:
        sums = as_bits(zeros(rows, 4))
        for pair in range(blocks * RUN // 2):
            levels = load(scratch + pair * 2 * WIDTH, 4)
            sums = dots.dot_shorts(sums, levels, spread(record + pair, rows, x_stride))
        return sums

    @inline
    def expand_and_cross(words: Words, scratch: Words) -> None:
        expand(words, scratch)
        crossed = as_bits(zeros(1, 4))
        for at in range(0, later, 2 * WIDTH):
            crossed = dots.dot_shorts(crossed, load(scratch + at, 4), load(scratch + later + at, 4))
        store(scratch + 4 * later, crossed)

    @inline
    def sum_winograd(words: Words, scratch: Words, record: Words, x_stride: int) -> Tile:
        """The first half goes Winograd's way: a x + b y = (a + y)(b + x) - a b - x y.

        That trades a multiplication for two additions, which keeps both kinds of unit busy.
        No codebook has a level above 32,552, so adding an input stays within 16 bits.
        """
        crossed = as_bits(zeros(rows, 1))
        for at in range(0, pairs, LANES):
            x = load_column(record + at, rows, x_stride)
            y = load_column(record + pairs + at, rows, x_stride)
            crossed = dots.dot_shorts(crossed, x, y)
        sums = 0 - row_sum(crossed) - load(scratch + 4 * later, 4)
        for pair in range(pairs):
            a, b = load(scratch + pair * 2 * WIDTH, 4), load(scratch + later + pair * 2 * WIDTH, 4)
            x = spread(record + pair, rows, x_stride)
            y = spread(record + pairs + pair, rows, x_stride)
            sums = dots.dot_of_short_sums(sums, a, y, b, x)
            for quarter in range(2, 4):
                at = quarter * pairs + pair
                levels = load(scratch + at * 2 * WIDTH, 4)
                sums = dots.dot_shorts(sums, levels, spread(record + at, rows, x_stride))
        return sums

    @inline
    def add_linear(sums: Tile, hashes: Tile, record: Words, at: int) -> Tile:
        """A level is the sum of a hash's bytes, so one dot product decodes and multiplies."""
        return dots.dot_byte_sums(sums, hashes, dots.spread_narrow(shorts_at(record) + at))

    @inline
    def add_folded(sums: Tile, hashes: Tile, record: Words, at: int) -> Tile:
        x = as_bits(zeros(1, 1)) + (shorts_at(record)[at] & 0xFFFF)
        return dots.dot_shorts(sums, _folded(hashes), x)

    add_weighted = add_linear if is_linear else add_folded

    @inline
    def sum_hashes(words: Words, scratch: Words, record: Words, x_stride: int) -> Tile:
        low = high = as_bits(zeros(1, 2))
        for index in range(blocks):
            block = words + index * block_words
            fetch_ahead(block)
            for row in range(2):
                for quarter in range(4):
                    for step in range(4):
                        at = (2 * index + row) * 16 + step % 2 + 2 * quarter + step // 2 * 8
                        position = 8 * quarter + step
                        low = add_weighted(low, hashed(block, row, position), record, at)
                        high = add_weighted(high, hashed(block, row, position + 4), record, at)
        store(scratch, low)
        store(scratch + WIDTH, high)
        return load(scratch, 4)

    if not expands:
        return inline(lambda words, scratch: None), sum_hashes
    return (expand_and_cross, sum_winograd) if uses_winograd else (expand, sum_expanded)


def _tile_adder(layout: TrellisPanels, rows: int, expands: bool, uses_winograd: bool) -> Function:
    """Adds a group to this many rows, or to the fewer that are `left`, in a tile of that size."""
    if not rows:
        return inline(lambda words, scratch, record, x_stride, out, out_stride, group, left: None)
    sum_group, add = _group_summers(layout, rows, expands, uses_winograd)[1], _adder(layout, rows)
    add_fewer = _tile_adder(layout, rows - 1, expands, uses_winograd)

    @inline
    def add_tile(
        words: Words,
        scratch: Words,
        record: Words,
        x_stride: int,
        out: Floats,
        out_stride: int,
        group: int,
        left: int,
    ) -> None:
        if left >= rows:
            add(
                sum_group(words, scratch, record, x_stride),
                record,
                x_stride,
                out,
                out_stride,
                group,
            )
        else:
            add_fewer(words, scratch, record, x_stride, out, out_stride, group, left)

    return add_tile


def matmul(layout: TrellisPanels, rows: int, uses_winograd: bool) -> Function:
    """An item is one job's rows by one panel, in tiles of up to this many rows."""
    stage = _group_summers(layout, rows, rows > 1, uses_winograd)[0]
    add_tile = _tile_adder(layout, rows, rows > 1, uses_winograd)
    size, record_words = layout.inputs.group, layout.inputs.words
    group_words = size // RUN * layout.block_words

    def kernel(
        item: int,
        scratch: Words,
        jobs: Longs,
        x: Words,
        x_stride: int,
        weights: Words,
        panel_words: int,
        depth: int,
        columns: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        panel, expert, first_row, end_row = job_of(item, jobs, columns)
        for group in range(depth // size if end_row > first_row else 0):
            words = weights + (expert * columns + panel) * panel_words + group * group_words
            stage(words, scratch)
            for row in range(first_row, end_row, rows):
                record = x + row * x_stride + group * record_words
                for coming in range(rows, 2 * rows if row + rows < end_row else 0):
                    for line in range(0, record_words + 15, 16):
                        prefetch(record + coming * x_stride + line)
                target = out + row * out_stride + panel * 2 * WIDTH
                add_tile(words, scratch, record, x_stride, target, out_stride, group, end_row - row)

    return kernel


def embed(layout: RowRecords) -> Function:
    """Rows of an embedding that is coded as a trellis, row by row."""
    bits, (multiplier, _) = layout.coding.bits, trellis.HASHES["mul1"]

    @inline
    def fresh_bits(stream: Words, position: int) -> int:
        at, shift = divmod(position * bits, 16)
        both: int = stream[at] & 0xFFFF | stream[at + 1] << 16
        return both >> shift & (1 << bits) - 1

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        ids: Longs,
        weights: Words,
        panel_words: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            for ring in range(width // RING):
                record = shorts_at(weights + ids[row] * panel_words) + ring * (1 + 16 * bits)
                scale, state = lane(from_half(as_bits(zeros(1, 1)) + record[0])), 0
                for position in range(-16, RING):
                    state = (state << bits | fresh_bits(record + 1, position % RING)) & 0xFFFF
                    hashed = state * multiplier
                    pairs = (hashed & 0xFF00FF) + (hashed >> 8 & 0xFF00FF)
                    level = (pairs & 0xFFFF) + (pairs >> 16)  # the sum of the hash's four bytes
                    value = (level * MUL1_SLOPE + MUL1_START) * scale
                    out[row * out_stride + ring * RING + position % RING] = value

    return kernel
