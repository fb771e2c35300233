"""Linear attention, token by token and in float32.

A program keeps VALUES columns of a head's state in its registers.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels import head_inputs as inputs
from treadle.backends.cuda.kernels.chunked_delta_rule import end_of_blocks
from treadle.backends.cuda.kernels.common import row_of, wait_for_inputs
from treadle.backends.cuda.kernels.formula import evaluate, fetch
from treadle.backends.cuda.kernels.recurrent import chunk_at


@triton.jit
def _advance(matrix, operands, pieces, row, value, HEAD: tl.constexpr):
    """The state after a token, and that token's results."""
    tiles = inputs.read_operands(operands, pieces, tl.full((1, 1), row, tl.int32), value, HEAD)
    q, k = inputs.queries_and_keys(tiles, HEAD)
    new = tl.trans(inputs.decays(tiles, HEAD)) * matrix
    new += tl.trans(k) * inputs.values(tiles, value, HEAD)
    if HEAD.delta_a is not None:
        a, b = inputs.deltas(tiles, HEAD)
        new += tl.trans(b) * tl.sum(tl.trans(a) * matrix, 0, keep_dims=True)
    return new, tl.sum(tl.trans(q) * (matrix if HEAD.reads_first else new), 0, keep_dims=True)


@triton.jit
def decode_token(
    chunks,
    states,
    operands,
    memory,
    FORMULAS: tl.constexpr,
    HEAD: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
):
    """For chunks of one token, whose results go to the formulas. Loops would cost registers."""
    head, value = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    first, end, state, next_state = chunk_at(chunks, tl.program_id(2), states)
    if first < end:
        pieces = inputs.pieces_of(operands, head)
        cells, inside = inputs.state_cells(head, value, HEAD)
        matrix = tl.load(state + cells, inside, 0.0)
        wait_for_inputs(PDL)
        row, is_value = tl.full((1, 1), first, tl.int32), value < HEAD.value_size
        columns = head * HEAD.value_size + value
        sources = fetch(memory, row, row >= 0, columns, is_value)
        matrix, results = _advance(matrix, operands, pieces, first, value, HEAD)
        tl.store(next_state + cells, matrix, inside)
        evaluate(FORMULAS, memory, [results] + sources, row, columns, is_value)
    else:
        wait_for_inputs(PDL)


@triton.jit
def scan_tokens(
    chunks,
    states,
    operands,
    out,
    HEAD: tl.constexpr,
    VALUES: tl.constexpr,
    AFTER_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
):
    """For chunks of any length, or AFTER_BLOCKS for the tokens that `scan_blocks` has left."""
    head, value = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    pieces = inputs.pieces_of(operands, head)
    cells, inside = inputs.state_cells(head, value, HEAD)
    wait_for_inputs(PDL)
    for chunk in tl.range(tl.program_id(2), tl.load(chunks.count), tl.num_programs(2)):
        first, end, state, next_state = chunk_at(chunks, chunk, states)
        if AFTER_BLOCKS:
            rest = end_of_blocks(first, end, chunks.snapshots)
            first, state = rest, tl.where(rest > first, next_state, state)
        matrix = tl.load(state + cells, inside, 0.0)
        for row in tl.range(first, end, num_stages=3):
            snapshot = tl.load(chunks.snapshots + row)
            matrix, results = _advance(matrix, operands, pieces, row, value, HEAD)
            columns = head * HEAD.value_size + value
            tl.store(row_of(out, row) + columns, results, value < HEAD.value_size)
            if snapshot != 0:
                tl.store(row_of(states, snapshot) + cells, matrix, inside)
        tl.store(next_state + cells, matrix, inside)
