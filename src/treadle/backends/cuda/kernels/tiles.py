"""A matmul's inner loop: a tile of weights in any coding, times a tile of inputs.

Thread `4 * g + t` of a warp has span t of the warp's features g, g + 8 and so on, and of its tokens
alike. That is how a tensor core takes them, so neither has to move between threads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY, wait_for_inputs
from treadle.backends.cuda.kernels.trellis import decoded_runs, load_runs
from treadle.backends.cuda.kernels.weights import K_TILE, SPAN, dequantized, load_pieces, load_spans


@dataclass(frozen=True)
class Tile:
    """What one program multiplies."""

    tokens: int
    features: int
    warps: int
    # How many K tiles its warps take side by side, each warp with its own copy of the inputs.
    # With 0, they take one K tile together, and share the inputs through shared memory.
    slices: int = 0
    has_tensor_cores: bool = True


class Inputs(NamedTuple):
    """The rows of x that a program multiplies."""

    x: Any
    stride: Any
    width: Any  # past which they count as zero
    first_row: Any
    end_row: Any


@triton.constexpr_function
def _features_a_turn(coding):
    """How many features a warp loads with one number for each thread."""
    return 16 if hasattr(coding, "codebook") else 8


@triton.jit
def _over_threads(turns, warps, lanes):
    """The sums of a number for each turn, for each warp and for each lane, in that order."""
    sums = turns[:, None, None] + warps[None, :, None] + lanes[None, None, :]
    # Triton would give neighbours to one thread, if it saw that they are.
    return tl.max_contiguous(tl.reshape(sums, (sums.numel,)), 1)


@triton.jit
def _units(firsts, HEIGHT: tl.constexpr, CODING: tl.constexpr):
    """The spans, or a trellis's pairs of runs, of each warp's HEIGHT features from its first."""
    turns = tl.arange(0, HEIGHT // _features_a_turn(CODING))
    return _over_threads(32 * turns, firsts * (32 // _features_a_turn(CODING)), tl.arange(0, 32))


@triton.jit
def load_tile(matrix, firsts, k_tiles, end, HEIGHT: tl.constexpr, CODING: tl.constexpr):
    """What is stored of each warp's features in its K tile, or zeros if that is past the end."""
    turns = tl.zeros((HEIGHT // _features_a_turn(CODING),), tl.int32)
    k_tiles = _over_threads(turns, k_tiles, tl.zeros((32,), tl.int32))
    if _features_a_turn(CODING) == 16:
        return load_runs(matrix, k_tiles, _units(firsts, HEIGHT, CODING), k_tiles < end, CODING)
    else:
        return load_spans(matrix, k_tiles, _units(firsts, HEIGHT, CODING), k_tiles < end, CODING)


@triton.jit
def weight_tile(matrix, stored, firsts, HEIGHT: tl.constexpr, CODING: tl.constexpr):
    """`[warps, HEIGHT, K_TILE]` weights from `load_tile`."""
    WARPS: tl.constexpr = firsts.shape[0]
    if _features_a_turn(CODING) == 16:
        weights = tl.reshape(decoded_runs(stored, CODING), (HEIGHT // 16, WARPS, 32, 2, SPAN))
        weights = tl.permute(weights, (1, 0, 3, 2, 4))
    else:
        weights = dequantized(matrix, stored, _units(firsts, HEIGHT, CODING), CODING)
        weights = tl.permute(tl.reshape(weights, (HEIGHT // 8, WARPS, 32, SPAN)), (1, 0, 2, 3))
    return tl.reshape(weights, (WARPS, HEIGHT, K_TILE))


@triton.jit
def _input_tile(inputs, row_tokens, k_tiles, TOKENS: tl.constexpr, ONLY: tl.constexpr = None):
    """`[warps, TOKENS, K_TILE]` of x, for each warp's K tile, or for one that they share.

    With ONLY, each of the rows is that token's.
    """
    WARPS: tl.constexpr = k_tiles.shape[0]
    if WARPS > 1:
        turns, lanes = tl.arange(0, TOKENS // 8), tl.arange(0, 32)
        tokens = lanes // 4 if ONLY is None else 0 * lanes + ONLY
        rows = _over_threads(inputs.first_row + 8 * turns, 0 * k_tiles, tokens)
        columns = _over_threads(0 * turns, 4 * k_tiles, lanes % 4) * SPAN
    else:
        rows = inputs.first_row + tl.arange(0, TOKENS)[:, None]
        columns = k_tiles[:, None] * K_TILE + tl.arange(0, K_TILE)
    is_row = rows < inputs.end_row
    if row_tokens is not None:
        rows = tl.load(row_tokens + rows, is_row, 0)
    pointers, inside = inputs.x + rows * inputs.stride + columns, is_row & (columns < inputs.width)
    if WARPS > 1:
        values = load_pieces(pointers, inside, SPAN, 1, "")
        values = tl.permute(tl.reshape(values, (TOKENS // 8, WARPS, 32, SPAN)), (1, 0, 2, 3))
    else:
        values = tl.load(pointers, inside, 0.0)
    return tl.reshape(values, (WARPS, TOKENS, K_TILE))


@triton.jit
def _operand(tile):
    """A tile with K in a tensor core's order, in which four threads take pairs in turn."""
    if HAS_ASSEMBLY and tile.dtype == tl.float16:  # hides it from Triton's guess at an order
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tl.float16, False, 2)
    pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1], 4, SPAN // 2, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def _dot(sums, weights, values, TILE: tl.constexpr):
    """The sums with one more K tile, by tensor cores, whose left operand may be in registers."""
    weights, values = _operand(weights.to(values.dtype)), _operand(values)
    if TILE.slices:
        return tl.dot(weights, tl.permute(values, (0, 2, 1)), sums)
    else:
        weights = tl.reshape(weights, (sums.shape[0], K_TILE))
        values = tl.trans(tl.reshape(values, (sums.shape[1], K_TILE)))
        PRECISION: tl.constexpr = "tf32x3" if TILE.has_tensor_cores else "ieee"
        return tl.dot(weights, values, sums, input_precision=PRECISION)


@triton.jit
def _span_sums(sums, weights, inputs, row_tokens, k_tiles):
    """`[spans, tokens]` sums with one more K tile, which each thread multiplies by itself."""
    WARPS: tl.constexpr = weights.shape[0]
    weights = tl.reshape(weights.to(tl.float32), (WARPS, weights.shape[1] // 8, 32, SPAN))
    for token in tl.static_range(sums.shape[1]):
        values = _input_tile(inputs, row_tokens, k_tiles, 8, token).to(tl.float32)
        products = tl.sum(weights * tl.reshape(values, (WARPS, 1, 32, SPAN)), 3)
        is_own = tl.arange(0, sums.shape[1])[None, :] == token
        sums = tl.where(is_own, sums + tl.reshape(products, (sums.shape[0], 1)), sums)
    return sums


@triton.jit
def tile_sums(
    product, first, inputs, splits, CODING: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
):
    """`[tokens, features]` sums over this program's split of K, for the features from `first` on.

    Weights are loaded a step ahead, and the first while the launch before this one still runs.
    """
    TOKENS: tl.constexpr = TILE.tokens
    FEATURES: tl.constexpr = TILE.features
    WARPS: tl.constexpr = TILE.warps
    SLICES: tl.constexpr = max(1, TILE.slices)
    HEIGHT: tl.constexpr = FEATURES * SLICES // WARPS
    matrix, k_tiles, warps = product.matrix, product.k_tiles, tl.arange(0, WARPS)
    firsts, slices = first + warps % (WARPS // SLICES) * HEIGHT, warps // (WARPS // SLICES)
    start, step = tl.program_id(2) * SLICES, splits * SLICES
    stored = load_tile(matrix, firsts, start + slices, k_tiles, HEIGHT, CODING)
    wait_for_inputs(PDL)
    BY_THREAD: tl.constexpr = TILE.slices and not TILE.has_tensor_cores
    if BY_THREAD:
        sums = tl.zeros((WARPS * HEIGHT * 4, TOKENS), tl.float32)
    elif TILE.slices:
        sums = tl.zeros((WARPS, HEIGHT, TOKENS), tl.float32)
    else:
        sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    readers = slices if TILE.slices else tl.zeros((1,), tl.int32)
    tl.assume(start < k_tiles)  # or Hopper would wait for each multiplication in turn
    for k_tile in tl.range(start, k_tiles, step):
        if not BY_THREAD:
            values = _input_tile(inputs, product.row_tokens, k_tile + readers, TOKENS)
        following = load_tile(matrix, firsts, k_tile + step + slices, k_tiles, HEIGHT, CODING)
        weights = weight_tile(matrix, stored, firsts, HEIGHT, CODING)
        if BY_THREAD:
            sums = _span_sums(sums, weights, inputs, product.row_tokens, k_tile + readers)
        else:
            sums = _dot(sums, weights, values, TILE)
        stored = following
    if BY_THREAD:
        sums = tl.sum(tl.reshape(sums, (WARPS * HEIGHT, 4, TOKENS)), 1)
    if TILE.slices:
        sums = tl.sum(tl.reshape(sums, (SLICES, FEATURES, TOKENS)), 0)
    return tl.trans(sums)
