"""The quantized matmul, with its epilogue: bias, SiLU gate and any formulas.

A launch has one or more stages side by side. A stage is one or more matrices of the same height,
and the formulas that take their results.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels import common
from treadle.backends.cuda.kernels.common import HALF_UNIT, sigmoid, wait_for_inputs
from treadle.backends.cuda.kernels.formula import (
    Formula,
    FormulaMemory,
    constant,
    count,
    evaluate,
    fetch,
    nth,
)
from treadle.backends.cuda.kernels.moe import expert_tile
from treadle.backends.cuda.kernels.weights import K_TILE, weight_tile

MOST_SPLITS = tl.constexpr(8)


class Product(NamedTuple):
    """One matrix, and the rows that it multiplies."""

    x: Any
    matrix: Any  # its `PackedArrays`
    k_tiles: int
    bias: Any  # placed as the packed matrix's rows are, or None


class Branch(NamedTuple):
    """The memory of a `fusion.Fused` of matmuls."""

    products: tuple[Product, ...]
    memory: FormulaMemory
    first: int  # how many features the branches before it have, in all their matrices
    features: int  # of each matrix, or of each expert in it, padded to whole tiles
    width: int  # of the output of one matrix in a stack


@dataclass(frozen=True)
class BranchForm:
    """What a kernel is compiled for, of a `Branch`."""

    codings: tuple[Any, ...]
    formulas: Formula
    span: int  # features that the epilogue needs together, padded to a power of two
    parts: int  # 2 if the rows of a gate and of an up projection alternate
    stacked: int  # matrices on a block diagonal
    share: int  # of a row of x, that each of those takes

    def __getitem__(self, index: int) -> Any:
        return self.codings[index]

    def __len__(self) -> int:
        return len(self.codings)


@dataclass(frozen=True)
class LaunchForm:
    branches: tuple[BranchForm, ...]

    def __getitem__(self, index: int) -> BranchForm:
        return self.branches[index]

    def __len__(self) -> int:
        return len(self.branches)


class Sums(NamedTuple):
    """Matmuls' sums on their way to the epilogue: `[matrix, split, row, feature]`."""

    data: Any
    arrivals: Any  # for each tile of the epilogue, how many of its programs have ended


@triton.jit
def _sums_at(sums, rows, splits, branch, index, tokens, features):
    """The addresses of the first split's sums, for one of a branch's matrices."""
    first = tl.cast(branch.first + index * branch.features, tl.int64) * splits * rows
    return sums.data + first + tokens.to(tl.int64) * branch.features + features


