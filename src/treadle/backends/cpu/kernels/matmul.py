"""The matmul, with its bias, gate and residual. `strips.py` has its inner loops."""

from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Words,
    floats_at,
    given,
    inline,
    stack_words,
)
from treadle.backends.cpu.kernels.maths import silu
from treadle.backends.cpu.kernels.strips import ROW_WORDS, block_adder
from treadle.backends.cpu.kernels.tiles import column, fma, load, prefetch, store, zeros
from treadle.backends.cpu.layouts import (
    COLS,
    JOB_CELLS,
    Panels,
    ShortPanels,
)


@inline
def job_of(item: int, jobs: Longs, columns: int) -> tuple[int, int, int, int]:
    """An item's place among its job's, and the job's expert, first row and end of rows."""
    index, place = divmod(item, columns)
    job = jobs + index * JOB_CELLS
    return place, job[0], job[1], job[1] + job[2]


def matmul(layout: Panels, is_one_row: bool) -> Function:
    """An item is one job's rows by two panels, one from each half of the matrix.

    A thread's successive items thus read two long streams, which is what memory does best; and in
    a gated matrix, each panel of the gate meets its partner. One row keeps its sums in registers.
    """
    add_block, has_row_scales = block_adder(layout, is_one_row), isinstance(layout, ShortPanels)
    block_depth, block_words = layout.block, layout.block_words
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
        if end_row <= first_row:
            return
        rows = 1 if is_one_row else end_row - first_row
        sums = stack_words(ROW_WORDS) if is_one_row else scratch
        w_stride = columns * panel_words
        panel = weights + expert * COLS * w_stride + first_panel * panel_words
        biases = zeros(1, COLS)
        if given(bias):
            biases = load(bias + first_panel * LANES, COLS, columns * LANES)
        for row in range(rows):
            store(sums + row * ROW_WORDS, zeros(1, COLS) if has_row_scales else biases)

        blocks, out_cols = depth // block_depth, 1 if gated else COLS
        for block in range(blocks):
            # Each row's results are a line of their own, so a few are fetched with each block.
            for row in range(first_row + block, first_row + rows, blocks):
                for col in range(out_cols):
                    at = (first_panel + col * columns) * LANES
                    prefetch(out + row * out_stride + at)
                    if given(residual):
                        prefetch(residual + row * residual_stride + at)
            x_block = x + first_row * x_stride + block * x_block_words
            add_block(sums, rows, panel + block * block_words, w_stride, x_block, x_stride)

        for index in range(rows):
            row, total = first_row + index, load(floats_at(sums + index * ROW_WORDS), COLS)
            if has_row_scales:
                scales = load(floats_at(panel) + (panel_words - LANES), COLS, w_stride)
                total = fma(total, scales, biases)
            for col in range(out_cols):
                at, result = (first_panel + col * columns) * LANES, column(total, col)
                if gated:
                    result = silu(result) * column(total, 1)
                if given(residual):
                    result = result + load(residual + row * residual_stride + at)
                store(out + row * out_stride + at, result)

    return kernel
