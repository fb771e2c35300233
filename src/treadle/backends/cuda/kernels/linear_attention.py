"""Linear attention: the scan, token by token, and the chunked delta rule on tensor cores.

The chunked form cuts a prompt into blocks of TOKENS tokens. A block acts on the state S as one
token does, with matrices in place of vectors. With V for its values,

    results = queries @ S + scores @ V
    S = decays * S + delta_b.T @ (delta_a @ S) + keys.T @ V

`summarize_blocks` works those matrices out for all blocks at once, as they do not depend on S.
`scan_blocks` then goes through each chunk's blocks, and `scan_tokens` through what is left over.

All three compute the op's inputs themselves. `HEAD` has a formula of the `operands` for each.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read, row_of, wait_for_inputs
from treadle.backends.cuda.kernels.formula import Formula, constant, nth, value_of
from treadle.backends.cuda.kernels.recurrent import chunk_at

Kind = Literal["scalar", "key vector", "value vector"]  # what an operand has for each head
_LEAST_DECAY = tl.constexpr(2.0**-32)  # leaves nothing of the state that float32 would show
_MOST_GROWTH = tl.constexpr(96.0)  # in bits, of a key that is divided by decays


@dataclass(frozen=True)
class Head:
    """The constants of a layer: the sizes of a head, and a formula for each of the op's inputs."""

    key_size: int
    value_size: int
    padded_keys: int  # the width of a tile
    reads_first: bool
    queries: Formula
    keys: Formula
    values: Formula
    decays: Formula
    delta_a: Formula | None
    delta_b: Formula | None
    kinds: tuple[Kind, ...]  # of the operands

    @property
    def parts(self) -> int:
        """The rows of a block's summary for each token."""
        return 2 if self.delta_a else 1


class HeadOperand(NamedTuple):
    """Rows that are cut into pieces, of which each head reads one."""

    x: Any  # a `Strided`
    pieces: Any  # each head's, or None if they are in the order of the heads


class BlockSummaries(NamedTuple):
    """The matrices of each block and head, laid out with the summed dimension last."""

    decays: Any  # [keys]
    scores: Any  # [rows, rows], of which only the columns of the values are written
    readers: Any  # [rows, keys]
    writers: Any  # [keys, rows]


@triton.jit
def _pieces(operands, head):
    """The piece of each operand that a head reads."""
    return [head if each.pieces is None else tl.load(each.pieces + head) for each in operands]


@triton.jit
def _read_operands(operands, pieces, row, value, HEAD: tl.constexpr):
    """A tile of each operand, for a column of rows. The compiler drops those that go unused."""
    key, tiles = tl.arange(0, HEAD.padded_keys)[None, :], ()
    for n in tl.static_range(len(pieces)):
        start = row_of(operands[n].x, row)
        if nth(HEAD.kinds, n) == "scalar":
            tile = read(start + pieces[n], True)
        elif nth(HEAD.kinds, n) == "key vector":
            tile = read(start + pieces[n] * HEAD.key_size + key, key < HEAD.key_size)
        else:
            tile = read(start + pieces[n] * HEAD.value_size + value, value < HEAD.value_size)
        tiles = tiles + (tile,)
    return tiles


@triton.jit
def _key_vectors(FORMULA: tl.constexpr, tiles, HEAD: tl.constexpr):
    is_key = tl.arange(0, HEAD.padded_keys)[None, :] < HEAD.key_size
    return tl.where(is_key, value_of(FORMULA, tiles, is_key), 0.0)


@triton.jit
def _queries_and_keys(tiles, HEAD: tl.constexpr):
    queries = _key_vectors(constant(HEAD.queries), tiles, HEAD)
    return queries, _key_vectors(constant(HEAD.keys), tiles, HEAD)


@triton.jit
def _deltas(tiles, HEAD: tl.constexpr):
    delta_a = _key_vectors(constant(HEAD.delta_a), tiles, HEAD)
    return delta_a, _key_vectors(constant(HEAD.delta_b), tiles, HEAD)


@triton.jit
def _decays(tiles, HEAD: tl.constexpr):
    """One column wide if a head's keys all decay alike."""
    is_key = tl.arange(0, HEAD.padded_keys)[None, :] < HEAD.key_size
    decays = value_of(constant(HEAD.decays), tiles, is_key)
    if decays.shape[1] > 1:
        decays = tl.where(is_key, decays, 1.0)
    return decays


