"""The types that kernels are written with, and the means of adding a primitive to Numba."""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from treadle.backends.cpu.isa import ISA_VARIABLE, ISAS

ISA = ISAS[os.environ[ISA_VARIABLE]]
LANES = ISA.lanes
I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (8, 16, 32, 64)), ir.FloatType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)

# Annotations. Those of a kernel's parameters say how it reads its arguments.
Words = Annotated[Any, types.CPointer(types.int32)]
Floats = Annotated[Any, types.CPointer(types.float32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Tile = Any
Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)


def inline(function: _F) -> _F:
    """Decorate a helper of kernels. Numba must not compile it alone, as it would for the host."""
    return cast(_F, njit(inline="always")(function))


class TileType(types.Type):  # type: ignore[misc]
    """`rows` x `cols` vectors, held in registers."""

    def __init__(self, vector: Any, rows: int, cols: int) -> None:
        self.vector, self.rows, self.cols = vector, rows, cols
        super().__init__(f"Tile({vector}, {rows}, {cols})")

    def build(self, b: Any, cell: Callable[[int, int], Any]) -> Any:
        cells = [cell(r, c) for r in range(self.rows) for c in range(self.cols)]
        return cgutils.pack_array(b, cells)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows * tile.cols))


class Cells:
    """A tile as an emitter sees it. One row or one column broadcasts."""

    def __init__(self, b: Any, tile: TileType, value: Any) -> None:
        self.rows, self.cols = tile.rows, tile.cols
        self._vectors = [b.extract_value(value, i) for i in range(tile.rows * tile.cols)]

    def __call__(self, row: int, col: int) -> Any:
        return self._vectors[row % self.rows * self.cols + col % self.cols]


def define(key: Any, typer: Function, emit: Function, overloads: Sequence[Any] = ()) -> None:
    """Teach Numba the callable `key`.

    `typer(*arguments)` gives the result's type, and sees constant integers as their values.
    `emit(builder, result type, *arguments)` gives the result, and sees integers as int64.
    """

    class Typing(AbstractTemplate):  # type: ignore[misc]
        prefer_literal = True

        def generic(self, arguments: Any, keywords: Any) -> Any:
            result = typer(*(getattr(each, "literal_value", each) for each in arguments))
            return None if result is None else result(*arguments)

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        def operand(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Integer):
                return context.cast(b, value, kind, types.int64)
            return Cells(b, kind, value) if isinstance(kind, TileType) else value

        result = emit(b, signature.return_type, *map(operand, signature.args, values))
        return context.get_dummy_value() if signature.return_type == types.void else result

    Typing.key = key
    infer_global(key, types.Function(Typing))
    for arguments in overloads or [[types.VarArg(types.Any)]]:
        lower_builtin(key, *arguments)(lower)


def primitive(result: Any) -> Callable[[Function], Function]:
    """Decorate an emitter. `result` is its result's type, or a typer."""

    def decorate(emit: Function) -> Function:
        define(emit, (lambda *_: result) if isinstance(result, types.Type) else result, emit)
        return emit

    return decorate


def call_llvm(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def _pointer_cast(element: Any) -> Function:
    def emit(b: Any, result: Any, pointer: Any) -> Any:
        target = (F32 if element == types.float32 else ir.IntType(element.bitwidth)).as_pointer()
        return (b.inttoptr if pointer.type == I64 else b.bitcast)(pointer, target)

    return primitive(types.CPointer(element))(emit)


floats_at, words_at, shorts_at, longs_at = map(
    _pointer_cast, (types.float32, types.int32, types.int16, types.int64)
)
define(
    operator.add,
    lambda pointer, _: pointer if isinstance(pointer, types.CPointer) else None,
    lambda b, result, pointer, offset: b.gep(pointer, [offset]),
    [(types.CPointer, types.Integer)],
)


@primitive(types.CPointer(types.int32))
def stack_words(b: Any, result: Any, count: Any) -> Any:
    """Memory for up to 256 words, which becomes registers if it is used at constant places."""
    return b.bitcast(cgutils.alloca_once(b, ir.ArrayType(INTS, 256 // LANES)), I32.as_pointer())


@primitive(types.boolean)
def given(b: Any, result: Any, pointer: Any) -> Any:
    """Whether an optional argument is there."""
    return cgutils.is_not_null(b, pointer)


@primitive(lambda table, count, row: types.UniTuple(types.CPointer(types.float32), count))
def rows_at(b: Any, result: Any, table: Any, count: Any, row: Any) -> Any:
    """A pointer to this row of each array, from a table of their addresses and strides."""

    def pointer(index: int) -> Any:
        address, stride = (b.load(b.gep(table, [I64(2 * index + n)])) for n in (0, 1))
        return b.gep(b.inttoptr(address, F32.as_pointer()), [b.mul(row, stride)])

    return cgutils.pack_array(b, [pointer(index) for index in range(result.count)])


@primitive(types.int32)
def unaligned_word(b: Any, _: Any, address: Any) -> Any:
    return b.load(b.inttoptr(address, I32.as_pointer()), align=1)
