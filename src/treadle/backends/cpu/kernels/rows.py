"""Kernels that work on each token's row by itself."""

from treadle.backends.cpu.kernels import maths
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
from treadle.backends.cpu.kernels.panels import weight_reader
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    fma,
    keep,
    lane,
    load,
    maximum,
    row_sum,
    sqrt,
    store,
    store_bytes,
    store_shorts,
    to_float,
    zeros,
)
from treadle.backends.cpu.layouts import ROWS_PER_ITEM, ByteInputs, Inputs, Panels
from treadle.weights.dense import BF16


@inline
def rows_of(item: int, rows: Longs) -> range:
    return range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, rows[0]))


def embed(layout: Panels) -> Function:
    """Rows of a packed matrix, so that a tied embedding is stored once."""
    weight = weight_reader(layout)

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        tokens: Longs,
        weights: Words,
        panel_words: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            panel = weights + tokens[row] // LANES * panel_words
            place = tokens[row] % LANES
            for feature in range(width):
                out[row * out_stride + feature] = lane(weight(panel, feature), place)

    return kernel


def _record_writer(inputs: Inputs) -> Function:
    @inline
    def write_floats(record: Words, x: Tile) -> None:
        store(record, x)

    @inline
    def write_bfloats(record: Words, x: Tile) -> None:
        bits = as_bits(x)
        store_shorts(record, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16)  # to the nearest even

    if not isinstance(inputs, ByteInputs):
        return write_bfloats if inputs.coding == BF16 else write_floats
    zero, has_sums = inputs.zero, inputs.has_sums
    scale_at, start_at, sum_at = inputs.scale_at, inputs.start_at, inputs.sum_at

    @inline
    def write_bytes(record: Words, x: Tile) -> None:
        scale = maximum(maths.TINY, maths.peak(x) * (1 / 127))
        codes = maths.scale_and_round(x, 1.0 / scale)
        store_bytes(record, codes)
        floats_at(record)[scale_at] = lane(scale)
        total = row_sum(codes)
        if zero:
            record[start_at] = -zero * lane(total)
        if has_sums:
            floats_at(record)[sum_at] = lane(to_float(total) * scale)

    return write_bytes


def prepare(inputs: Inputs) -> Function:
    """Normalize, if there are weights for that, and write the form that a product reads."""
    write = _record_writer(inputs)
    group, record_words, cols = inputs.group, inputs.words, inputs.group // LANES

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        x: Floats,
        x_stride: int,
        width: int,
        groups: int,
        norm: Floats,
        epsilon: float,
        out: Words,
        out_stride: int,
    ) -> None:
        for row in rows_of(item, rows):
            source = x + row * x_stride
            squares = zeros(1, cols)
            for at in range(0, width if given(norm) else 0, group):
                values = keep(load(source + at, cols), width - at, 0.0)
                squares = fma(values, values, squares)
            factor = 1.0 / sqrt(row_sum(squares) / width + epsilon)
            for index in range(groups):
                at = index * group
                values = keep(load(source + at, cols), width - at, 0.0)
                if given(norm):
                    values = values * factor * load(norm + at, cols)
                write(out + row * out_stride + index * record_words, values)

    return kernel


def combine(operation: str) -> Function:
    """The ops of two inputs, where no product could take them in."""
    apply: Function = maths.gate if operation == "gate" else inline(lambda x, y: x + y)

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        left: Floats,
        left_stride: int,
        right: Floats,
        right_stride: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            for at in range(0, width, LANES):
                x, y = load(left + row * left_stride + at), load(right + row * right_stride + at)
                store(out + row * out_stride + at, apply(x, y))

    return kernel


def select() -> Function:
    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        sources: Longs,
        x: Floats,
        x_stride: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            for at in range(0, width, LANES):
                store(out + row * out_stride + at, load(x + sources[row] * x_stride + at))

    return kernel