@triton.jit
def _multiply(
    product,
    first_weights,
    sources,
    is_row,
    share,
    splits,
    CODING: tl.constexpr,
    FORM: tl.constexpr,
    FEATURES: tl.constexpr,
    SLICES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`[tokens, features]` sums over this program's split of K.

    Weights are the left operand, which tensor cores take from registers and in any height. With
    SLICES, each warp takes its own K tile, so that a narrow tile keeps many warps busy.
    """
    TOKENS: tl.constexpr = sources.shape[0]
    x, stride, places = product.x, product.k_tiles * K_TILE, tl.arange(0, K_TILE)[:, None]
    if FORM.stacked > 1:
        x, stride = x + share * FORM.share, tl.cdiv(FORM.stacked * FORM.share, K_TILE) * K_TILE
    if SLICES > 1:
        sums, is_row = tl.zeros((SLICES, FEATURES, TOKENS), tl.float32), is_row[None, :]
        places = tl.arange(0, SLICES)[:, None, None] * K_TILE + places
    else:
        sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    inputs = x + sources[None, :] * stride + places
    first = tl.program_id(2) * SLICES
    tl.assume(first < product.k_tiles)  # or Hopper would wait for each multiplication in turn
    for k_tile in tl.range(first, product.k_tiles, splits * SLICES):
        weights = weight_tile(product.matrix, k_tile, first_weights, FEATURES, SLICES, CODING)
        inside = is_row[None, :]
        if FORM.stacked > 1:
            inside = inside & (k_tile * K_TILE + places < FORM.share)
        values = tl.load(inputs + k_tile * K_TILE, inside, 0.0)
        if SLICES > 1:
            weights = tl.reshape(weights, (SLICES, FEATURES, K_TILE))
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision=PRECISION)
    if SLICES > 1:
        sums = tl.sum(sums, 0)
    return tl.trans(sums)


@triton.jit
def _activated(total, product, features, is_feature, FORM: tl.constexpr):
    """A tile of one matrix's sums, with its bias and gate."""
    if product.x.dtype.element_ty == tl.float16:
        total *= HALF_UNIT
    if product.bias is not None:
        total += tl.load(product.bias + features, is_feature, 0.0)
    if FORM.parts == 2:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total = gate * sigmoid(gate) * up
    return total


@triton.jit
def _columns(branch, first, is_row, FEATURES: tl.constexpr, FORM: tl.constexpr):
    """The output columns of so many features from `first` on, and the mask of their tile."""
    places = tl.arange(0, FEATURES // FORM.parts)[None, :]
    if FORM.stacked > 1:
        each = branch.features // FORM.stacked
        own = first % each + places
        return first // each * branch.width + own, is_row & (own < branch.width)
    else:
        columns = first // FEATURES * (FEATURES // FORM.parts) + places
        return columns, is_row & (columns < branch.width)


@triton.jit
def _finish(
    sums,
    rows,
    splits,
    branch,
    tokens,
    is_row,
    first,
    FEATURES: tl.constexpr,
    FORM: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Add up the stored sums of a tile in a fixed order, and apply the epilogue."""
    columns, inside = _columns(branch, first, is_row, FEATURES, FORM)
    fetched, results = fetch(branch.memory, tokens, is_row, columns, inside), []
    features = first + tl.arange(0, FEATURES)[None, :]
    is_feature = features < branch.features
    for n in tl.static_range(count(FORM)):
        parts = _sums_at(sums, rows, splits, branch, n, tokens, features)
        total = tl.load(parts, is_row & is_feature, 0.0, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            live = is_row & (features < tl.where(split < splits, branch.features, 0))
            total += tl.load(
                parts + split * rows * branch.features, live, 0.0, cache_modifier=".cg"
            )
        total = _activated(total, branch.products[n], features, is_feature, FORM)
        results = results + [total]  # noqa: RUF005
    evaluate(constant(FORM.formulas), branch.memory, results + fetched, tokens, columns, inside)


@triton.jit
def _branch_tile(
    rows,
    branch,
    sums,
    splits,
    tile_of_rows,
    FORM: tl.constexpr,
    PRECISION: tl.constexpr,
    FEATURES: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    CELLS: tl.constexpr,
):
    """One program's work: a tile of one of the branch's matrices, and perhaps the epilogue."""
    expert, first_row, end_row, sources = tile_of_rows
    TOKENS: tl.constexpr = sources.shape[0]
    MATRICES: tl.constexpr = count(FORM)
    place = tl.program_id(1) * FEATURES - branch.first
    index = place // branch.features if MATRICES > 1 else 0
    first = tl.multiple_of(place - index * branch.features, FEATURES)
    features, tokens = first + tl.arange(0, FEATURES), first_row + tl.arange(0, TOKENS)
    first_weights, share = expert * branch.features + first, first * FORM.stacked // branch.features
    total = tl.zeros((TOKENS, FEATURES), tl.float32)
    for n in tl.static_range(MATRICES):
        if n == index:
            total = _multiply(
                branch.products[n],
                first_weights,
                sources,
                tokens < end_row,
                share,
                splits,
                nth(FORM, n),
                FORM,
                FEATURES,
                SLICES,
                PRECISION,
            )
    tokens, features = tokens[:, None], features[None, :]
    is_row = tokens < end_row
    if SPLITS == 1 and MATRICES == 1 and FORM.span <= FEATURES:
        columns, inside = _columns(branch, first, is_row, FEATURES, FORM)
        fetched = fetch(branch.memory, tokens, is_row, columns, inside)
        total = _activated(total, branch.products[0], features, features >= 0, FORM)
        evaluate(constant(FORM.formulas), branch.memory, [total] + fetched, tokens, columns, inside)  # noqa: RUF005
    else:
        own = _sums_at(sums, rows, splits, branch, index, tokens, features)
        tl.store(own + tl.program_id(2) * rows * branch.features, total, is_row)
        if CELLS:
            SPAN: tl.constexpr = max(FORM.span, FEATURES)
            ROWS: tl.constexpr = max(1, min(TOKENS, CELLS // SPAN))
            first = first // SPAN * SPAN
            counter = tl.program_id(0) * tl.num_programs(1) + (branch.first + first) // FEATURES
            expected = tl.minimum(branch.features - first, SPAN) // FEATURES * MATRICES * splits
            if common.is_last_to_arrive(sums.arrivals + counter, expected):
                for row in tl.range(first_row, tl.minimum(end_row, first_row + TOKENS), ROWS):
                    some = row + tl.arange(0, ROWS)[:, None]
                    _finish(
                        sums, rows, splits, branch, some, some < end_row, first, SPAN, FORM, SPLITS
                    )


@triton.jit(do_not_specialize=["rows", "splits"])
def matmul(
    rows,
    branches,
    sums,
    splits,
    starts,
    row_tokens,
    early,
    late,
    FORMS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    SLICES: tl.constexpr,
    SPLITS: tl.constexpr,
    CELLS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program multiplies TOKENS rows of x by FEATURES rows of weights, over one split of K.

    If it lacks some of the sums that the epilogue needs, it stores its own. The last program to do
    so applies the epilogue, CELLS numbers at a time. With no CELLS, that is left to `finish`.

    In an MoE, `starts` has where each expert's rows start, and `row_tokens` the row of x for each,
    unless x is dispatched already.
    """
    common.prefetch(early)
    wait_for_inputs(PDL)
    common.prefetch(late)
    expert, first_row, end_row = 0, tl.program_id(0) * TOKENS, rows
    if starts is not None:
        expert, first_row, end_row = expert_tile(starts, tl.program_id(0), TOKENS, EXPERTS)
        if end_row == 0:
            return
    sources = first_row + tl.arange(0, TOKENS)
    if row_tokens is not None:
        sources = tl.load(row_tokens + sources, sources < end_row, 0)
    place = tl.program_id(1) * FEATURES
    for n in tl.static_range(count(FORMS)):
        end = branches[n].first + count(nth(FORMS, n)) * branches[n].features
        if count(FORMS) == 1 or (branches[n].first <= place) & (place < end):
            _branch_tile(
                rows,
                branches[n],
                sums,
                splits,
                (expert, first_row, end_row, sources),
                nth(FORMS, n),
                PRECISION,
                FEATURES,
                SLICES,
                SPLITS,
                CELLS,
            )


@triton.jit(do_not_specialize=["rows", "splits"])
def finish(
    rows,
    branch,
    sums,
    splits,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    """The epilogue alone, on the sums that `matmul` or cuBLAS has stored."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first = tl.program_id(1) * FEATURES
    wait_for_inputs(PDL)
    _finish(sums, rows, splits, branch, tokens, tokens < rows, first, FEATURES, FORM, SPLITS)


@triton.jit
def dequantize(matrix, k_tiles, out, CODING: tl.constexpr, FEATURES: tl.constexpr):
    """Write the whole matrix as float16, for cuBLAS."""
    k_tile, rows = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    weights = weight_tile(matrix, k_tile, tl.program_id(1) * FEATURES, FEATURES, 1, CODING)
    starts = (rows[:, None].to(tl.int64) * k_tiles + k_tile) * K_TILE
    tl.store(out + starts + tl.arange(0, K_TILE)[None, :], weights.to(tl.float16))
