"""The matmul's inner loops, for each kind of panel.

A strip is a few vectors of two panels' weights, which fit in registers. It is unpacked once, and
then stays there while each row of inputs passes (a weight-stationary loop). The rows' sums wait in
memory, so any number of rows costs the same each, and each row's sums are added in the same order.

`block_adder` gives `add_block(sums, rows, w, w_stride, x, x_stride)`, which adds the block of
weights at `w` to the sums of all rows.
"""

from treadle.backends.cpu.kernels import winograd
from treadle.backends.cpu.kernels.dots import (
    dot_bytes,
    dot_shorts,
    narrow_dot,
    odd_bytes,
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
from treadle.backends.cpu.kernels.panels import (
    factor_reader,
    float_reader,
    group_reader,
    half_reader,
    pair_reader,
)
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    as_float,
    fma,
    keep_order,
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
    RUN,
    SUM_VECTORS,
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Panels,
    ShortPanels,
)

# Longer strips save loads and stores, which NEON lacks most; shorter ones overlap better.
STRIP = 8 if ISA.name == "neon-dot" else 4
# A row's sums: float32 totals, those of the group or block so far, and AVX2's pairs of int16.
ROW_WORDS = SUM_VECTORS * LANES
_GROUP_AT, _PAIRS_AT = COLS * LANES, 2 * COLS * LANES
_BOTH_HALVES = 0x00010001
LOOKAHEAD = 768  # words by which prefetches lead the weights that are read
_ROWS_AHEAD = 4  # the inputs of many rows outgrow a small second-level cache


def block_adder(layout: Panels, is_one_row: bool) -> Function:
    if isinstance(layout, DensePanels):
        return _dense_adder(layout)
    if not isinstance(layout, GroupedPanels):
        return _short_adder(layout)
    if layout.narrow_quads and layout.coding.factor_bits and layout.coding.has_offsets:
        return _factored_adder(layout)
    return _grouped_adder(layout, layout.uses_winograd and not is_one_row)


