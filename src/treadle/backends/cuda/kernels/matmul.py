"""The quantized matmul, with its epilogue: bias, SiLU gate and any formulas.

A launch has one or more branches side by side. A branch is one or more matrices of one height, and
the formulas that take their results.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import (
    HALF_UNIT,
    is_last_to_arrive,
    sigmoid,
    wait_for_inputs,
)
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
from treadle.backends.cuda.kernels.tiles import Inputs, load_tile, tile_sums, weight_tile
from treadle.backends.cuda.kernels.weights import K_TILE

_THREAD_CELLS = tl.constexpr(8)  # of an epilogue, that a thread takes at a time if it can choose


class Product(NamedTuple):
    """One matrix, and the rows that it multiplies."""

    x: Any
    matrix: Any  # its `PackedArrays`
    k_tiles: int
    bias: Any  # placed as the packed matrix's rows are, or None
    row_tokens: Any  # in an MoE, the row of x for each row, unless x is dispatched already


class Branch(NamedTuple):
    """The memory of a `fusion.Fused` of matmuls."""

    products: tuple[Product, ...]
    memory: FormulaMemory
    first: int  # how many features the branches before it have, in all their matrices
    features: int  # of each matrix, or of each expert in it, padded to whole tiles
    width: int  # of the output of one matrix in a stack


@dataclass(frozen=True)
class BranchForm:
    """What a kernel is compiled for, of a `Branch`. Its items are its matrices' codings."""

    codings: tuple[Any, ...]
    formulas: Formula
    together: int  # features that the epilogue needs together, padded to a power of two
    parts: int  # 2 if the rows of a gate and of an up projection alternate
    stacked: int  # matrices on a block diagonal
    share: int  # of a row of x, that each of those takes

    def __getitem__(self, index: int) -> Any:
        return self.codings[index]

    def __len__(self) -> int:
        return len(self.codings)


@dataclass(frozen=True)
class LaunchForm:
    """The forms of a launch's branches. Triton would take a plain tuple apart."""

    branches: tuple[BranchForm, ...]

    def __getitem__(self, index: int) -> BranchForm:
        return self.branches[index]

    def __len__(self) -> int:
        return len(self.branches)


class Sums(NamedTuple):
    """Sums on their way to the epilogue, as `[matrix, split, row, feature]`."""

    data: Any
    arrivals: Any  # for each tile of the epilogue, how many of its programs have ended


@triton.constexpr_function
def needs_merging(form, features, most_splits):
    """Whether an epilogue needs more sums than one program has, whose tile has these features."""
    return most_splits > 1 or len(form) > 1 or form.together > features


@triton.jit
def _sums_at(sums, rows, splits, branch, index, tokens, features):
    """The addresses of the first split's sums, for one of a branch's matrices."""
    first = tl.cast(branch.first + index * branch.features, tl.int64) * splits * rows
    return sums.data + first + tokens.to(tl.int64) * branch.features + features


