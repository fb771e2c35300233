"""The kernels of a mixture of experts (MoE): top-k routing, sorting by expert, and combining.

A choice is one of a token's top-k experts. Each choice gets a row, and rows are sorted by expert.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, is_last_to_arrive, read, row_of, write


@triton.jit
def _best(values, places):
    """The first place of the largest value in each row, and that value."""
    top = tl.max(values, 1, keep_dims=True)
    return tl.min(tl.where(values == top, places, values.shape[1] - 1), 1, keep_dims=True), top


@triton.jit
def _in_best_groups(merits, expert, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """The merits of the experts in the KEPT groups whose best two add up to the most."""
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
def route_top_k(
    rows,
    x,
    bias,
    out,
    places,
    counts,
    starts,
    arrivals,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TAKES_SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
):
    """Write each token's top-k experts to `out`, and then their router weights.

    `places` gets each choice's place among its expert's rows, and `starts` where those rows start.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    scores = read(row_of(x, row) + expert, (row < rows) & (expert < EXPERTS))
    if TAKES_SOFTMAX:
        scores = tl.where(expert < EXPERTS, scores, LOWEST)
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores if bias is None else scores + tl.load(bias + expert, expert < EXPERTS, 0.0)
    merits = tl.where(expert < EXPERTS, tl.where(merits == merits, merits, 0.0), LOWEST)
    if GROUPS > 1:
        merits = _in_best_groups(merits, expert, EXPERTS // GROUPS, GROUPS, TOP_K_GROUPS)
    ranks = tl.full((ROWS, PADDED), -1, tl.int32)
    for rank in tl.range(TOP_K):
        best, _ = _best(merits, expert)
        ranks = tl.where(expert == best, rank, ranks)
        merits = tl.where(expert == best, -float("inf"), merits)
    is_chosen = (ranks >= 0) & (row < rows)
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(row_of(out, row) + ranks, (expert + 0 * row).to(tl.float32), is_chosen)
    tl.store(row_of(out, row) + TOP_K + ranks, scores, is_chosen)
    place = tl.atomic_add(counts + expert + 0 * row, 1, is_chosen)
    tl.store(places + row * TOP_K + ranks, place, is_chosen)
    if is_last_to_arrive(arrivals, tl.num_programs(0)):
        each = tl.arange(0, PADDED)
        tl.store(starts + 1 + each, tl.cumsum(tl.atomic_xchg(counts + each, 0)))


@triton.jit(do_not_specialize=["rows"])
def sort_by_expert(
    rows, choices, starts, places, row_tokens, row_experts, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    """Make each choice's place a row among all experts', and note each row's token and expert."""
    choice = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, inside = choice // TOP_K, choice < rows
    expert = tl.load(row_of(choices, token) + choice % TOP_K, inside, 0.0).to(tl.int32)
    row = tl.load(starts + expert) + tl.load(places + choice, inside, 0)
    tl.debug_barrier()
    tl.store(places + choice, row, inside)
    tl.store(row_tokens + row, token, inside)
    tl.store(row_experts + row, expert, inside)


@triton.jit
def expert_tile(starts, tile, TOKENS: tl.constexpr, PADDED: tl.constexpr):
    """The expert, first row and end of rows of a matmul's tile. Spare tiles have no rows."""
    each = tl.arange(0, PADDED)
    firsts, ends = tl.load(starts + each), tl.load(starts + 1 + each)
    tiles = tl.cdiv(ends - firsts, TOKENS)
    earlier = tl.cumsum(tiles) - tiles
    is_own = (earlier <= tile) & (tile < earlier + tiles)
    first = tl.sum(tl.where(is_own, firsts + (tile - earlier) * TOKENS, 0))
    return tl.sum(tl.where(is_own, each, 0)), first, tl.sum(tl.where(is_own, ends, 0))


@triton.jit
def combine(choices, places, x, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """The sum of each token's experts' rows, times their router weights."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        own = row_of(x, tl.load(places + row * TOP_K + rank))
        total += read(own + columns, columns < width) * tl.load(row_of(choices, row) + TOP_K + rank)
    write(row_of(out, row) + columns, total, columns < width)