def _strip_reader(layout: Panels, read: Function, vectors: int, length: int) -> Function:
    """Reads `length` of a block's `vectors`, with `read(block, stride, index)`.

    It prefetches as many more. A burst of that would stall, so it is spread over the vectors.
    """
    lines = -(-layout.block_words // 16)
    most, shift = -(-lines // vectors), vectors.bit_length() - 1  # vectors is a power of two

    @inline
    def read_strip(w: Words, w_stride: int, first: int) -> Tile:
        strip = as_bits(zeros(length, COLS))
        keep_order()  # or LLVM would gather a whole block's prefetches
        for at in range(length):
            start, end = (first + at) * lines >> shift, (first + at + 1) * lines >> shift
            for line in range(most):
                if start + line < end:
                    for col in range(COLS):
                        prefetch(w + LOOKAHEAD + col * w_stride + 16 * (start + line))
            strip = with_row(strip, at, as_bits(read(w, w_stride, first + at)))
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
                sums = dot_shorts(sums, pairs, _BOTH_HALVES)
        if (first + length) % narrow:
            store(own + _PAIRS_AT, pairs)
        return sums

    return add_narrowly if narrow else add


def _scaler(starts_at_zero: bool) -> Function:
    """(a group's int32 sums, the weights' scales): their product.

    Sums that start from the bits of the float ROUNDER are that float plus the sum, so one fused
    multiply-add both takes ROUNDER off and scales, exactly.
    """
    if starts_at_zero:
        return inline(lambda sums, scale: to_float(sums) * scale)
    if ISA.machine:
        return inline(lambda sums, scale: fma(as_float(sums), scale, scale * -ROUNDER))
    return inline(lambda sums, scale: (as_float(sums) - ROUNDER) * scale)


def _grouped_adder(layout: GroupedPanels, uses_winograd: bool) -> Function:
    """Weights quantized in groups, times integer inputs."""
    inputs, (codes, term) = layout.inputs, group_reader(layout, COLS)
    steps, groups = layout.block // layout.step, layout.step // inputs.group
    vectors = inputs.scale_at  # of a group
    length = min(winograd.STRIP if uses_winograd else STRIP, vectors)
    strips, widened = vectors // length, max(length, layout.narrow_quads)

    @inline
    def wide_codes(w: Words, w_stride: int, index: int) -> Tile:
        quad = codes(w, w_stride, index >> 1)
        return odd_bytes(quad) if index & 1 else quad & 0x00FF00FF

    read = wide_codes if layout.is_wide else codes
    read_strip = _strip_reader(layout, read, steps * groups * vectors, length)
    prepare = winograd.strip_preparer(inputs, length)
    add = winograd.strip_adder(length) if uses_winograd else _strip_adder(layout, length)
    start_at = inputs.winograd_start_at if uses_winograd else inputs.start_at
    scale_at, sum_at, has_sums = inputs.scale_at, inputs.sum_at, inputs.has_sums
    starts_at_zero = layout.narrow_quads > 0 and not inputs.zero  # there, a start costs an addition
    record_words, scaled = inputs.words, _scaler(starts_at_zero)
    at_once = min(8, groups * strips)  # the longest loop that is unrolled

    @inline
    def add_step(
        sums: Words, rows: int, w: Words, w_stride: int, x: Words, x_stride: int, step: int
    ) -> None:
        correction = as_bits(zeros(1, COLS))
        for outer in range(0, groups * strips, at_once):
            for index in range(outer, outer + at_once):
                group, first = step * groups + index // strips, index % strips * length
                strip = read_strip(w, w_stride, group * vectors + first)
                if uses_winograd:
                    strip, correction = prepare(strip, correction, first)
                scale, offset = term(w, w_stride, group, 0), term(w, w_stride, group, 1)
                for row in range(rows):
                    own, record = sums + row * ROW_WORDS, x + row * x_stride + group * record_words
                    if first == 0:
                        prefetch(record + _ROWS_AHEAD * x_stride + (record_words - 1))
                    whole = load(own + _GROUP_AT, COLS)
                    if first < widened:
                        whole = (
                            whole & 0 if starts_at_zero else widen(spread(record + start_at), whole)
                        )
                    whole = add(whole, own, strip, record + first, first)
                    if first + length == vectors:
                        x_scale, total = (
                            spread(floats_at(record) + scale_at),
                            load(floats_at(own), COLS),
                        )
                        total = fma(scaled(whole - correction, scale), x_scale, total)
                        if has_sums:
                            total = fma(offset, spread(floats_at(record) + sum_at), total)
                        store(own, total)
                    elif (first + length) % widened == 0:
                        store(own + _GROUP_AT, whole)

    @inline
    def add_block(sums: Words, rows: int, w: Words, w_stride: int, x: Words, x_stride: int) -> None:
        for step in range(steps):
            add_step(sums, rows, w, w_stride, x, x_stride, step)

    return add_block


def _factored_adder(layout: GroupedPanels) -> Function:
    """Q2_K, Q4_K and Q5_K under AVX2, where widening a group's sums applies its factor for free.

    A block's sums are thus in units of its scale, until its end.
    """
    inputs, codes = layout.inputs, group_reader(layout, COLS).codes
    half, factor = half_reader(layout, COLS), factor_reader(layout, COLS)
    quads, groups, runs = inputs.group // 4, layout.block // inputs.group, layout.block // RUN
    read_strip = _strip_reader(layout, codes, groups * quads, STRIP)
    record_words, scale_at, sum_at = inputs.words, inputs.scale_at, inputs.sum_at

    @inline
    def add_block(sums: Words, rows: int, w: Words, w_stride: int, x: Words, x_stride: int) -> None:
        unit = half(w, w_stride, 0) + 2.0**-60  # which changes no float16 but zero
        offset_unit = half(w, w_stride, 1) / unit
        for run in range(runs):
            for at_run in range(0, RUN // 4, STRIP):
                group, first = divmod(run * (RUN // 4) + at_run, quads)
                strip = read_strip(w, w_stride, group * quads + first)
                factors = factor(w, w_stride, group)
                factors = factors | factors << 16
                offset = to_float(factor(w, w_stride, groups + group)) * offset_unit
                for row in range(rows):
                    own, record = sums + row * ROW_WORDS, x + row * x_stride + group * record_words
                    if first == 0:
                        prefetch(record + _ROWS_AHEAD * x_stride + (record_words - 1))
                    pairs = load(own + _PAIRS_AT, COLS) if first else factors & 0
                    for at in range(STRIP):
                        pairs = narrow_dot(pairs, row_of(strip, at), spread(record + first + at))
                    if first + STRIP < quads:
                        store(own + _PAIRS_AT, pairs)
                        continue
                    whole = to_float(dot_shorts(pairs & 0, pairs, factors))
                    total = load(floats_at(own + _GROUP_AT), COLS) if group else zeros(1, COLS)
                    total = fma(offset, spread(floats_at(record) + sum_at), total)
                    total = fma(whole, spread(floats_at(record) + scale_at), total)
                    if group < groups - 1:
                        store(own + _GROUP_AT, total)
                    else:
                        store(own, fma(total, unit, load(floats_at(own), COLS)))

    return add_block


def _short_adder(layout: ShortPanels | Float8Panels) -> Function:
    """Weights as int16, times int16."""
    pairs, scale_at = layout.block // 2, layout.inputs.scale_at
    read_strip = _strip_reader(layout, pair_reader(layout, COLS), pairs, STRIP)
    has_scales = isinstance(layout, Float8Panels)

    @inline
    def add_block(sums: Words, rows: int, w: Words, w_stride: int, x: Words, x_stride: int) -> None:
        for first in range(0, pairs, STRIP):
            strip = read_strip(w, w_stride, first)
            for row in range(rows):
                own, record = sums + row * ROW_WORDS, x + row * x_stride
                whole = load(own + _GROUP_AT, COLS) if first else as_bits(zeros(1, COLS))
                for at in range(STRIP):
                    whole = dot_shorts(whole, row_of(strip, at), spread(record + first + at))
                if first + STRIP < pairs:
                    store(own + _GROUP_AT, whole)
                    continue
                scaled = to_float(whole)
                if has_scales:
                    scaled = scaled * load(floats_at(w), COLS, w_stride)
                x_scale = spread(floats_at(record) + scale_at)
                store(own, fma(scaled, x_scale, load(floats_at(own), COLS)))

    return add_block


def _dense_adder(layout: DensePanels) -> Function:
    """Weights as float32, times float32."""
    features = layout.block
    read_strip = _strip_reader(layout, float_reader(layout, COLS), features, STRIP)

    @inline
    def add_block(sums: Words, rows: int, w: Words, w_stride: int, x: Words, x_stride: int) -> None:
        for first in range(0, features, STRIP):
            strip = as_float(read_strip(w, w_stride, first))
            for row in range(rows):
                own, inputs = floats_at(sums + row * ROW_WORDS), floats_at(x + row * x_stride)
                total = load(own, COLS)
                for at in range(STRIP):
                    total = fma(row_of(strip, at), spread(inputs + first + at), total)
                store(own, total)

    return add_block
