"""The kernels of a mixture of experts (MoE): top-k routing, sorting by expert, and combining.

A choice is one of a token's top-k experts. Each choice gets a row, and rows are sorted by expert.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import (
    LOWEST,
    is_last_to_arrive,
    ordered,
    read,
    row_of,
    wait_for_inputs,
)
from treadle.backends.cuda.kernels.formula import evaluate, fetch, span_columns

TABLE_TOKENS = tl.constexpr(8)  # the rows of a matmul's tile in decode
TILE_CELLS = tl.constexpr(4)  # the three results of `expert_tile`, and padding


class ExpertTables(NamedTuple):
    """What a router leaves for the ops on its experts' rows."""

    places: Any  # each choice's row
    row_tokens: Any
    row_experts: Any
    starts: Any  # each expert's first row, and then the end of all
    tiles: Any  # `expert_tile` for each tile of TABLE_TOKENS rows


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


@triton.jit
def _top_k_ranks(merits, expert, TOP_K: tl.constexpr):
    """The rank of each of a row's TOP_K largest merits, and -1 for the others."""
    # A warp finds the largest of its integers in one instruction, and these are in the same order.
    order, ranks = ordered(merits.to(tl.int32, bitcast=True)), tl.full(merits.shape, -1, tl.int32)
    for rank in tl.range(TOP_K):
        best, _ = _best(order, expert)
        ranks = tl.where(expert == best, rank, ranks)
        order = tl.where(expert == best, -0x7FFFFFFF, order)
    return ranks


@triton.jit
def _lay_out(counts, tables):
    """Give the experts so many rows each, and fill `starts` and `tiles`. Returns the starts."""
    expert, tiles = tl.arange(0, counts.shape[0]), tl.cdiv(counts, TABLE_TOKENS)
    ends = tl.cumsum(counts)
    tl.store(tables.starts + 1 + expert, ends)
    cells = tables.tiles + (tl.cumsum(tiles) - tiles) * TILE_CELLS
    for n in tl.range(tl.max(tiles)):
        tl.store(cells + n * TILE_CELLS, expert, n < tiles)
        tl.store(cells + n * TILE_CELLS + 1, ends - counts + n * TABLE_TOKENS, n < tiles)
        tl.store(cells + n * TILE_CELLS + 2, ends, n < tiles)
    # A matmul's grid has fewer spare tiles than there are experts.
    tl.store(tables.tiles + (tl.sum(tiles) + expert) * TILE_CELLS + 2, 0)
    return ends - counts


