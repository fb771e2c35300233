"""The chunked delta rule: linear attention for prompts, on tensor cores.

A prompt is cut into blocks of TOKENS tokens. With V for a block's values and S for the state before
it, one product gives both the tokens' results and what they recall of the state with `delta_a`:

    [results, recalled] = readers @ S + scores @ V
    S = decays * S + writers @ [V, recalled]

The four matrices do not depend on S, so `summarize_blocks` works them out for all blocks at once.
`scan_blocks` then goes through each chunk's blocks in order. Products are in tf32, and sums and the
state in float32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels import head_inputs as inputs
from treadle.backends.cuda.kernels.common import row_of, wait_for_inputs
from treadle.backends.cuda.kernels.recurrent import chunk_at

TOKENS = tl.constexpr(16)  # longer blocks would not fit in registers
_LEAST_DECAY = tl.constexpr(2.0**-32)  # leaves nothing of the state that float32 would show
_MOST_GROWTH = tl.constexpr(96.0)  # in bits, of a key that is divided by decays


class BlockSummaries(NamedTuple):
    """The matrices of each block and head. There is a row a token, and with deltas a second."""

    decays: Any  # [keys]
    scores: Any  # [rows, rows], of which only the columns for V are written
    readers: Any  # [rows, keys]
    writers: Any  # [keys, rows]


@triton.jit
def end_of_blocks(first, end, snapshots):
    """Where a chunk's whole blocks end. One with snapshots has none, as they need each state."""
    length = (end - first) // TOKENS * TOKENS
    return first + tl.where(tl.load(snapshots + first, length > 0, 0) == 0, length, 0)


@triton.jit
def _rounded(x):
    """The nearest tf32. Tensor cores would cut the last bits off, and so shrink every product."""
    bits = x.to(tl.int32, bitcast=True)
    raised = tl.maximum(bits + 0x1000, bits)  # a NaN must not wrap around
    return (raised & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _dot(x, y, total=None):
    return tl.dot(_rounded(x), _rounded(y), total)


@triton.jit
def _running_sums(x):
    """Down each column. Triton 3.6 crashes on the cumulative sum of a single one."""
    if x.shape[1] == 1:
        token = tl.arange(0, TOKENS)
        sums = tl.sum(tl.where(token[None, :] <= token[:, None], tl.trans(x), 0.0), 1)[:, None]
    else:
        sums = tl.cumsum(x, 0)
    return sums


@triton.jit
def _row(x, token):
    return tl.sum(tl.where(tl.arange(0, TOKENS)[:, None] == token, x, 0.0), 0, keep_dims=True)


@triton.jit
def _scores_around(pivot, x, x_logs, y, y_logs):
    x *= tl.exp2(tl.minimum(x_logs - pivot, 0.0))
    return _dot(x, tl.trans(y * tl.exp2(tl.minimum(pivot - y_logs, _MOST_GROWTH))))


@triton.jit
def _scores(x, y, steps, logs, READS_FIRST: tl.constexpr):
    """Each token's x times the y of each token so far, and times the decays between the two.

    `steps` has the logarithms of the decays, and `logs` their running sums. If x READS_FIRST, it
    meets neither its own token's decay nor its y.
    """
    token, x_logs = tl.arange(0, TOKENS)[:, None], logs - steps if READS_FIRST else logs
    if logs.shape[1] == 1:
        scores = _dot(x, tl.trans(y)) * tl.exp2(tl.minimum(x_logs - tl.trans(logs), 0.0))
    else:
        # The decays between two tokens are split at a pivot, into a factor of x and one of y. The
        # latter is a division, so strong decays need a new pivot every few tokens.
        scores = _scores_around(0.0, x, x_logs, y, logs)
        span = tl.fdiv(_MOST_GROWTH, tl.maximum(-tl.min(steps), 1.0)).to(tl.int32)
        for first in tl.range(span, TOKENS, span, num_stages=1):
            later = _scores_around(_row(logs, first - 1), x, x_logs, y, logs)
            scores = tl.where(token >= first, later, scores)
    return tl.where(tl.arange(0, TOKENS)[None, :] + READS_FIRST <= token, scores, 0.0)


@triton.jit
def _inverse_of_one_minus(lower):
    """For a strictly lower triangle. Each round joins the inverses of pairs of diagonal blocks.

    The shorter way, by the powers of the triangle, loses all its digits if a token repeats.
    """
    apart = tl.arange(0, TOKENS)[:, None] ^ tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0))
    for level in tl.static_range(1, TOKENS):
        if 1 << level < TOKENS:
            between = tl.where(apart >> level == 1, lower, 0.0)
            inverse = _dot(_dot(inverse, between), inverse, inverse)
    return inverse


