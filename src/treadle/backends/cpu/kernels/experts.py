"""Mixture of experts (MoE): the router's top-k, sorting rows by expert, and adding them up."""

from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Words,
    floats_at,
    given,
    inline,
)
from treadle.backends.cpu.kernels.maths import LOWEST, exp
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.tiles import (
    fma,
    keep,
    lane,
    load,
    maximum,
    row_max,
    row_sum,
    spread,
    store,
    zeros,
)
from treadle.backends.cpu.layouts import JOB_CELLS


@inline
def _largest(values: Floats, count: int) -> float:
    tops = zeros(1, 1) + LOWEST
    for at in range(0, count, LANES):
        tops = maximum(keep(load(values + at), count - at, LOWEST), tops)
    return lane(row_max(tops))  # type: ignore[no-any-return]


@inline
def _take_best(values: Floats, count: int) -> tuple[int, float]:
    """The first of the largest and its value. It is struck out. A NaN gives some valid place."""
    top, best = _largest(values, count), 0
    while best < count - 1 and values[best] != top:
        best += 1
    values[best] = LOWEST
    return best, top


@inline
def _strike_out_groups(merits: Floats, experts: int, groups: int, kept: int, sums: Floats) -> None:
    size = experts // groups
    for group in range(groups):
        own = merits + group * size
        best, top = _take_best(own, size)
        sums[group], own[best] = top + _largest(own, size), top
    for _ in range(kept):
        _take_best(sums, groups)
    for expert in range(experts):
        if sums[expert // size] > LOWEST / 2:
            merits[expert] = LOWEST


def choose(takes_softmax: bool) -> Function:
    """For each token, its top-k experts and then their weights."""

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        x: Floats,
        x_stride: int,
        bias: Floats,
        experts: int,
        top_k: int,
        groups: int,
        top_k_groups: int,
        normalizes: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        scores = floats_at(scratch)
        merits = scores + experts + LANES
        for row in rows_of(item, rows):
            given_scores, total = x + row * x_stride, zeros(1, 1)
            top = _largest(given_scores, experts)
            for at in range(0, experts, LANES):
                values = load(given_scores + at)
                values = exp(values - top) if takes_softmax else values
                total = total + keep(values, experts - at, 0.0)
                store(scores + at, values)
            for at in range(0, experts, LANES):
                values = load(scores + at) / row_sum(total) if takes_softmax else load(scores + at)
                store(scores + at, values)
                store(merits + at, values + load(bias + at) if given(bias) else values)
            if groups > 1:
                _strike_out_groups(merits, experts, groups, top_k_groups, merits + experts + LANES)
            own, weight = out + row * out_stride, 1e-20
            for choice in range(top_k):
                own[choice] = best = _take_best(merits, experts)[0]
                own[top_k + choice] = scores[best]
                weight += scores[best]
            for choice in range(top_k if normalizes else 0):
                own[top_k + choice] /= weight

    return kernel


def sort() -> Function:
    """The one item makes a job for each expert with any rows, and empty ones up to the most."""

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        choices: Floats,
        choices_stride: int,
        experts: int,
        top_k: int,
        jobs: Longs,
        places: Longs,
        row_tokens: Longs,
        row_experts: Longs,
    ) -> None:
        tokens = rows[0] // top_k
        for expert in range(experts):
            scratch[expert] = jobs[expert * JOB_CELLS + 2] = 0
        for token in range(tokens):
            for choice in range(top_k):
                scratch[int(choices[token * choices_stride + choice])] += 1
        job, first = jobs, 0
        for expert in range(experts):
            count, scratch[expert] = scratch[expert], first
            if count:
                job[0], job[1], job[2] = expert, first, count
                job, first = job + JOB_CELLS, first + count
        for token in range(tokens):
            for choice in range(top_k):
                expert = int(choices[token * choices_stride + choice])
                places[token * top_k + choice] = row = scratch[expert]
                row_tokens[row], row_experts[row], scratch[expert] = token, expert, row + 1

    return kernel


def combine() -> Function:
    """The sum of each token's experts' rows, under the router's weights."""

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        choices: Floats,
        choices_stride: int,
        top_k: int,
        places: Longs,
        x: Floats,
        x_stride: int,
        out: Floats,
        out_stride: int,
        width: int,
    ) -> None:
        for row in rows_of(item, rows):
            for at in range(0, width, 2 * LANES):
                total = zeros(1, 2)
                for choice in range(top_k):
                    weight = spread(choices + row * choices_stride + top_k + choice)
                    source = x + places[row * top_k + choice] * x_stride
                    total = fma(load(source + at, 2), weight, total)
                store(out + row * out_stride + at, total)

    return kernel
