"""Evaluating elementwise formulas on a tile, in any kernel.

A formula is a constant, which the compiler unfolds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import Strided, read, row_of, sigmoid, write
from treadle.graph import ops


@dataclass(frozen=True)
class Formula:
    """A function of other formulas.

    The constant is a "number" itself, the group of a "mean" or "rotate", the index of an "operand",
    or that of the target of a "store". The result of each of a "sequence" becomes the next operand.
    """

    name: str
    arguments: tuple["Formula", ...] = ()
    constant: float = 0

    @classmethod
    def of(cls, op: ops.Elementwise, operands: Sequence["Formula"]) -> "Formula":
        """An op's formula, with these in place of its operands."""

        def written_out(formula: ops.Formula) -> Formula:
            match formula:
                case "number", number:
                    return cls("number", (), number)
                case "operand", int(index):
                    return operands[index]
            group = op.group if formula[0] in ("mean", "rotate") else 0
            return cls(formula[0], tuple(map(written_out, formula[1:])), group)

        return written_out(op.formula)

    def __repr__(self) -> str:
        constant = [self.constant] if self.constant or not self.arguments else []
        return f"{self.name}({', '.join(map(repr, [*self.arguments, *constant]))})"


class Source(NamedTuple):
    """An operand in memory, which may be read through tables."""

    array: Strided  # not `values`, which Triton 3.6 takes for those of the tuple
    rows: Any = None  # which of its rows each row reads
    columns: Any = None  # a `Strided` of the column that each reads; a negative one gives zero
    column_rows: Any = None  # which row of `columns` each row takes


class FormulaMemory(NamedTuple):
    """Where a formula's operands come from, and where its results go."""

    sources: tuple[Source, ...]
    targets: tuple[Strided, ...]


@triton.constexpr_function
def nth(items, index):
    """An item of a constant. Triton 3.6 loses track of one that it takes from a tuple itself."""
    return items[index]


@triton.constexpr_function
def constant(value):
    """An attribute of a constant, in the form in which Triton 3.6 can pass it on."""
    return value


@triton.constexpr_function
def count(items):
    """The length of a constant. Triton 3.6 cannot take that of a tuple with a None in it."""
    return len(items)


@triton.constexpr_function
def _padded(size):
    return 1 << (size - 1).bit_length()


@triton.constexpr_function
def _argument(formula, index):
    return formula.arguments[index]


@triton.constexpr_function
def _arity(formula):
    return len(formula.arguments)


@triton.jit
def hadamard_rows(x, GROUP: tl.constexpr = 0):
    """The fast Walsh-Hadamard transform of each row, or of each group of its features.

    A round is a sum over pairs, which stays in registers or takes one shuffle in any layout.
    """
    SHAPE: tl.constexpr = x.shape
    SIZE: tl.constexpr = GROUP if GROUP else x.shape[1]
    is_second = tl.arange(0, 2)[None, :, None] == 1
    for bit in tl.static_range(10):
        if 1 << bit < SIZE:
            pairs = tl.reshape(x, (x.numel >> bit + 1, 2, 1 << bit))
            sums = tl.sum(pairs, 1, keep_dims=True)
            x = tl.reshape(sums + tl.where(is_second, -2.0, 0.0) * pairs, SHAPE)
    return x * SIZE**-0.5