@triton.jit
def _addresses(summaries, index, row, column, HEAD: tl.constexpr):
    """Of a summary's decays, and of these rows of its scores, readers and transposed writers."""
    ROWS: tl.constexpr = HEAD.summary_rows * TOKENS
    KEYS: tl.constexpr = HEAD.padded_keys
    index, key = index.to(tl.int64), tl.arange(0, KEYS)[None, :]
    return (
        summaries.decays + index * KEYS + key,
        summaries.scores + index * ROWS * ROWS + (row * ROWS + column),
        summaries.readers + index * ROWS * KEYS + (row * KEYS + key),
        summaries.writers + index * ROWS * KEYS + (key * ROWS + row),
    )


@triton.jit
def _store_rows(addresses, scores, readers, writers):
    tl.store(addresses[1], _rounded(scores))
    tl.store(addresses[2], _rounded(readers))
    tl.store(addresses[3], _rounded(writers))


@triton.jit
def summarize_blocks(chunks, states, operands, summaries, HEAD: tl.constexpr, PDL: tl.constexpr):
    """A program takes one head of the block, if any, that starts in its own TOKENS rows."""
    head, last = tl.program_id(0), (tl.program_id(1) + 1) * TOKENS - 1
    index, pieces = tl.program_id(1) * tl.num_programs(0) + head, inputs.pieces_of(operands, head)
    first, end, _, _ = chunk_at(chunks, tl.load(chunks.of_rows + last), states)
    is_in_block = last < end_of_blocks(first, end, chunks.snapshots)
    wait_for_inputs(PDL)
    if not is_in_block:
        return
    token, start = tl.arange(0, TOKENS)[:, None], last - (last - first) % TOKENS
    tiles = inputs.read_operands(operands, pieces, start + token, token, HEAD)
    steps = tl.log2(tl.maximum(inputs.decays(tiles, HEAD), _LEAST_DECAY))
    logs = _running_sums(steps)
    whole = _row(logs, TOKENS - 1)
    addresses = _addresses(summaries, index, token, tl.trans(token), HEAD)
    tl.store(addresses[0], tl.exp2(whole))

    q, k = inputs.queries_and_keys(tiles, HEAD)
    scores = _scores(q, k, steps, logs, HEAD.reads_first)
    readers = q * tl.exp2(logs - steps if HEAD.reads_first else logs)
    if HEAD.delta_a is not None:
        a, b = inputs.deltas(tiles, HEAD)
        a_on_k = _scores(a, k, steps, logs, True)
        q_on_b = _scores(q, b, steps, logs, HEAD.reads_first)
        # What a token recalls depends on what those before it have recalled.
        inverse = _inverse_of_one_minus(_scores(a, b, steps, logs, True))
        delta_scores = _dot(inverse, a_on_k)
        delta_readers = _dot(inverse, a * tl.exp2(logs - steps))
        below = _addresses(summaries, index, TOKENS + token, tl.trans(token), HEAD)
        _store_rows(below, delta_scores, delta_readers, b * tl.exp2(whole - logs))
        scores, readers = _dot(q_on_b, delta_scores, scores), _dot(q_on_b, delta_readers, readers)
    _store_rows(addresses, scores, readers, k * tl.exp2(whole - logs))


@triton.jit
def scan_blocks(
    chunks,
    states,
    operands,
    summaries,
    out,
    HEAD: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program keeps VALUES columns of a head's state, transposed, for a chunk at a time."""
    head, value = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    pieces = inputs.pieces_of(operands, head)
    cells, inside = inputs.state_cells(head, value, HEAD)
    places = tl.arange(0, HEAD.summary_rows * TOKENS)
    down, across = places[:, None], places[None, :]
    wait_for_inputs(PDL)
    for chunk in tl.range(tl.program_id(2), tl.load(chunks.count), tl.num_programs(2)):
        first, end, state, next_state = chunk_at(chunks, chunk, states)
        end = end_of_blocks(first, end, chunks.snapshots)
        if first < end:
            matrix = tl.trans(tl.load(state + cells, inside, 0.0))
            for start in tl.range(first, end, TOKENS, num_stages=3):
                index, row = tl.num_programs(1) * (start // TOKENS) + head, start + down % TOKENS
                decays, scores, readers, writers = _addresses(summaries, index, down, across, HEAD)
                tiles = inputs.read_operands(operands, pieces, row, value, HEAD)
                values = tl.trans(_rounded(inputs.values(tiles, value, HEAD)))
                reads = tl.dot(values, tl.trans(tl.load(scores, across < TOKENS, 0.0)))
                reads = tl.dot(_rounded(matrix), tl.trans(tl.load(readers)), reads)
                results = row_of(out, row) + head * HEAD.value_size + value
                tl.store(results, tl.trans(reads), (down < TOKENS) & (value < HEAD.value_size))
                written = tl.where(across < TOKENS, values, _rounded(reads))
                matrix = tl.dot(written, tl.load(writers), matrix * tl.load(decays))
            tl.store(next_state + cells, tl.trans(matrix), inside)
