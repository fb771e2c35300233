"""The matrix product, with its bias, gate and residual.

Every tile shape adds up an output in the same order, so the bits do not depend on the batch.
"""

from treadle.backends.cpu.isa import TileShape
from treadle.backends.cpu.kernels.dots import byte_dot, dot_bfloats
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
from treadle.backends.cpu.kernels.panels import GroupReader, expansion, float_reader, packed_reader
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
from treadle.backends.cpu.layouts import JOB_CELLS, RUN, DensePanels, GroupedPanels, Panels

LOOKAHEAD = 768  # words by which prefetches lead a single pass over the weights


@inline
def job_of(item: int, jobs: Longs, columns: int) -> tuple[int, int, int, int]:
    """An item's place among its job's, and the job's expert, first row and end of rows."""
    index, place = divmod(item, columns)
    job = jobs + index * JOB_CELLS
    return place, job[0], job[1], job[1] + job[2]


def _grouped_step(layout: GroupedPanels, tile: TileShape, reader: GroupReader) -> Function:
    rows, cols = tile
    codes, term = reader.codes, reader.term
    start, add, finish, capacity = byte_dot(layout.coding.level_bits, layout.signed)
    inputs = layout.inputs
    groups, runs, record_words = layout.step // inputs.group, layout.step // RUN, inputs.words
    quads = min(inputs.group, RUN) // 4  # of a group in a run
    at_once = min(quads, capacity)
    zero, has_sums = inputs.zero, inputs.has_sums
    scale_at, start_at, sum_at = inputs.scale_at, inputs.start_at, inputs.sum_at

    @inline
    def add_step(total: Tile, w: Words, w_stride: int, x: Words, x_stride: int, step: int) -> Tile:
        for part in range(groups):
            group = step * groups + part
            record = x + group * record_words
            sums = as_bits(zeros(rows, cols))
            if zero:
                sums = widen(spread(record + start_at, rows, x_stride), sums)
            for run in range(runs):
                x_codes = record + run * quads
                for first in range(0, quads, at_once):
                    partial = start(sums)
                    for quad in range(first, first + at_once):
                        weights = codes(w, w_stride, step * runs + run, part * quads + quad)
                        partial = add(partial, weights, spread(x_codes + quad, rows, x_stride))
                    sums = finish(sums, partial)
            x_scales = spread(floats_at(record) + scale_at, rows, x_stride)
            total = fma(to_float(sums), term(w, w_stride, group, 0) * x_scales, total)
            if has_sums:
                x_sums = spread(floats_at(record) + sum_at, rows, x_stride)
                total = fma(term(w, w_stride, group, 1), x_sums, total)
        return total

    return add_step


def _dense_step(layout: DensePanels, tile: TileShape) -> Function:
    rows, cols = tile
    features, read = layout.step, float_reader(layout, cols)

    @inline
    def add_floats(
        total: Tile, w: Words, w_stride: int, x: Words, x_stride: int, step: int
    ) -> Tile:
        for offset in range(features):
            at = step * features + offset
            total = fma(read(w, w_stride, at), spread(floats_at(x) + at, rows, x_stride), total)
        return total

    @inline
    def add_pairs(total: Tile, w: Words, w_stride: int, x: Words, x_stride: int, step: int) -> Tile:
        for at in range(features // 2):
            weights = load(w + at * LANES, cols, w_stride)
            total = dot_bfloats(total, weights, spread(x + at, rows, x_stride))
        return total

    return add_pairs if layout.paired else add_floats


def product(layout: Panels, tile: TileShape, many_rows: bool) -> Function:
    """An item is one job's rows by `tile.cols` panels, taken from across the whole matrix.

    A thread's successive items thus read several long streams, which is what memory does best;
    and in a gated matrix, each panel of the gate meets its partner.
    """
    rows, cols = tile
    stage: Function = inline(lambda panel, stride, depth, scratch: panel)
    if isinstance(layout, DensePanels):
        add_step = _dense_step(layout, tile)
        steps, block_words = layout.block // layout.step, layout.block_words
    else:
        reader = packed_reader(layout, cols)
        if many_rows:
            stage, reader = expansion(layout, cols)
        add_step = _grouped_step(layout, tile, reader)
        steps, block_words = reader.runs * RUN // layout.step, reader.block_words
    block_depth, step_words = steps * layout.step, layout.step_words
    x_block_words = block_depth * layout.inputs.words // layout.inputs.group
    lines = -(-layout.step // RUN) if many_rows else -(-step_words // 16)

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
        for row in range(first_row, end_row, rows):
            total = zeros(rows, cols)
            if given(bias):
                total = widen(load(bias + first_panel * LANES, cols, columns * LANES), total)
            for block in range(depth // block_depth):
                w_block = w + block * block_words
                x_block = x + row * x_stride + block * x_block_words
                for step in range(steps):
                    for col in range(cols):
                        for line in range(lines):
                            prefetch(ahead + col * w_stride + 16 * line)
                    ahead = ahead + pace
                    total = add_step(total, w_block, w_stride, x_block, x_stride, step)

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
