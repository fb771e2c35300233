"""The ops with a state. A run of tokens reads one slot of the states and writes another."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read

RUN_CELLS = tl.constexpr(4)


@triton.jit
def _run(runs, index, states, slot_stride):
    """A `ChunkRows`, with the addresses of its states."""
    cells = runs + index * RUN_CELLS
    state = states + tl.load(cells + 2).to(tl.int64) * slot_stride
    next_state = states + tl.load(cells + 3).to(tl.int64) * slot_stride
    return tl.load(cells), tl.load(cells + 1), state, next_state


@triton.jit
def _row(sources, strides, WHICH: tl.constexpr, row, columns, inside):
    return read(sources[WHICH] + tl.cast(row, tl.int64) * strides[WHICH] + columns, inside)


@triton.jit(do_not_specialize=["rows"])
def shift(
    rows,
    row_runs,
    runs,
    states,
    slot_stride,
    sources,
    strides,
    out,
    stride,
    width,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    run = tl.load(row_runs + row, row < rows, 0)
    first, end, state, next_state = _run(runs, run, states, slot_stride)
    kept = tl.load(state + columns, inside & (row == first), 0.0)
    before = _row(sources, strides, 0, row - 1, columns, inside & (row > first))
    tl.store(out + row.to(tl.int64) * stride + columns, kept + before, inside)
    is_last = inside & (row == end - 1)
    tl.store(next_state + columns, _row(sources, strides, 0, row, columns, is_last), is_last)


@triton.jit
def recur(
    runs,
    states,
    slot_stride,
    sources,
    strides,
    out,
    stride,
    heads,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    READS_FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """A program keeps a `[HEADS, KEYS, VALUES]` block of a run's matrices in its registers."""
    first, end, state, next_state = _run(runs, tl.program_id(0), states, slot_stride)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
    key = tl.arange(0, KEYS)[None, :, None]
    value = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, None, :]
    keys, is_key = head * KEY_SIZE + key, (head < heads) & (key < KEY_SIZE)
    values, is_value = head * VALUE_SIZE + value, (head < heads) & (value < VALUE_SIZE)
    matrices = tl.load(state + keys * VALUE_SIZE + value, is_key & is_value, 0.0)
    for row in tl.range(first, end, num_stages=3):
        new = _row(sources, strides, 3, row, keys, is_key) * matrices
        new += _row(sources, strides, 1, row, keys, is_key) * _row(
            sources, strides, 2, row, values, is_value
        )
        if len(sources) == 6:
            delta_a = _row(sources, strides, 4, row, keys, is_key)
            probed = tl.sum(delta_a * matrices, 1, keep_dims=True)
            new += _row(sources, strides, 5, row, keys, is_key) * probed
        queries = _row(sources, strides, 0, row, keys, is_key)
        result = tl.sum(queries * (matrices if READS_FIRST else new), 1, keep_dims=True)
        tl.store(out + tl.cast(row, tl.int64) * stride + values, result, is_value)
        matrices = new
    tl.store(next_state + keys * VALUE_SIZE + value, matrices, is_key & is_value)


@triton.jit
def _join(total, weight, peak, key, value):
    top = tl.maximum(peak, key)
    old, new = tl.exp(peak - top), tl.exp(key - top)
    return old * total + new * value, old * weight + new, top


@triton.jit
def wkv4(runs, states, slot_stride, sources, strides, out, stride, width, BLOCK: tl.constexpr):
    first, end, state, next_state = _run(runs, tl.program_id(0), states, slot_stride)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total, weight = read(state + columns, inside), read(state + width + columns, inside)
    peak = tl.where(weight == 0, -1e30, read(state + 2 * width + columns, inside))
    for row in tl.range(first, end, num_stages=3):
        key = _row(sources, strides, 0, row, columns, inside)
        value = _row(sources, strides, 1, row, columns, inside)
        raised = key + _row(sources, strides, 3, row, columns, inside)
        above, below, _ = _join(total, weight, peak, raised, value)
        tl.store(out + tl.cast(row, tl.int64) * stride + columns, above / below, inside)
        peak += _row(sources, strides, 2, row, columns, inside)
        total, weight, peak = _join(total, weight, peak, key, value)
    tl.store(next_state + columns, total, inside)
    tl.store(next_state + width + columns, weight, inside)
    tl.store(next_state + 2 * width + columns, peak, inside)
