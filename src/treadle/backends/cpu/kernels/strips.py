"""The matmul's inner loops, for each kind of panel.

A strip is a few vectors of two panels' weights, which fit in registers. It is unpacked once, and
then stays there while each row of inputs passes (a weight-stationary loop). The rows' sums wait in
memory, so any number of rows costs the same each, and each row's sums are added in the same order.

Each maker gives `add_step(sums, rows, w, w_stride, x, x_stride, step, ahead)`, which adds one step
of the block at `w` to the sums of all rows, and prefetches as many weights at `ahead`.
"""

from treadle.backends.cpu.kernels import winograd
from treadle.backends.cpu.kernels.dots import (
    dot_bytes,
    dot_shorts,
    narrow_dot,
    odd_bytes,
    widen_pairs,
)
from treadle.backends.cpu.kernels.language import (
    ISA,
    LANES,
    Function,
    Tile,
    Words,
    floats_at,
    inline,
)
from treadle.backends.cpu.kernels.maths import ROUNDER
from treadle.backends.cpu.kernels.panels import float_reader, group_reader, pair_reader
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    as_float,
    fma,
    load,
    prefetch,
    row_of,
    spread,
    store,
    to_float,
    widen,
    with_row,
    zeros,
)
from treadle.backends.cpu.layouts import (
    COLS,
    SUM_VECTORS,
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Panels,
    ShortPanels,
)

# Longer strips save loads and stores, which NEON lacks most; shorter ones overlap better.
STRIP = 8 if ISA.name == "neon-dot" else 4
# A row's sums: float32 totals, int32 sums of the group so far, and AVX2's pairs of int16 sums.
ROW_WORDS = SUM_VECTORS * LANES
_GROUP_AT, _PAIRS_AT = COLS * LANES, 2 * COLS * LANES
_ROWS_AHEAD = 4  # the inputs of many rows outgrow a small second-level cache


