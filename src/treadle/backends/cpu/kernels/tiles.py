"""Register tiles: loads, stores, lane-wise arithmetic and shuffles, for any processor.

A tile is a small grid of vectors, and a lane is one 32-bit number of a vector.
The operators + - * / & | ^ << >> work on tiles and scalars. Strides count the pointer's elements.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from treadle.backends.cpu.kernels.language import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    ISA,
    LANES,
    Cells,
    Function,
    TileType,
    call_llvm,
    define,
    primitive,
)

_NO_STRIDE, _ADJACENT = I64(0), I64(LANES)


def _vector_of(pointer: Any) -> Any:
    return FLOATS if pointer.dtype == types.float32 else INTS


def _splat(b: Any, scalar: Any, vector: Any) -> Any:
    if scalar.type != vector.element:
        is_integer = isinstance(scalar.type, ir.IntType)
        convert = b.trunc if vector == INTS else b.sitofp if is_integer else b.fptrunc
        scalar = convert(scalar, vector.element)
    first = b.insert_element(vector(None), scalar, I32(0))
    return b.shuffle_vector(first, vector(None), INTS(None))


def _offset(b: Any, pointer: Any, stride: Any, index: int) -> Any:
    return b.gep(pointer, [b.mul(stride, I64(index))])


def _within(b: Any, col: int, count: Any) -> Any:
    places = INTS(list(range(col * LANES, (col + 1) * LANES)))
    return b.icmp_signed("<", places, _splat(b, count, INTS))


def _read(b: Any, pointer: Any, kind: Any) -> Any:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


@primitive(lambda rows, cols: TileType(FLOATS, rows, cols))
def zeros(b: Any, tile: TileType, rows: Any, cols: Any) -> Any:
    return tile.build(b, lambda r, c: FLOATS(None))


@primitive(lambda pointer, cols=1, stride=0: TileType(_vector_of(pointer), 1, cols))
def load(b: Any, tile: TileType, pointer: Any, cols: Any = 1, stride: Any = _ADJACENT) -> Any:
    """One row of vectors."""
    return tile.build(b, lambda r, c: _read(b, _offset(b, pointer, stride, c), tile.vector))


@primitive(lambda pointer, rows, stride: TileType(_vector_of(pointer), rows, 1))
def load_column(b: Any, tile: TileType, pointer: Any, rows: Any, stride: Any) -> Any:
    return tile.build(b, lambda r, c: _read(b, _offset(b, pointer, stride, r), tile.vector))


def _loader(narrow: Any) -> Function:
    def emit(b: Any, tile: TileType, pointer: Any, cols: Any, stride: Any) -> Any:
        kind = ir.VectorType(narrow, LANES)
        return tile.build(
            b, lambda r, c: b.zext(_read(b, _offset(b, pointer, stride, c), kind), INTS)
        )

    return primitive(lambda pointer, cols, stride: TileType(INTS, 1, cols))(emit)


# (pointer, cols, stride): one row of narrow numbers, each widened to a lane.
load_shorts, load_bytes = _loader(I16), _loader(I8)


@primitive(lambda pointer, cols, stride: TileType(INTS, 1, cols))
def load_float8s(b: Any, tile: TileType, pointer: Any, cols: Any, stride: Any) -> Any:
    """One row of the pairs of bytes that `Float8Panels` hold, as pairs of int16."""
    pairs, shorts = ir.VectorType(I8, 2 * LANES), ir.VectorType(I16, 2 * LANES)

    def cell(r: int, c: int) -> Any:
        codes = b.sext(_read(b, _offset(b, pointer, stride, c), pairs), shorts)
        return b.bitcast(b.shl(b.ashr(codes, shorts(3)), b.and_(codes, shorts(7))), INTS)

    return tile.build(b, cell)


@primitive(lambda pointer, rows=1, stride=0: TileType(_vector_of(pointer), rows, 1))
def spread(b: Any, tile: TileType, pointer: Any, rows: Any = 1, stride: Any = _NO_STRIDE) -> Any:
    """One column: a number for each row, repeated across its vector."""
    return tile.build(
        b, lambda r, c: _splat(b, b.load(_offset(b, pointer, stride, r)), tile.vector)
    )


def _storer(narrow: Any) -> Function:
    def emit(b: Any, _: Any, pointer: Any, cells: Cells, stride: Any = _NO_STRIDE) -> None:
        for r in range(cells.rows):
            for c in range(cells.cols):
                value = cells(r, c)
                value = b.trunc(value, ir.VectorType(narrow, LANES)) if narrow else value
                row = b.bitcast(_offset(b, pointer, stride, r), value.type.as_pointer())
                b.store(value, b.gep(row, [I32(c)]), align=1)

    return primitive(types.void)(emit)


# (pointer, tile, stride between rows); a row's vectors are adjacent.
store, store_shorts, store_bytes = _storer(None), _storer(I16), _storer(I8)


@primitive(types.void)
def store_past_cache(b: Any, _: Any, pointer: Any, cells: Cells) -> None:
    """One aligned row, without first reading its lines. The thread's next atomic orders it."""
    for c in range(cells.cols):
        target = b.bitcast(b.gep(pointer, [I64(c * LANES)]), FLOATS.as_pointer())
        stored = b.store(cells(0, c), target, align=4 * LANES)
        stored.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))


