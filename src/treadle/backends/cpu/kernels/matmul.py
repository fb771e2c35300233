"""The matmul, with its bias, gate and residual.

Every tile shape adds up an output in the same order, so the bits do not depend on the batch.
"""

from treadle.backends.cpu.isa import TileShape
from treadle.backends.cpu.kernels.dots import byte_dot, dot_of_byte_sums, dot_shorts
from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    floats_at,
    given,
    inline,
)
from treadle.backends.cpu.kernels.maths import silu
from treadle.backends.cpu.kernels.panels import (
    GroupReader,
    expansion,
    float_reader,
    packed_reader,
    pair_reader,
)
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    column,
    fma,
    load,
    load_column,
    prefetch,
    spread,
    store_rows,
    to_float,
    widen,
    zeros,
)
from treadle.backends.cpu.kernels.winograd import BUNDLE
from treadle.backends.cpu.layouts import (
    JOB_CELLS,
    RUN,
    DensePanels,
    Float8Panels,
    GroupedPanels,
    Panels,
    ShortPanels,
)

LOOKAHEAD = 768  # words by which prefetches lead a single pass over the weights
_LEAST_PASSES = 6  # over a panel, for many rows


@inline
def job_of(item: int, jobs: Longs, columns: int) -> tuple[int, int, int, int]:
    """An item's place among its job's, and the job's expert, first row and end of rows."""
    index, place = divmod(item, columns)
    job = jobs + index * JOB_CELLS
    return place, job[0], job[1], job[1] + job[2]