@triton.jit
def _mean(x, inside, GROUP: tl.constexpr):
    """A group is a power of two, or else the whole of a row of the tile that is inside."""
    x = tl.where(inside, x, 0.0)
    if x.shape[1] < 2 * GROUP:
        means = tl.sum(x, 1, keep_dims=True)
    else:
        groups = tl.reshape(x, (x.numel // GROUP, GROUP))
        sums = tl.broadcast_to(tl.sum(groups, 1, keep_dims=True), groups.shape)
        means = tl.reshape(sums, x.shape)
    return means * (1 / GROUP)


@triton.jit
def _unary(NAME: tl.constexpr, x):
    if NAME == "square":
        x = x * x
    elif NAME == "rsqrt":
        x = tl.rsqrt(x)
    elif NAME == "exp":
        x = tl.exp(tl.where(x > 69, 69.0, x))
    elif NAME == "tanh":
        x = 2 * sigmoid(2 * x) - 1
    elif NAME == "softplus":
        x = tl.where(x < -7, tl.exp(x), tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))))
    elif NAME == "sigmoid":
        x = sigmoid(x)
    elif NAME == "exact_gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))
    else:
        tl.static_assert(NAME == "silu")
        x = x * sigmoid(x)
    return x


@triton.jit
def _binary(NAME: tl.constexpr, x, y):
    if NAME == "add":
        x = x + y
    elif NAME == "subtract":
        x = x - y
    elif NAME == "multiply":
        x = x * y
    elif NAME == "minimum":
        x = tl.where(y < x, y, x)
    else:
        tl.static_assert(NAME == "maximum")
        x = tl.where(y > x, y, x)
    return x


@triton.jit
def value_of(FORMULA: tl.constexpr, operands, inside):
    """One formula's result. It is only as wide as its operands are."""
    NAME: tl.constexpr = FORMULA.name
    CONSTANT: tl.constexpr = FORMULA.constant
    if NAME == "operand":
        value = operands[CONSTANT]
    elif NAME == "number":
        value = tl.full((1, 1), CONSTANT, tl.float32)
    else:
        value = value_of(_argument(FORMULA, 0), operands, inside)
        if NAME == "mean":
            value = _mean(value, inside, CONSTANT)
        elif NAME == "rotate":
            value = hadamard_rows(tl.broadcast_to(value, inside.shape), CONSTANT)
        elif _arity(FORMULA) == 2:
            value = _binary(NAME, value, value_of(_argument(FORMULA, 1), operands, inside))
        elif NAME != "store":
            value = _unary(NAME, value)
    return value


@triton.jit
def span_columns(index, width, SPAN: tl.constexpr):
    """The columns of a tile that takes SPAN features of a row, and which of them are real."""
    places = tl.arange(0, _padded(SPAN))[None, :]
    columns = index * SPAN + places
    return columns, (places < SPAN) & (columns < width)


@triton.jit
def _row_of(array, table, rows, is_row):
    return row_of(array, rows if table is None else tl.load(table + rows, is_row, 0))


@triton.jit
def fetch(memory, rows, is_row, columns, inside):
    """The tiles of a formula's sources. `is_row` masks `rows`, and `inside` the whole tile."""
    return [_fetch_one(source, rows, is_row, columns, inside) for source in memory.sources]


@triton.jit
def _fetch_one(source, rows, is_row, columns, inside):
    if source.columns is not None:
        places = _row_of(source.columns, source.column_rows, rows, is_row)
        columns = tl.load(places + columns, inside, -1)
        inside = columns >= 0
    return read(_row_of(source.array, source.rows, rows, is_row) + columns, inside)


@triton.jit
def evaluate(SEQUENCE: tl.constexpr, memory, operands, rows, columns, inside):
    """Compute a sequence of formulas on a 2-D tile, with its stores, and give the last result.

    The operands are a list: the tiles that the kernel has computed, and then those from `fetch`.
    Each row of the tile must hold whole groups.
    """
    for n in tl.static_range(_arity(SEQUENCE)):
        value = _step(_argument(SEQUENCE, n), memory, operands, rows, columns, inside)
        operands = operands + [value]
    return operands[len(operands) - 1]


@triton.jit
def _step(FORMULA: tl.constexpr, memory, operands, rows, columns, inside):
    value = tl.broadcast_to(value_of(FORMULA, operands, inside), inside.shape)
    if FORMULA.name == "store":
        write(row_of(memory.targets[FORMULA.constant], rows) + columns, value, inside)
    return value