@triton.jit
def _note_row(tables, row, choice, expert, TOP_K: tl.constexpr, mask):
    tl.store(tables.places + choice, row, mask)
    tl.store(tables.row_tokens + row, choice // TOP_K, mask)
    tl.store(tables.row_experts + row, expert, mask)


@triton.jit
def _sort(choice, rows, choices, tables, TOP_K: tl.constexpr):
    """Make these choices' places rows among all experts', and note each row's token and expert."""
    inside, cells = choice < rows, row_of(choices, choice // TOP_K) + choice % TOP_K
    expert = tl.load(cells, inside, 0.0, cache_modifier=".cg").to(tl.int32)
    place = tl.load(tables.places + choice, inside, 0, cache_modifier=".cg")
    tl.debug_barrier()
    _note_row(tables, tl.load(tables.starts + expert) + place, choice, expert, TOP_K, inside)


@triton.jit(do_not_specialize=["rows"])
def route_top_k(
    rows,
    real_rows,
    x,
    bias,
    out,
    tables,
    tally,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TAKES_SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
    SORTED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Write each token's top-k experts to `out`, and then their router weights.

    One program alone also fills all the tables. Several count their choices in `tally`, and leave
    in `places` each one's place among its expert's rows. The last to end then sorts them, if they
    are at most SORTED, and otherwise `sort_by_expert` does.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    # Rows that pad the batch copy the first, so that no other experts are fetched for them.
    source = tl.where(row < tl.load(real_rows), row, 0)
    biases = 0.0 if bias is None else tl.load(bias + expert, expert < EXPERTS, 0.0)
    wait_for_inputs(PDL)
    scores = read(row_of(x, source) + expert, expert < EXPERTS)
    if TAKES_SOFTMAX:
        scores = tl.where(expert < EXPERTS, scores, LOWEST)
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores + biases
    merits = tl.where(expert < EXPERTS, tl.where(merits == merits, merits, 0.0), LOWEST)
    if GROUPS > 1:
        merits = _in_best_groups(merits, expert, EXPERTS // GROUPS, GROUPS, TOP_K_GROUPS)
    ranks = _top_k_ranks(merits, expert, TOP_K)
    is_chosen, choice = (ranks >= 0) & (row < rows), row * TOP_K + ranks
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(row_of(out, row) + ranks, expert.to(tl.float32), is_chosen)
    tl.store(row_of(out, row) + TOP_K + ranks, scores, is_chosen)

    ones = is_chosen.to(tl.int32)
    counts, place = tl.sum(ones, 0), tl.cumsum(ones, 0) - 1
    if tally is None:
        place += _lay_out(counts, tables)[None, :]
        _note_row(tables, place, choice, expert, TOP_K, is_chosen)
    else:
        totals = tally.partials + tl.arange(0, PADDED)
        place += tl.atomic_add(totals, counts, counts > 0, sem="relaxed")[None, :]
        tl.store(tables.places + choice, place, is_chosen)
        if is_last_to_arrive(tally.arrivals, tl.num_programs(0)):
            _lay_out(tl.atomic_xchg(totals, 0, sem="relaxed"), tables)
            if SORTED:
                _sort(tl.arange(0, SORTED), rows * TOP_K, out, tables, TOP_K)


@triton.jit(do_not_specialize=["rows"])
def sort_by_expert(
    rows, choices, tables, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_inputs(PDL)
    _sort(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), rows, choices, tables, TOP_K)


@triton.jit
def expert_tile(tables, tile, TOKENS: tl.constexpr, PADDED: tl.constexpr):
    """The expert, first row and end of rows of a matmul's tile. A spare tile's end is 0."""
    if TOKENS == TABLE_TOKENS:
        cells = tables.tiles + tile * TILE_CELLS
        expert, first, end = tl.load(cells), tl.load(cells + 1), tl.load(cells + 2)
    else:
        each = tl.arange(0, PADDED)
        firsts, ends = tl.load(tables.starts + each), tl.load(tables.starts + 1 + each)
        tiles = tl.cdiv(ends - firsts, TOKENS)
        earlier = tl.cumsum(tiles) - tiles
        is_own = (earlier <= tile) & (tile < earlier + tiles)
        first = tl.sum(tl.where(is_own, firsts + (tile - earlier) * TOKENS, 0))
        expert, end = tl.sum(tl.where(is_own, each, 0)), tl.sum(tl.where(is_own, ends, 0))
    return expert, first, end


@triton.jit
def combine(
    choices,
    places,
    x,
    memory,
    width,
    FORMULAS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
):
    """The sum of each token's experts' rows, times their router weights, for the formulas."""
    row = tl.full((1, 1), tl.program_id(0), tl.int32)
    columns, inside = span_columns(tl.program_id(1), width, SPAN)
    wait_for_inputs(PDL)
    sources = fetch(memory, row, row >= 0, columns, inside)
    total = tl.zeros(columns.shape, tl.float32)
    for rank in tl.range(TOP_K, loop_unroll_factor=8):
        own = row_of(x, tl.load(places + row * TOP_K + rank))
        total += read(own + columns, inside) * tl.load(row_of(choices, row) + TOP_K + rank)
    evaluate(FORMULAS, memory, [total] + sources, row, columns, inside)
