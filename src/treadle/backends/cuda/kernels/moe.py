"""Choosing each token's experts, putting their rows in order of expert, and adding them up."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, read, write
from treadle.backends.cuda.kernels.splits import is_last_to_arrive


@triton.jit
def _best(values, places):
    """Of each row, the first place of the largest."""
    top = tl.max(values, 1, keep_dims=True)
    return tl.min(tl.where(values == top, places, values.shape[1] - 1), 1, keep_dims=True), top


@triton.jit
def _in_best_groups(merits, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    sums = tl.full(merits.shape, LOWEST, tl.float32)  # each expert's is its group's
    for group in tl.range(GROUPS):
        own = tl.where(expert // SIZE == group, merits, LOWEST)
        best, top = _best(own, expert)
        second = tl.max(tl.where(expert == best, LOWEST, own), 1, keep_dims=True)
        sums = tl.where(expert // SIZE == group, top + second, sums)
    for _ in tl.range(KEPT):
        best, top = _best(sums, expert)
        sums = tl.where(expert // SIZE == best // SIZE, LOWEST, sums)
    return tl.where(sums == LOWEST, merits, LOWEST)


@triton.jit(do_not_specialize=["rows"])
def choose(
    rows,
    x,
    x_stride,
    bias,
    out,
    stride,
    places,
    counts,
    starts,
    arrivals,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    TAKES_SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Leaves each choice's place among its expert's rows, and where each expert's rows start."""
    row, expert = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None],
        tl.arange(0, PADDED)[None, :],
    )
    scores = read(x + row * x_stride + expert, (row < rows) & (expert < EXPERTS))
    if TAKES_SOFTMAX:
        scores = tl.where(expert < EXPERTS, scores, LOWEST)
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    merits = tl.where(expert < EXPERTS, tl.where(merits == merits, merits, 0.0), LOWEST)
    if GROUPS > 1:
        merits = _in_best_groups(merits, expert, EXPERTS // GROUPS, GROUPS, CHOSEN_GROUPS)
    slots = tl.full((ROWS, PADDED), -1, tl.int32)
    for slot in tl.range(CHOSEN):
        best, _ = _best(merits, expert)
        slots, merits = (
            tl.where(expert == best, slot, slots),
            tl.where(expert == best, -float("inf"), merits),
        )
    is_chosen = (slots >= 0) & (row < rows)
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(out + row * stride + slots, (expert + 0 * row).to(tl.float32), is_chosen)
    tl.store(out + row * stride + CHOSEN + slots, scores, is_chosen)
    tl.store(
        places + row * CHOSEN + slots,
        tl.atomic_add(counts + expert + 0 * row, 1, is_chosen),
        is_chosen,
    )
    if is_last_to_arrive(arrivals, tl.num_programs(0)):
        each = tl.arange(0, PADDED)
        tl.store(starts + 1 + each, tl.cumsum(tl.atomic_xchg(counts + each, 0)))


@triton.jit(do_not_specialize=["rows"])
def place(
    rows,
    choices,
    stride,
    starts,
    places,
    row_tokens,
    row_experts,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    choice = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, inside = choice // CHOSEN, choice < rows
    expert = tl.load(choices + token * stride + choice % CHOSEN, inside, 0.0).to(tl.int32)
    row = tl.load(starts + expert) + tl.load(places + choice, inside, 0)
    tl.debug_barrier()
    tl.store(places + choice, row, inside)
    tl.store(row_tokens + row, token, inside)
    tl.store(row_experts + row, expert, inside)


@triton.jit
def expert_tile(starts, tile, TOKENS: tl.constexpr, PADDED: tl.constexpr):
    """The expert, first row and end of rows of a product's tile. Spare tiles have no rows."""
    each = tl.arange(0, PADDED)
    firsts, ends = tl.load(starts + each), tl.load(starts + 1 + each)
    tiles = tl.cdiv(ends - firsts, TOKENS)
    earlier = tl.cumsum(tiles) - tiles
    is_own = (earlier <= tile) & (tile < earlier + tiles)
    first = tl.sum(tl.where(is_own, firsts + (tile - earlier) * TOKENS, 0))
    return tl.sum(tl.where(is_own, each, 0)), first, tl.sum(tl.where(is_own, ends, 0))


@triton.jit
def combine(
    choices,
    choices_stride,
    places,
    x,
    x_stride,
    out,
    stride,
    width,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(CHOSEN):
        own = x + tl.load(places + row * CHOSEN + slot).to(tl.int64) * x_stride
        total += read(own + columns, columns < width) * tl.load(
            choices + row * choices_stride + CHOSEN + slot
        )
    write(out + row * stride + columns, total, columns < width)