@triton.jit
def _values(tiles, value, HEAD: tl.constexpr):
    is_value = value < HEAD.value_size
    return tl.where(is_value, value_of(constant(HEAD.values), tiles, is_value), 0.0)


@triton.jit
def _state_cells(head, key, value, HEAD: tl.constexpr):
    """Where a tile lies in a state, and which of its cells are real."""
    cells = (head * HEAD.key_size + key) * HEAD.value_size + value
    return cells, (key < HEAD.key_size) & (value < HEAD.value_size)


@triton.jit
def _end_of_blocks(first, end, snapshots, TOKENS: tl.constexpr):
    """Where a chunk's whole blocks end. One with snapshots has none, as they need each state."""
    length = (end - first) // TOKENS * TOKENS
    return first + tl.where(tl.load(snapshots + first, length > 0, 0) == 0, length, 0)


@triton.jit
def scan_tokens(
    chunks,
    states,
    operands,
    out,
    HEAD: tl.constexpr,
    VALUES: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program keeps VALUES columns of a head's state in its registers, for a chunk at a time.

    Unless TOKENS is 0, it goes on from where `scan_blocks` has stopped.
    """
    head, value = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    pieces = _pieces(operands, head)
    cells, inside = _state_cells(head, tl.arange(0, HEAD.padded_keys)[:, None], value, HEAD)
    for index in tl.range(tl.program_id(2), tl.load(chunks.count), tl.num_programs(2)):
        first, end, state, next_state = chunk_at(chunks, index, states)
        if TOKENS:
            rest = _end_of_blocks(first, end, chunks.snapshots, TOKENS)
            first, state = rest, tl.where(rest > first, next_state, state)
            wait_for_inputs(PDL)
        matrix = tl.load(state + cells, inside, 0.0)  # an earlier step has written it
        wait_for_inputs(PDL)
        for row in tl.range(first, end, num_stages=STAGES):
            tiles = _read_operands(operands, pieces, tl.full((1, 1), row, tl.int32), value, HEAD)
            snapshot = tl.load(chunks.snapshots + row)
            q, k = _queries_and_keys(tiles, HEAD)
            new = tl.trans(_decays(tiles, HEAD)) * matrix + tl.trans(k) * _values(
                tiles, value, HEAD
            )
            if HEAD.delta_a is not None:
                a, b = _deltas(tiles, HEAD)
                new += tl.trans(b) * tl.sum(tl.trans(a) * matrix, 0, keep_dims=True)
            result = tl.sum(tl.trans(q) * (matrix if HEAD.reads_first else new), 0, keep_dims=True)
            results = row_of(out, row) + head * HEAD.value_size + value
            tl.store(results, result, value < HEAD.value_size)
            matrix = new
            if snapshot != 0:
                tl.store(row_of(states, snapshot) + cells, matrix, inside)
        tl.store(next_state + cells, matrix, inside)
    wait_for_inputs(PDL)


@triton.jit
def _rounded(x):
    """The nearest tf32. Tensor cores would cut the last bits off, and so shrink every product."""
    bits = x.to(tl.int32, bitcast=True)
    return (tl.maximum(bits + 0x1000, bits) & -0x2000).to(tl.float32, bitcast=True)  # NaN stays


@triton.jit
def _dot(x, y, total=None):
    return tl.dot(_rounded(x), _rounded(y), total, input_precision="tf32")


@triton.jit
def _running_sums(x):
    """Down each column. Triton 3.6 crashes on the cumulative sum of a single one."""
    if x.shape[1] == 1:
        token = tl.arange(0, x.shape[0])
        sums = tl.sum(tl.where(token[None, :] <= token[:, None], tl.trans(x), 0.0), 1)[:, None]
    else:
        sums = tl.cumsum(x, 0)
    return sums


@triton.jit
def _scores_around(pivot, x, x_logs, y, y_logs):
    x *= tl.exp2(tl.minimum(x_logs - pivot, 0.0))
    return _dot(x, tl.trans(y * tl.exp2(tl.minimum(pivot - y_logs, _MOST_GROWTH))))


@triton.jit
def _scores(x, y, steps, logs, IS_BEFORE: tl.constexpr):
    """Each token's x times each earlier token's y, and times the decays between the two.

    `steps` has the logarithms of the decays, and `logs` their running sums. If x IS_BEFORE its own
    token's update, it meets neither that token's decay nor its y.
    """
    TOKENS: tl.constexpr = x.shape[0]
    token = tl.arange(0, TOKENS)[:, None]
    x_logs = logs - steps if IS_BEFORE else logs
    if logs.shape[1] == 1:
        scores = _dot(x, tl.trans(y)) * tl.exp2(tl.minimum(x_logs - tl.trans(logs), 0.0))
    else:
        # The decays between two tokens are split at a pivot, into a factor of x and one of y. The
        # latter is a division, so strong decays need a new pivot every few tokens.
        scores = _scores_around(0.0, x, x_logs, y, logs)
        span = tl.fdiv(_MOST_GROWTH, tl.maximum(-tl.min(steps), 1.0)).to(tl.int32)
        for first in tl.range(span, TOKENS, span, num_stages=1):
            pivot = tl.sum(tl.where(token == first - 1, logs, 0.0), 0, keep_dims=True)
            scores = tl.where(token >= first, _scores_around(pivot, x, x_logs, y, logs), scores)
    return tl.where(tl.arange(0, TOKENS)[None, :] + IS_BEFORE <= token, scores, 0.0)


@triton.jit
def _inverse_of_one_minus(lower):
    """For a strictly lower triangle. Each round joins the inverses of pairs of diagonal blocks.

    The shorter way, by the powers of the triangle, loses all its digits if a token repeats.
    """
    TOKENS: tl.constexpr = lower.shape[0]
    apart = tl.arange(0, TOKENS)[:, None] ^ tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0))
    for level in tl.static_range(1, 8):
        if 1 << level < TOKENS:
            between = tl.where(apart >> level == 1, lower, 0.0)
            inverse = _dot(_dot(inverse, between), inverse, inverse)
    return inverse


@triton.jit
def _matrix_cells(matrices, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The addresses of one of many `[ROWS, COLUMNS]` matrices."""
    cells = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return matrices + index.to(tl.int64) * (ROWS * COLUMNS) + cells


@triton.jit
def _store_part(summaries, index, part, readers, scores, writers, HEAD: tl.constexpr):
    """Store the rows of the queries and keys, or those of the deltas, in a block's summary."""
    TOKENS: tl.constexpr = readers.shape[0]
    KEYS: tl.constexpr = readers.shape[1]
    ROWS: tl.constexpr = HEAD.parts * TOKENS
    index, token = index.to(tl.int64), tl.arange(0, TOKENS)
    row, key = part * TOKENS + token[:, None], tl.arange(0, KEYS)[None, :]
    tl.store(summaries.readers + index * ROWS * KEYS + (row * KEYS + key), _rounded(readers))
    tl.store(
        summaries.scores + index * ROWS * ROWS + (row * ROWS + token[None, :]), _rounded(scores)
    )
    tl.store(summaries.writers + index * ROWS * KEYS + (key * ROWS + row), _rounded(writers))


@triton.jit
def summarize_blocks(
    chunks, states, operands, summaries, HEAD: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr
):
    """A program takes one head of the block, if any, that starts in its own TOKENS rows."""
    head, last = tl.program_id(0), (tl.program_id(1) + 1) * TOKENS - 1
    index, pieces = tl.program_id(1) * tl.num_programs(0) + head, _pieces(operands, head)
    first, end, _, _ = chunk_at(chunks, tl.load(chunks.of_rows + last), states)
    is_in_block = last < _end_of_blocks(first, end, chunks.snapshots, TOKENS)
    wait_for_inputs(PDL)
    if not is_in_block:
        return
    token = tl.arange(0, TOKENS)[:, None]
    tiles = _read_operands(operands, pieces, last - (last - first) % TOKENS + token, token, HEAD)
    steps = tl.log2(tl.maximum(_decays(tiles, HEAD), _LEAST_DECAY))
    logs = _running_sums(steps)
    whole = tl.sum(tl.where(token == TOKENS - 1, logs, 0.0), 0, keep_dims=True)
    tl.store(_matrix_cells(summaries.decays, index, 1, HEAD.padded_keys), tl.exp2(whole))

    q, k = _queries_and_keys(tiles, HEAD)
    scores = _scores(q, k, steps, logs, HEAD.reads_first)
    readers = q * tl.exp2(logs - steps if HEAD.reads_first else logs)
    if HEAD.delta_a is not None:
        a, b = _deltas(tiles, HEAD)
        # What the tokens recall with delta_a is `from_state @ S + from_values @ V`.
        key_scores = _scores(a, k, steps, logs, True)
        recall_scores = _scores(q, b, steps, logs, HEAD.reads_first)
        inverse = _inverse_of_one_minus(_scores(a, b, steps, logs, True))
        from_values, from_state = (
            _dot(inverse, key_scores),
            _dot(inverse, a * tl.exp2(logs - steps)),
        )
        _store_part(summaries, index, 1, from_state, from_values, b * tl.exp2(whole - logs), HEAD)
        scores = _dot(recall_scores, from_values, scores)
        readers = _dot(recall_scores, from_state, readers)
    _store_part(summaries, index, 0, readers, scores, k * tl.exp2(whole - logs), HEAD)


@triton.jit
def scan_blocks(
    chunks,
    states,
    operands,
    summaries,
    out,
    HEAD: tl.constexpr,
    VALUES: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    FLIP: tl.constexpr,
    PDL: tl.constexpr,
):
    """As `scan_tokens`, a block at a time. The state stays float32, and is rounded only as read."""
    KEYS: tl.constexpr = HEAD.padded_keys
    ROWS: tl.constexpr = HEAD.parts * TOKENS
    head, value = tl.program_id(1), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    pieces, place = _pieces(operands, head), tl.arange(0, ROWS)[:, None]
    cells, inside = _state_cells(head, tl.arange(0, KEYS)[:, None], value, HEAD)
    wait_for_inputs(PDL)
    for chunk in tl.range(tl.program_id(2), tl.load(chunks.count), tl.num_programs(2)):
        first, end, state, next_state = chunk_at(chunks, chunk, states)
        end = _end_of_blocks(first, end, chunks.snapshots, TOKENS)
        if first < end:
            matrix = tl.load(state + cells, inside, 0.0)
            if FLIP:
                matrix = tl.trans(matrix)
            for start in tl.range(first, end, TOKENS, num_stages=STAGES):
                index, row = start // TOKENS * tl.num_programs(1) + head, start + place % TOKENS
                tiles = _read_operands(operands, pieces, row, value, HEAD)
                values = _rounded(_values(tiles, value, HEAD))
                readers = tl.load(_matrix_cells(summaries.readers, index, ROWS, KEYS))
                scores = tl.load(
                    _matrix_cells(summaries.scores, index, ROWS, ROWS),
                    tl.arange(0, ROWS)[None, :] < TOKENS,
                    0.0,
                )
                writers = tl.load(_matrix_cells(summaries.writers, index, KEYS, ROWS))
                results = row_of(out, row) + head * HEAD.value_size + value
                is_result = (place < TOKENS) & (value < HEAD.value_size)
                if FLIP:
                    values = tl.trans(values)
                    reads = tl.dot(values, tl.trans(scores), input_precision="tf32")
                    reads = tl.dot(
                        _rounded(matrix), tl.trans(readers), reads, input_precision="tf32"
                    )
                    tl.store(results, tl.trans(reads), is_result)
                    matrix *= tl.load(_matrix_cells(summaries.decays, index, 1, KEYS))
                    written = tl.where(tl.trans(place) < TOKENS, values, _rounded(reads))
                    matrix = tl.dot(written, tl.trans(writers), matrix, input_precision="tf32")
                else:
                    reads = tl.dot(scores, values, input_precision="tf32")
                    reads = tl.dot(readers, _rounded(matrix), reads, input_precision="tf32")
                    tl.store(results, reads, is_result)
                    matrix *= tl.load(_matrix_cells(summaries.decays, index, KEYS, 1))
                    written = tl.where(place < TOKENS, values, _rounded(reads))
                    matrix = tl.dot(writers, written, matrix, input_precision="tf32")
            if FLIP:
                matrix = tl.trans(matrix)
            tl.store(next_state + cells, matrix, inside)
