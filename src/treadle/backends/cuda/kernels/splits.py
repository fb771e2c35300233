"""A program's share of attention, and merging the shares of programs that have split a task."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, is_last_to_arrive


class Split(NamedTuple):
    """A task, which is consecutive tokens of a chunk, and a range of the slots that they see."""

    first_row: Any
    tokens: Any  # 0 in an empty split, which only fills up a list
    first_slot: Any
    chunk_start: Any  # the first slot that the step writes
    page_table: Any  # where the sequence's starts
    begin: Any
    end: Any  # in a task's last split, the chunk's
    number: Any = 0  # among the task's splits
    siblings: Any = 1  # how many those are
    partial: Any = 0  # where their partial results start


class PartialResults(NamedTuple):
    """Memory for the results of splits. The last of a task's programs to end merges them."""

    mixes: Any  # float16: for each split, head and query, its mix of values
    log_sums: Any  # and the log-sum-exp of its scores
    arrivals: Any  # for each task and head, how many of its programs have ended


_CELLS = tl.constexpr(len(Split._fields))


@triton.jit
def load_split(splits):
    """This program's. The first index of the grid is the head, and the second is the split."""
    cells = splits + tl.program_id(1) * _CELLS
    fields = []
    for n in tl.static_range(_CELLS):
        fields = fields + [tl.load(cells + n, eviction_policy="evict_last")]
    return Split(*fields)


@triton.jit
def merged(mixed, log_sums, live, split, partials, AT_ONCE: tl.constexpr):
    """The task's result from this split's, and whether this program has it.

    `log_sums` and `live` are columns.
    """
    has_result = split.siblings == 1
    if split.siblings > 1:
        QUERIES: tl.constexpr = mixed.shape[0]
        WIDTH: tl.constexpr = mixed.shape[1]
        first = tl.program_id(0) + split.partial * tl.num_programs(0)
        queries = first * QUERIES + tl.arange(0, QUERIES)[:, None]
        stride = tl.num_programs(0) * QUERIES
        own = queries + split.number * stride
        tl.store(partials.mixes + own * WIDTH + tl.arange(0, WIDTH), mixed.to(tl.float16), live)
        tl.store(partials.log_sums + own, log_sums, live)
        has_result = is_last_to_arrive(partials.arrivals + first, split.siblings)
        if has_result:
            mixed = _merge(partials, queries, stride, live, split.siblings, WIDTH, AT_ONCE)
    return mixed, has_result


@triton.jit
def _merge(partials, queries, stride, live, count, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    """The splits' mixes, weighted by the softmax of their log-sum-exps."""
    top, total = tl.full(queries.shape, LOWEST, tl.float32), tl.zeros(queries.shape, tl.float32)
    mixed = tl.zeros((queries.shape[0], WIDTH), tl.float32)
    for first in tl.range(0, count, AT_ONCE, num_stages=1):
        # All are loaded before any is used, so that their latencies overlap.
        log_sums, mixes, new_top = (), (), top
        for n in tl.static_range(AT_ONCE):
            places, is_there = queries + (first + n) * stride, tl.where(live, count, 0) > first + n
            log_sum = tl.load(partials.log_sums + places, is_there, LOWEST, cache_modifier=".cg")
            features = partials.mixes + places * WIDTH + tl.arange(0, WIDTH)
            mix = tl.load(features, is_there, 0.0, cache_modifier=".cg")
            log_sums, mixes = log_sums + (log_sum,), mixes + (mix,)
            new_top = tl.maximum(new_top, log_sum)
        kept = tl.exp2(top - new_top)
        top, total, mixed = new_top, total * kept, mixed * kept
        for n in tl.static_range(AT_ONCE):
            share = tl.exp2(log_sums[n] - top)
            total += share
            mixed += share * mixes[n].to(tl.float32)
    return mixed * (1 / total)
