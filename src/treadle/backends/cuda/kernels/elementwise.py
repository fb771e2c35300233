"""The elementwise kernel, for formulas that no other kernel takes along."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import wait_for_inputs
from treadle.backends.cuda.kernels.formula import evaluate, fetch


@triton.jit(do_not_specialize=["rows"])
def elementwise(
    rows,
    memory,
    width,
    FORMULAS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes `GROUPS` groups of features, from one row or several."""
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    per_row, places = tl.cdiv(width, GROUP), tl.arange(0, PADDED)[None, :]
    row, columns = index // per_row, index % per_row * GROUP + places
    inside = (row < rows) & (places < GROUP) & (columns < width)
    wait_for_inputs(PDL)
    operands = fetch(memory, row, row < rows, columns, inside)
    evaluate(FORMULAS, memory, operands, row, columns, inside)