def _fetcher(lines: int, tile: TileShape, parts: int) -> Function:
    """Prefetches a step's lines, given which of its parts has come.

    One row waits for memory, and is stalled by a burst, so its lines are spread over the parts.
    """
    cols, parts = tile.cols, parts if tile.rows == 1 else 1

    @inline
    def fetch(ahead: Words, stride: int, part: int) -> None:
        if part < parts:
            for line in range(-(-part * lines // parts), -(-(part + 1) * lines // parts)):
                for col in range(cols):
                    prefetch(ahead + col * stride + 16 * line)

    return fetch


def _quad_adder(codes: Function, add: Function, rows: int, uses_winograd: bool) -> Function:
    """Adds one quad, which is four consecutive inputs, times its weights to the sums."""

    @inline
    def add_quad(
        sums: Tile, w: Words, w_stride: int, place: tuple[int, int], x: Words, x_stride: int
    ) -> Tile:
        run, quad = place
        weights, inputs = codes(w, w_stride, run, quad), spread(x, rows, x_stride)
        if not uses_winograd or (quad & BUNDLE - 1) > 1:
            return add(sums, weights, inputs)
        if quad & 1:  # which went with the one before
            return sums
        next_weights, next_inputs = codes(w, w_stride, run, quad + 1), spread(x + 1, rows, x_stride)
        return dot_of_byte_sums(sums, weights, next_inputs, next_weights, inputs)

    return add_quad


def _grouped_step(
    layout: GroupedPanels, tile: TileShape, reader: GroupReader, lines: int, uses_winograd: bool
) -> Function:
    rows, cols = tile
    start, add, finish, capacity = byte_dot(layout.coding.level_bits, layout.signed)
    inputs, term = layout.inputs, reader.term
    add_quad = _quad_adder(reader.codes, add, rows, uses_winograd)
    groups, runs, record_words = layout.step // inputs.group, layout.step // RUN, inputs.words
    quads = min(inputs.group, RUN) // 4  # of a group in a run
    fetch = _fetcher(lines, tile, layout.step // 4)
    at_once = min(quads, capacity)
    terms, winograd_start_at = layout.coding.terms, inputs.winograd_start_at
    zero, has_sums = inputs.zero, inputs.has_sums
    scale_at, start_at, sum_at = inputs.scale_at, inputs.start_at, inputs.sum_at

    @inline
    def add_step(
        total: Tile, w: Words, w_stride: int, x: Words, x_stride: int, step: int, ahead: Words
    ) -> Tile:
        for part in range(groups):
            group = step * groups + part
            record = x + group * record_words
            sums = as_bits(zeros(rows, cols))
            if uses_winograd:
                correction = as_bits(term(w, w_stride, group, terms))
                sums = spread(record + winograd_start_at, rows, x_stride) - correction
            elif zero:
                sums = widen(spread(record + start_at, rows, x_stride), sums)
            for run in range(runs):
                x_codes = record + run * quads
                for first in range(0, quads, at_once):
                    partial = start(sums)
                    for quad in range(first, first + at_once):
                        fetch(ahead, w_stride, (part * runs + run) * quads + quad)
                        place = step * runs + run, part * quads + quad
                        partial = add_quad(partial, w, w_stride, place, x_codes + quad, x_stride)
                    sums = finish(sums, partial)
            x_scales = spread(floats_at(record) + scale_at, rows, x_stride)
            total = fma(to_float(sums), term(w, w_stride, group, 0) * x_scales, total)
            if has_sums:
                x_sums = spread(floats_at(record) + sum_at, rows, x_stride)
                total = fma(term(w, w_stride, group, 1), x_sums, total)
        return total

    return add_step


def _dense_step(layout: DensePanels, tile: TileShape, lines: int) -> Function:
    rows, cols = tile
    features, read = layout.step, float_reader(layout, cols)
    fetch = _fetcher(lines, tile, features)

    @inline
    def add_floats(
        total: Tile, w: Words, w_stride: int, x: Words, x_stride: int, step: int, ahead: Words
    ) -> Tile:
        for offset in range(features):
            fetch(ahead, w_stride, offset)
            inputs = spread(floats_at(x) + offset, rows, x_stride)
            total = fma(read(w, w_stride, offset), inputs, total)
        return total

    return add_floats


def _short_step(layout: ShortPanels | Float8Panels, tile: TileShape, lines: int) -> Function:
    (rows, cols), pairs, scale_at = tile, layout.step // 2, layout.inputs.scale_at
    read, has_scales = pair_reader(layout, cols), isinstance(layout, Float8Panels)
    fetch = _fetcher(lines, tile, pairs)

    @inline
    def add_shorts(
        total: Tile, w: Words, w_stride: int, x: Words, x_stride: int, step: int, ahead: Words
    ) -> Tile:
        sums = as_bits(zeros(rows, cols))
        for first in range(0, pairs, 8):
            for pair in range(first, first + 8):
                fetch(ahead, w_stride, pair)
                sums = dot_shorts(sums, read(w, w_stride, pair), spread(x + pair, rows, x_stride))
        floats = to_float(sums)
        if has_scales:
            floats = floats * load(floats_at(w), cols, w_stride)
        return fma(floats, spread(floats_at(x) + scale_at, rows, x_stride), total)

    return add_shorts


def matmul(layout: Panels, tile: TileShape, many_rows: bool) -> Function:
    """An item is one job's rows by `tile.cols` panels, taken from across the whole matrix.

    A thread's successive items thus read several long streams, which is what memory does best;
    and in a gated matrix, each panel of the gate meets its partner.
    """
    rows, cols = tile
    stage: Function = inline(lambda panel, stride, depth, scratch: panel)
    has_row_scales, step_words = isinstance(layout, ShortPanels), layout.step_words
    lines = -(-step_words // (16 * _LEAST_PASSES if many_rows else 16))
    steps, block_words = 1, step_words
    if isinstance(layout, ShortPanels | Float8Panels):
        add_step = _short_step(layout, tile, lines)
    elif isinstance(layout, DensePanels):
        add_step = _dense_step(layout, tile, lines)
    else:
        reader = packed_reader(layout, cols)
        if many_rows:
            stage, reader = expansion(layout, cols)
        add_step = _grouped_step(layout, tile, reader, lines, many_rows and layout.uses_winograd)
        steps, block_words = reader.runs * RUN // layout.step, reader.block_words
    block_depth = steps * layout.step
    x_block_words = block_depth * layout.inputs.words // layout.inputs.group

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
        bias: Floats,
        gated: int,
        residual: Floats,
        residual_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        first_panel, expert, first_row, end_row = job_of(item, jobs, columns)
        passes, w_stride = (end_row - first_row + rows - 1) // rows, columns * panel_words
        if not passes:
            return
        panel = weights + expert * cols * w_stride + first_panel * panel_words
        w = stage(panel, w_stride, depth, scratch)
        # One pass prefetches just ahead of itself. Several share out the next item's weights.
        pace = (step_words + passes - 1) // passes
        ahead = panel + (LOOKAHEAD if passes == 1 and not many_rows else panel_words)
        biases = zeros(1, cols)
        if given(bias):
            biases = load(bias + first_panel * LANES, cols, columns * LANES)
        for row in range(first_row, end_row, rows):
            total = zeros(rows, cols) if has_row_scales else widen(biases, zeros(rows, cols))
            for block in range(depth // block_depth):
                w_block = w + block * block_words
                x_block = x + row * x_stride + block * x_block_words
                for step in range(steps):
                    total = add_step(total, w_block, w_stride, x_block, x_stride, step, ahead)
                    ahead = ahead + pace
            if has_row_scales:
                scales = load(floats_at(w) + (panel_words - LANES), cols, w_stride)
                total = fma(total, scales, biases)

            for col in range(cols):
                at = (first_panel + col * columns) * LANES
                result = column(total, col)
                if gated:
                    if col >= cols // 2:
                        break
                    result = silu(result) * column(total, col + cols // 2)
                if given(residual):
                    source = residual + row * residual_stride + at
                    result = result + load_column(source, rows, residual_stride)
                store_rows(out + row * out_stride + at, result, out_stride, end_row - row)

    return kernel