def _strip_reader(layout: Panels, read: Function, vectors: int, length: int) -> Function:
    """Reads `length` of a step's `vectors`, with `read(block, stride, step, index)`.

    A burst of prefetches would stall, so a strip's cache lines are spread over its vectors.
    """
    step_words = layout.step_words
    lines = -(-step_words * length // vectors // 16)

    @inline
    def read_strip(w: Words, w_stride: int, step: int, first: int, ahead: Words) -> Tile:
        strip = as_bits(zeros(length, COLS))
        upcoming = ahead + first * step_words // vectors
        for at in range(length):
            for line in range(-(-at * lines // length), -(-(at + 1) * lines // length)):
                for col in range(COLS):
                    prefetch(upcoming + col * w_stride + 16 * line)
            strip = with_row(strip, at, as_bits(read(w, w_stride, step, first + at)))
        return strip

    return read_strip


def _strip_adder(layout: GroupedPanels, length: int) -> Function:
    """(a row's int32 sums, its memory, a strip, its inputs, its place): adds their products."""
    dot, narrow = dot_shorts if layout.is_wide else dot_bytes, layout.narrow_quads

    @inline
    def add(sums: Tile, own: Words, strip: Tile, inputs: Words, first: int) -> Tile:
        for at in range(length):
            sums = dot(sums, row_of(strip, at), spread(inputs + at))
        return sums

    @inline
    def add_narrowly(sums: Tile, own: Words, strip: Tile, inputs: Words, first: int) -> Tile:
        pairs = load(own + _PAIRS_AT, COLS)
        for at in range(length):
            if (first + at) % narrow == 0:
                pairs = pairs & 0
            pairs = narrow_dot(pairs, row_of(strip, at), spread(inputs + at))
            if (first + at + 1) % narrow == 0:
                sums = widen_pairs(sums, pairs)
        if (first + length) % narrow:
            store(own + _PAIRS_AT, pairs)
        return sums

    return add_narrowly if narrow else add


def grouped_step(layout: GroupedPanels, uses_winograd: bool) -> Function:
    """Weights quantized in groups, times integer inputs.

    A group's int32 sum starts from the bits of the float ROUNDER, so it is that float plus the
    sum. One fused multiply-add then both takes ROUNDER off and scales, exactly.
    """
    inputs, (codes, term) = layout.inputs, group_reader(layout, COLS)
    groups, vectors = layout.step // inputs.group, inputs.scale_at  # of a step, and of a group
    length = min(winograd.STRIP if uses_winograd else STRIP, vectors)
    strips, widened = vectors // length, max(length, layout.narrow_quads)

    @inline
    def read(w: Words, w_stride: int, step: int, index: int) -> Tile:
        return codes(w, w_stride, step * groups * vectors + index)

    @inline
    def read_wide(w: Words, w_stride: int, step: int, index: int) -> Tile:
        quad = codes(w, w_stride, (step * groups * vectors + index) >> 1)
        return odd_bytes(quad) if index & 1 else quad & 0x00FF00FF

    read_strip = _strip_reader(
        layout, read_wide if layout.is_wide else read, groups * vectors, length
    )
    prepare = winograd.strip_preparer(inputs, length)
    add = winograd.strip_adder(length) if uses_winograd else _strip_adder(layout, length)
    start_at = inputs.winograd_start_at if uses_winograd else inputs.start_at
    scale_at, sum_at, has_sums = inputs.scale_at, inputs.sum_at, inputs.has_sums
    record_words, has_fma = inputs.words, ISA.machine is not None
    starts_at_zero = layout.narrow_quads and not inputs.zero  # there, a start costs an addition

    @inline
    def add_step(
        sums: Words,
        rows: int,
        w: Words,
        w_stride: int,
        x: Words,
        x_stride: int,
        step: int,
        ahead: Words,
    ) -> None:
        correction = as_bits(zeros(1, COLS))
        for index in range(groups * strips):
            group, first = step * groups + index // strips, index % strips * length
            strip = read_strip(w, w_stride, step, index * length, ahead)
            if uses_winograd:
                strip, correction = prepare(strip, correction, first)
            scale, offset = term(w, w_stride, group, 0), term(w, w_stride, group, 1)
            for row in range(rows):
                own, record = sums + row * ROW_WORDS, x + row * x_stride + group * record_words
                if first == 0:
                    prefetch(record + _ROWS_AHEAD * x_stride + (record_words - 1))
                whole = load(own + _GROUP_AT, COLS)
                if first < widened:
                    whole = whole & 0 if starts_at_zero else widen(spread(record + start_at), whole)
                whole = add(whole, own, strip, record + first, first)
                if first + length == vectors:
                    if starts_at_zero:
                        scaled = to_float(whole) * scale
                    elif has_fma:
                        scaled = fma(as_float(whole - correction), scale, scale * -ROUNDER)
                    else:
                        scaled = (as_float(whole) - ROUNDER) * scale
                    x_scale = spread(floats_at(record) + scale_at)
                    total = fma(scaled, x_scale, load(floats_at(own), COLS))
                    if has_sums:
                        total = fma(offset, spread(floats_at(record) + sum_at), total)
                    store(own, total)
                elif (first + length) % widened == 0:
                    store(own + _GROUP_AT, whole)

    return add_step


def short_step(layout: ShortPanels | Float8Panels) -> Function:
    """Weights as int16, times int16."""
    pairs, scale_at = layout.step // 2, layout.inputs.scale_at
    read_pair, has_scales = pair_reader(layout, COLS), isinstance(layout, Float8Panels)
    read = inline(lambda w, stride, step, pair: read_pair(w, stride, pair))
    read_strip = _strip_reader(layout, read, pairs, STRIP)

    @inline
    def add_step(
        sums: Words,
        rows: int,
        w: Words,
        w_stride: int,
        x: Words,
        x_stride: int,
        step: int,
        ahead: Words,
    ) -> None:
        for first in range(0, pairs, STRIP):
            weights = read_strip(w, w_stride, step, first, ahead)
            for row in range(rows):
                own, record = sums + row * ROW_WORDS, x + row * x_stride
                whole = load(own + _GROUP_AT, COLS) if first else as_bits(zeros(1, COLS))
                for at in range(STRIP):
                    whole = dot_shorts(whole, row_of(weights, at), spread(record + first + at))
                if first + STRIP < pairs:
                    store(own + _GROUP_AT, whole)
                    continue
                scaled = to_float(whole)
                if has_scales:
                    scaled = scaled * load(floats_at(w), COLS, w_stride)
                x_scale = spread(floats_at(record) + scale_at)
                store(own, fma(scaled, x_scale, load(floats_at(own), COLS)))

    return add_step


def dense_step(layout: DensePanels) -> Function:
    """Weights as float32, times float32."""
    features, read_feature = layout.step, float_reader(layout, COLS)
    read = inline(lambda w, stride, step, feature: read_feature(w, stride, feature))
    read_strip = _strip_reader(layout, read, features, STRIP)

    @inline
    def add_step(
        sums: Words,
        rows: int,
        w: Words,
        w_stride: int,
        x: Words,
        x_stride: int,
        step: int,
        ahead: Words,
    ) -> None:
        for first in range(0, features, STRIP):
            weights = as_float(read_strip(w, w_stride, step, first, ahead))
            for row in range(rows):
                own, inputs = floats_at(sums + row * ROW_WORDS), floats_at(x + row * x_stride)
                total = load(own, COLS)
                for at in range(STRIP):
                    total = fma(row_of(weights, at), spread(inputs + first + at), total)
                store(own, total)

    return add_step
