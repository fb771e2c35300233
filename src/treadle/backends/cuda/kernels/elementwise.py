"""The elementwise kernel. Its formula is a constant, which the compiler unfolds."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read, row_of, sigmoid, write


@triton.jit
def hadamard_rows(x):
    """The fast Walsh-Hadamard transform of each row.

    Each round takes the sums and differences of neighbours, and deals them to the two halves.
    """
    GROUPS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    for bit in tl.static_range(10):
        if 1 << bit < SIZE:
            even, odd = tl.split(tl.reshape(x, (GROUPS, SIZE // 2, 2)))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (GROUPS, SIZE))
    return x * SIZE**-0.5


@triton.jit
def _unary(NAME: tl.constexpr, x, inside, group):
    if NAME == "mean":
        x = tl.sum(tl.where(inside, x, 0.0), 1, keep_dims=True) / group
    elif NAME == "rotate":
        x = hadamard_rows(x)
    elif NAME == "square":
        x = x * x
    elif NAME == "rsqrt":
        x = 1 / tl.sqrt(x)
    elif NAME == "exp":
        x = tl.exp(tl.where(x > 69, 69.0, x))
    elif NAME == "tanh":
        x = 2 * sigmoid(2 * x) - 1
    elif NAME == "softplus":
        x = tl.where(x < -7, tl.exp(x), tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))))
    elif NAME == "sigmoid":
        x = sigmoid(x)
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


@triton.constexpr_function
def _part(formula, index):
    """An element of a formula, which is given as text: Triton 3.6 has no strings within tuples."""
    import ast  # Triton refuses a global that it cannot hash

    part = (*ast.literal_eval(formula), "")[index]
    return repr(part) if isinstance(part, tuple) else part


@triton.jit
def _value(FORMULA: tl.constexpr, operands, inside, group):
    NAME: tl.constexpr = _part(FORMULA, 0)
    if NAME == "operand":
        value = operands[_part(FORMULA, 1)]
    elif NAME == "number":
        value = tl.full((1, 1), _part(FORMULA, 1), tl.float32)
    else:
        value = _value(_part(FORMULA, 1), operands, inside, group)
        if _part(FORMULA, 2) == "":
            value = _unary(NAME, value, inside, group)
        else:
            value = _binary(NAME, value, _value(_part(FORMULA, 2), operands, inside, group))
    return value


@triton.jit(do_not_specialize=["rows"])
def elementwise(
    rows,
    sources,
    out,
    width,
    FORMULA: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
):
    """A program takes `GROUPS` groups of features, from one row or several."""
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    per_row, places = tl.cdiv(width, GROUP), tl.arange(0, PADDED)[None, :]
    row, columns = index // per_row, index % per_row * GROUP + places
    inside = (row < rows) & (places < GROUP) & (columns < width)
    operands = ()
    for n in tl.static_range(len(sources)):
        operands = operands + (read(row_of(sources[n], row) + columns, inside),)  # noqa: RUF005
    value = _value(FORMULA, operands, inside, GROUP)
    write(row_of(out, row) + columns, tl.broadcast_to(value, (GROUPS, PADDED)), inside)