@triton.jit
def _activated(total, branch, product, first, FORM: tl.constexpr):
    """A tile of one matrix's sums, with its bias and gate."""
    if product.x.dtype.element_ty == tl.float16:
        total *= HALF_UNIT
    if product.bias is not None:
        features = first + tl.arange(0, total.shape[1])[None, :]
        total += tl.load(product.bias + features, features < branch.features, 0.0)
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
def _merge(
    sums,
    rows,
    splits,
    branch,
    tokens,
    end_row,
    first,
    FEATURES: tl.constexpr,
    FORM: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Add up the stored sums of a tile, and apply the epilogue. A fixed order repeats its bits."""
    is_row, features = tokens < end_row, first + tl.arange(0, FEATURES)[None, :]
    columns, inside = _columns(branch, first, is_row, FEATURES, FORM)
    fetched, results = fetch(branch.memory, tokens, is_row, columns, inside), []
    for n in tl.static_range(count(FORM)):
        parts = _sums_at(sums, rows, splits, branch, n, tokens, features)
        total = tl.load(parts, is_row & (features < branch.features), 0.0, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            parts += rows * branch.features
            live = is_row & (features < tl.where(split < splits, branch.features, 0))
            total += tl.load(parts, live, 0.0, cache_modifier=".cg")
        results = results + [_activated(total, branch, branch.products[n], first, FORM)]
    evaluate(constant(FORM.formulas), branch.memory, results + fetched, tokens, columns, inside)


@triton.jit
def _inputs(product, branch, first, first_row, end_row, FORM: tl.constexpr):
    """What the features from `first` on multiply."""
    if FORM.stacked > 1:
        x = product.x + first // (branch.features // FORM.stacked) * FORM.share
        stride = tl.cdiv(FORM.stacked * FORM.share, K_TILE) * K_TILE
        return Inputs(x, stride, FORM.share, first_row, end_row)
    else:
        width = product.k_tiles * K_TILE
        return Inputs(product.x, width, width, first_row, end_row)


@triton.jit
def _branch_tile(
    rows,
    branch,
    sums,
    splits,
    expert,
    first_row,
    end_row,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    MERGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """One program's work: a tile of one of the branch's matrices, and perhaps the epilogue."""
    TOKENS: tl.constexpr = TILE.tokens
    FEATURES: tl.constexpr = TILE.features
    place = tl.program_id(1) * FEATURES - branch.first
    index = place // branch.features if count(FORM) > 1 else 0
    first = tl.multiple_of(place - index * branch.features, FEATURES)
    packed, total = expert * branch.features + first, tl.zeros((TOKENS, FEATURES), tl.float32)
    for n in tl.static_range(count(FORM)):
        if n == index:
            total = tile_sums(
                branch.products[n],
                packed,
                _inputs(branch.products[n], branch, first, first_row, end_row, FORM),
                splits,
                nth(FORM, n),
                TILE,
                PDL,
            )
    tokens = first_row + tl.arange(0, TOKENS)[:, None]
    if needs_merging(FORM, FEATURES, SPLITS):
        own = _sums_at(sums, rows, splits, branch, index, tokens, first + tl.arange(0, FEATURES))
        tl.store(own + tl.program_id(2) * rows * branch.features, total, tokens < end_row)
    else:
        columns, inside = _columns(branch, first, tokens < end_row, FEATURES, FORM)
        operands = [_activated(total, branch, branch.products[0], first, FORM)]
        operands = operands + fetch(branch.memory, tokens, tokens < end_row, columns, inside)
        evaluate(constant(FORM.formulas), branch.memory, operands, tokens, columns, inside)
    if MERGES and needs_merging(FORM, FEATURES, SPLITS):
        WIDE: tl.constexpr = max(FORM.together, FEATURES)
        ROWS: tl.constexpr = max(1, min(TOKENS, 32 * TILE.warps * _THREAD_CELLS // WIDE))
        first, end_row = first // WIDE * WIDE, tl.minimum(end_row, first_row + TOKENS)
        counter = tl.program_id(0) * tl.num_programs(1) + (branch.first + first) // FEATURES
        tiles = tl.minimum(branch.features - first, WIDE) // FEATURES * count(FORM)
        if is_last_to_arrive(sums.arrivals + counter, tiles * splits):
            for row in tl.range(first_row, end_row, ROWS):
                some = row + tl.arange(0, ROWS)[:, None]
                _merge(sums, rows, splits, branch, some, end_row, first, WIDE, FORM, SPLITS)


@triton.jit(do_not_specialize=["rows", "splits"])
def matmul(
    rows,
    branches,
    sums,
    splits,
    routing,
    FORMS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    MERGES: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program multiplies a tile, over one of at most SPLITS splits of K.

    If it lacks some of the sums that the epilogue needs, it stores its own. With MERGES, the last
    program to do so applies the epilogue. Otherwise that is left to `finish`.
    """
    expert, first_row, end_row = 0, tl.program_id(0) * TILE.tokens, rows
    if routing is not None:
        wait_for_inputs(PDL)
        expert, first_row, end_row = expert_tile(routing, tl.program_id(0), TILE.tokens, EXPERTS)
        if end_row == 0:
            return
    place = tl.program_id(1) * TILE.features
    for n in tl.static_range(count(FORMS)):
        end = branches[n].first + count(nth(FORMS, n)) * branches[n].features
        if count(FORMS) == 1 or (branches[n].first <= place) & (place < end):
            _branch_tile(
                rows,
                branches[n],
                sums,
                splits,
                expert,
                first_row,
                end_row,
                nth(FORMS, n),
                TILE,
                SPLITS,
                MERGES,
                PDL,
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
    _merge(sums, rows, splits, branch, tokens, rows, first, FEATURES, FORM, SPLITS)


@triton.jit
def dequantize(matrix, k_tiles, out, CODING: tl.constexpr, WARPS: tl.constexpr):
    """Write the whole matrix as float16, for cuBLAS. A warp takes 16 features of a K tile."""
    k_tile, first, warps = tl.program_id(0), tl.program_id(1) * 16 * WARPS, tl.arange(0, WARPS)
    stored = load_tile(matrix, first + 16 * warps, k_tile + 0 * warps, k_tiles, 16, CODING)
    weights = weight_tile(matrix, stored, first + 16 * warps, 16, CODING).to(tl.float16)
    rows = first + tl.arange(0, 16 * WARPS)[:, None]
    targets = out + (rows.to(tl.int64) * k_tiles + k_tile) * K_TILE + tl.arange(0, K_TILE)
    tl.store(targets, tl.reshape(weights, (16 * WARPS, K_TILE)))
