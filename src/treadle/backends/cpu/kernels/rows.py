"""Kernels that fetch a row, or some of a row, for each token."""

from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Words,
    given,
    inline,
    words_at,
)
from treadle.backends.cpu.kernels.panels import weight_reader
from treadle.backends.cpu.kernels.tiles import lane, load, store
from treadle.backends.cpu.layouts import ROWS_PER_ITEM, Panels


@inline
def rows_of(item: int, rows: Longs) -> range:
    """The rows of an item, in a kernel that works row by row."""
    return range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, rows[0]))


def embed(layout: Panels) -> Function:
    """Rows of a packed matrix, so that a tied embedding is stored once."""
    weight = weight_reader(layout)

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        ids: Longs,
        weights: Words,
        panel_words: int,
        first: int,
        count: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            index, target = ids[row] - first, out + row * out_stride
            panel, is_here = weights + index // LANES * panel_words, 0 <= index < count
            for feature in range(width):
                target[feature] = (
                    lane(weight(panel, panel_words, feature), index % LANES) if is_here else 0.0
                )

    return kernel


def select() -> Function:
    """For each row, the row of x that `sources` names."""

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


def previous() -> Function:
    """For each row, the row of x before it; for a chunk's first row, its own row of `first`."""

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        row_chunks: Longs,
        x: Floats,
        x_stride: int,
        first: Floats,
        first_stride: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            follows = row > 0 and row_chunks[row - 1] == row_chunks[row]
            source = x + (row - 1) * x_stride if follows else first + row * first_stride
            for at in range(0, width, LANES):
                store(out + row * out_stride + at, load(source + at))

    return kernel


def gather() -> Function:
    """In each row, the features of x that `sources` names. The one past its last is zero."""

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        sources: Words,
        row_experts: Longs,
        x: Floats,
        x_stride: int,
        x_width: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            source, target = words_at(x + row * x_stride), words_at(out + row * out_stride)
            own = sources + (row_experts[row] * width if given(row_experts) else 0)
            for at in range(width):
                target[at] = source[own[at]] * (own[at] < x_width)

    return kernel
