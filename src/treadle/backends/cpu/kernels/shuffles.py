"""Primitives that move numbers between the lanes of a tile's rows."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from treadle.backends.cpu.kernels.language import (
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    LANES,
    Cells,
    Function,
    TileType,
    call_llvm,
    primitive,
)


def _pick(b: Any, x: Any, y: Any, places: list[int]) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(places))(places))


def _along_rows(operation: Function) -> Function:
    """Decorate `operation(builder, row)`, which sees a row of 1, 2 or 4 vectors as one."""

    def emit(b: Any, tile: TileType, cells: Cells) -> Any:
        def whole(r: int) -> Any:
            parts = [cells(r, c) for c in range(cells.cols)]
            while parts[1:]:
                both = list(range(2 * parts[0].type.count))
                parts = [_pick(b, x, y, both) for x, y in zip(parts[::2], parts[1::2], strict=True)]
            return operation(b, parts[0])

        rows = [whole(r) for r in range(cells.rows)]
        return tile.build(
            b, lambda r, c: _pick(b, rows[r], rows[r], list(range(c * LANES, (c + 1) * LANES)))
        )

    return primitive(lambda tile: tile)(emit)


def rearranger(source_of: Callable[[int, int], int]) -> Function:
    """A primitive that fills each place of a row from `source_of(place, length of the row)`."""

    def move(b: Any, row: Any) -> Any:
        length = row.type.count
        return _pick(b, row, row, [source_of(place, length) for place in range(length)])

    return _along_rows(move)


def butterflies_within(block: int) -> Function:
    """A primitive that multiplies each block of a row by Sylvester's matrix of ones and minus ones.

    A row that is shorter than a block counts as one.
    """

    def emit(b: Any, tile: TileType, cells: Cells) -> Any:
        def stage(row: list[Any], bit: int, c: int) -> Any:
            if bit >= LANES:
                other = row[c ^ bit // LANES]
                return b.fsub(other, row[c]) if c & bit // LANES else b.fadd(row[c], other)
            signs = tile.vector([-1.0 if place & bit else 1.0 for place in range(LANES)])
            partners = _pick(b, row[c], row[c], [place ^ bit for place in range(LANES)])
            return b.fadd(b.fmul(row[c], signs), partners)

        rows = [[cells(r, c) for c in range(tile.cols)] for r in range(tile.rows)]
        for n in range(min(block, tile.cols * LANES).bit_length() - 1):
            rows = [[stage(row, 1 << n, c) for c in range(tile.cols)] for row in rows]
        return tile.build(b, lambda r, c: rows[r][c])

    return primitive(lambda tile: tile)(emit)


butterflies = butterflies_within(4 * LANES)


def _to_front(b: Any, numbers: Any, is_chosen: Any, mask: Any) -> Any:
    if LANES == 16:
        name = "llvm.experimental.vector.compress.v16f32"
        return call_llvm(b, name, FLOATS, numbers, is_chosen, FLOATS(ir.Undefined))
    # With no instruction for that, LLVM would move a lane at a time. A table has each mask's order.
    orders = [[at for at in range(LANES) if bits >> at & 1] for bits in range(1 << LANES)]
    cells = bytearray(at for order in orders for at in order + [0] * (LANES - len(order)))
    table = cgutils.global_constant(
        b.module, b.module.get_unique_name("orders"), cgutils.make_bytearray(cells)
    )
    order = b.gep(b.bitcast(table, ir.VectorType(I8, LANES).as_pointer()), [mask])
    sources, moved = b.zext(b.load(order, align=1), INTS), numbers
    for at in map(I32, range(LANES)):
        moved = b.insert_element(
            moved, b.extract_element(numbers, b.extract_element(sources, at)), at
        )
    return moved


@primitive(types.int64)
def store_chosen(b: Any, _: Any, pointer: Any, cells: Cells, marks: Cells) -> Any:
    """Store the numbers of a row whose marks are positive, and count them. Others may follow."""
    count = I64(0)
    for c in range(cells.cols):
        is_chosen = b.fcmp_ordered(">", marks(0, c), FLOATS(None))
        mask = b.zext(b.bitcast(is_chosen, ir.IntType(LANES)), I64)
        moved = _to_front(b, b.bitcast(cells(0, c), FLOATS), is_chosen, mask)
        b.store(moved, b.bitcast(b.gep(pointer, [count]), FLOATS.as_pointer()), align=1)
        count = b.add(count, b.ctpop(mask))
    return count