@primitive(lambda pointer, cols, count: TileType(FLOATS, 1, cols))
def load_some(b: Any, tile: TileType, pointer: Any, cols: Any, count: Any) -> Any:
    """The first `count` floats of a row, and zeros after them."""

    def cell(r: int, c: int) -> Any:
        source = b.bitcast(b.gep(pointer, [I64(c * LANES)]), FLOATS.as_pointer())
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return call_llvm(b, name, FLOATS, source, I32(4), _within(b, c, count), FLOATS(None))

    return tile.build(b, cell)


@primitive(types.void)
def store_some(b: Any, _: Any, pointer: Any, cells: Cells, count: Any) -> None:
    """The first `count` floats of a row."""
    for c in range(cells.cols):
        target = b.bitcast(b.gep(pointer, [I64(c * LANES)]), FLOATS.as_pointer())
        name = f"llvm.masked.store.v{LANES}f32.p0"
        call_llvm(b, name, ir.VoidType(), cells(0, c), target, I32(4), _within(b, c, count))


@primitive(types.void)
def prefetch(b: Any, _: Any, pointer: Any) -> None:
    address = b.bitcast(pointer, I8.as_pointer())
    call_llvm(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@primitive(types.void)
def keep_order(b: Any, _: Any) -> None:
    """An empty instruction that LLVM moves no load or prefetch across."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _chosen(b: Any, vectors: list[Any], index: Any) -> Any:
    """One of the vectors. This costs nothing once unrolling has made the index a constant."""
    chosen = vectors[0]
    for place, vector in enumerate(vectors[1:], 1):
        chosen = b.select(b.icmp_signed("==", index, I64(place)), vector, chosen)
    return chosen


@primitive(lambda tile, col: TileType(tile.vector, tile.rows, 1))
def column(b: Any, tile: TileType, cells: Cells, col: Any) -> Any:
    return tile.build(b, lambda r, _: _chosen(b, [cells(r, c) for c in range(cells.cols)], col))


@primitive(lambda tile, row: TileType(tile.vector, 1, tile.cols))
def row_of(b: Any, tile: TileType, cells: Cells, row: Any) -> Any:
    return tile.build(b, lambda _, c: _chosen(b, [cells(r, c) for r in range(cells.rows)], row))


@primitive(lambda tile, row, new: tile)
def with_row(b: Any, tile: TileType, cells: Cells, row: Any, new: Cells) -> Any:
    """The tile with one row replaced."""
    return tile.build(
        b, lambda r, c: b.select(b.icmp_signed("==", row, I64(r)), new(0, c), cells(r, c))
    )


@primitive(lambda tile, index=0: types.float32 if tile.vector == FLOATS else types.int32)
def lane(b: Any, _: Any, cells: Cells, index: Any = _NO_STRIDE) -> Any:
    """One number of the first vector."""
    return b.extract_element(cells(0, 0), index)


@primitive(lambda tile, count, fill: tile)
def keep(b: Any, tile: TileType, cells: Cells, count: Any, fill: Any) -> Any:
    """The first `count` numbers of each row, and `fill` after them."""
    filler = _splat(b, fill, tile.vector)
    return tile.build(b, lambda r, c: b.select(_within(b, c, count), cells(r, c), filler))


def _lanewise(operation: Function, vector: Any) -> tuple[Function, Function]:
    def typer(*arguments: Any) -> TileType | None:
        if not (tiles := [each for each in arguments if isinstance(each, TileType)]):
            return None
        rows, cols = max(tile.rows for tile in tiles), max(tile.cols for tile in tiles)
        return TileType(vector or tiles[0].vector, rows, cols)

    def emit(b: Any, tile: TileType, *arguments: Any) -> Any:
        def operand(each: Any, r: int, c: int) -> Any:
            return each(r, c) if isinstance(each, Cells) else _splat(b, each, tile.vector)

        return tile.build(b, lambda r, c: operation(b, *(operand(a, r, c) for a in arguments)))

    return typer, emit


def lanewise(vector: Any = None) -> Callable[[Function], Function]:
    """Decorate `operation(builder, *vectors)` to work on tiles, broadcasting them and scalars."""

    def decorate(operation: Function) -> Function:
        define(operation, *_lanewise(operation, vector))
        return operation

    return decorate


def _instruction(for_ints: str, for_floats: str = "") -> Function:
    return lambda b, x, y: getattr(b, for_floats if x.type == FLOATS else for_ints)(x, y)


_add = _instruction("add", "fadd")
for _operator, _operation in {
    operator.add: _add,
    operator.sub: _instruction("sub", "fsub"),
    operator.mul: _instruction("mul", "fmul"),
    operator.truediv: _instruction("", "fdiv"),
    operator.and_: _instruction("and_"),
    operator.or_: _instruction("or_"),
    operator.xor: _instruction("xor"),
    operator.lshift: _instruction("shl"),
    operator.rshift: _instruction("lshr"),
}.items():
    define(
        _operator,
        *_lanewise(_operation, None),
        [(TileType, TileType), (TileType, types.Number), (types.Number, TileType)],
    )

to_float = lanewise(FLOATS)(lambda b, x: b.sitofp(x, FLOATS))
as_float = lanewise(FLOATS)(lambda b, x: b.bitcast(x, FLOATS))
as_bits = lanewise(INTS)(lambda b, x: b.bitcast(x, INTS))
sqrt = lanewise()(lambda b, x: call_llvm(b, f"llvm.sqrt.v{LANES}f32", FLOATS, x))
# (tile, like): the first, repeated to the shape of both.
widen = lanewise()(lambda b, x, like: x)
# x * y + z, rounded once wherever the processor can.
fma = lanewise()(lambda b, *xyz: call_llvm(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, *xyz))


def _choice(comparison: str) -> Function:
    def choose(b: Any, x: Any, y: Any) -> Any:
        compare = b.fcmp_ordered if x.type == FLOATS else b.icmp_signed
        return b.select(compare(comparison, x, y), x, y)

    return lanewise()(choose)


# If either argument is NaN, the result is the second.
maximum, minimum = _choice(">"), _choice("<")
if_less = lanewise(FLOATS)(lambda b, x, y, yes, no: b.select(b.fcmp_ordered("<", x, y), yes, no))


@lanewise(FLOATS)
def from_half(b: Any, x: Any) -> Any:
    """The float16 in the low half of each lane."""
    if ISA.machine:
        shorts = b.trunc(x, ir.VectorType(I16, LANES))
        return b.fpext(b.bitcast(shorts, ir.VectorType(ir.HalfType(), LANES)), FLOATS)

    # Without an instruction for it, LLVM would call a library that may be missing.
    def field(mask: int, shift: int) -> Any:
        return b.shl(b.and_(x, INTS(mask)), INTS(shift))

    size = b.bitcast(b.fmul(b.bitcast(field(0x7FFF, 13), FLOATS), FLOATS(F32(2.0**112))), INTS)
    not_finite = b.icmp_signed("==", field(0x7C00, 0), INTS(0x7C00))
    size = b.select(not_finite, b.or_(size, INTS(0x7F800000)), size)
    return b.bitcast(b.or_(size, field(0x8000, 16)), FLOATS)


def _reduction(combine: Function) -> Function:
    def emit(b: Any, tile: TileType, cells: Cells) -> Any:
        def row(r: int, _: int) -> Any:
            x = reduce(lambda x, y: combine(b, x, y), (cells(r, c) for c in range(cells.cols)))
            for bit in reversed(range(LANES.bit_length() - 1)):
                partners = INTS([index ^ (1 << bit) for index in range(LANES)])
                x = combine(b, x, b.shuffle_vector(x, x, partners))
            return x

        return tile.build(b, row)

    return primitive(lambda tile: TileType(tile.vector, tile.rows, 1))(emit)


# Each row's sum or maximum, in all lanes of a column.
row_sum, row_max = _reduction(_add), _reduction(maximum)


def _pick(b: Any, x: Any, y: Any, places: list[int]) -> Any:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(places))(places))


def rearranger(source_of: Callable[[int, int], int]) -> Function:
    """A primitive that fills each place of a row from `source_of(place, length of the row)`.

    The number of a row's vectors is a power of two.
    """

    def emit(b: Any, tile: TileType, cells: Cells) -> Any:
        def moved(r: int) -> Any:
            parts, length = [cells(r, c) for c in range(cells.cols)], cells.cols * LANES
            while parts[1:]:
                both = list(range(2 * parts[0].type.count))
                parts = [_pick(b, x, y, both) for x, y in zip(parts[::2], parts[1::2], strict=True)]
            return _pick(b, parts[0], parts[0], [source_of(at, length) for at in range(length)])

        rows = [moved(r) for r in range(cells.rows)]
        return tile.build(
            b, lambda r, c: _pick(b, rows[r], rows[r], list(range(c * LANES, (c + 1) * LANES)))
        )

    return primitive(lambda tile: tile)(emit)


def _stages(bits: list[int], combine: Function) -> Function:
    """A primitive that has a stage for each bit, in which places that differ in it are combined.

    `combine(builder, own, partner's, whether each lane's place has the bit)` gives a new vector.
    """

    def emit(b: Any, tile: TileType, cells: Cells) -> Any:
        def stage(row: list[Any], bit: int, c: int) -> Any:
            places = range(c * LANES, (c + 1) * LANES)
            other = row[c ^ bit // LANES]
            partners = _pick(b, other, other, [(place ^ bit) % LANES for place in places])
            return combine(b, row[c], partners, [bool(place & bit) for place in places])

        rows = [[cells(r, c) for c in range(tile.cols)] for r in range(tile.rows)]
        for bit in (bit for bit in bits if bit < tile.cols * LANES):
            rows = [[stage(row, bit, c) for c in range(tile.cols)] for row in rows]
        return tile.build(b, lambda r, c: rows[r][c])

    return primitive(lambda tile: tile)(emit)


def sums_across(bits: list[int]) -> Function:
    """A primitive that gives each place the sum over those which differ from it in these bits."""
    return _stages(bits, lambda b, own, partners, _: _add(b, own, partners))


def butterflies_within(block: int) -> Function:
    """A primitive that multiplies each block of a row by Sylvester's matrix of ones and minus ones.

    A row that is shorter than a block counts as one.
    """

    def butterfly(b: Any, own: Any, partners: Any, are_second: list[bool]) -> Any:
        signs = FLOATS([-1.0 if is_second else 1.0 for is_second in are_second])
        return call_llvm(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, own, signs, partners)

    return _stages([1 << n for n in range(block.bit_length() - 1)], butterfly)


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
        number = b.extract_element(numbers, b.extract_element(sources, at))
        moved = b.insert_element(moved, number, at)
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
