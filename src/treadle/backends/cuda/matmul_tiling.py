"""The tilings of a matmul that the autotuner chooses among."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from triton import cdiv

from treadle.backends.cuda.device import HOPPER, TURING, CudaDevice
from treadle.backends.cuda.kernels.matmul import LaunchForm, needs_merging
from treadle.backends.cuda.kernels.tiles import Tile
from treadle.backends.cuda.packing import SPAN, CudaMatrix

MOST_SPLITS = 8
_WARPS = 16  # K is split until each multiprocessor has about this many
_MERGED_CELLS = 16  # the most of a row for each thread, where the last program merges
_MERGED_ROWS = 4  # the most, if that program must take whole rows
_WIDE_BITS = 6.9  # from here, a thread has registers for the weights of only two features


class MatmulTiling(NamedTuple):
    """An autotune config of the fused kernel."""

    tile: Tile
    splits: int  # programs that share the K of a tile
    merges: bool  # an epilogue that needs several programs' sums, which otherwise is launched apart

    @property
    def most_splits(self) -> int:
        """What the kernel is compiled for."""
        return MOST_SPLITS if self.splits > 1 else 1


def tilings(
    device: CudaDevice,
    matrices: Sequence[CudaMatrix],
    forms: LaunchForm,
    features: int,
    tokens: int,
    rows: int,
) -> list[MatmulTiling]:
    """For a launch of so many features and rows, of which one matrix may expect `tokens`."""
    found = []
    together = max(form.together for form in forms.branches)
    for tile in _tiles(device, matrices, forms, tokens):
        warps = cdiv(rows, min(tokens, tile.tokens)) * features // tile.features * tile.warps
        steps = cdiv(min(matrix.k_tiles for matrix in matrices), tile.slices or 1)
        splits = max(1, min(MOST_SPLITS, steps // 2, _WARPS * device.multiprocessors // warps))
        if tile.slices == tile.warps > 4:  # it has divided K already
            splits = 1
        if not any(needs_merging(form, tile.features, splits) for form in forms.branches):
            found.append(MatmulTiling(tile, splits, False))
            continue
        threads = 32 * tile.warps
        is_narrow = together <= 4 * threads
        is_little = together <= _MERGED_CELLS * threads and rows <= _MERGED_ROWS and splits == 1
        if is_narrow or is_little:
            found.append(MatmulTiling(tile, splits, True))
        if not is_narrow or tokens > 16:
            found.append(MatmulTiling(tile, splits, False))
    return found


def _tiles(
    device: CudaDevice, matrices: Sequence[CudaMatrix], forms: LaunchForm, tokens: int
) -> Iterator[Tile]:
    # A slice takes whole spans of x, which must not reach past a block-diagonal matrix's share.
    can_slice = all(form.share % SPAN == 0 for form in forms.branches)
    if device.capability == TURING:  # where Triton uses no tensor cores
        slices = 4 if can_slice else 0
        yield Tile(min(tokens, 4), 16 if slices else 64, 4, slices, has_tensor_cores=False)
        return
    if matrices[0].input_type == torch.float:  # each multiplication takes three, and registers
        yield Tile(min(tokens, 16), 32, 4)
        return
    if tokens <= 16 and can_slice:
        is_wide = any(matrix.stored.coding.bits_per_weight > _WIDE_BITS for matrix in matrices)
        height = 16 if is_wide else 32
        yield Tile(tokens, height, 8, slices=8)
        yield Tile(tokens, height, 4, slices=4)
        yield Tile(tokens, 2 * height, 8, slices=4)
        if height > 16 and tokens == 8:
            yield Tile(tokens, 16, 8, slices=8)
    yield Tile(min(tokens, 64), 64, 4)
    if tokens > 8:
        yield Tile(min(tokens, 64), 128, 8)
    if tokens >= 128 and device.capability == HOPPER:  # others would spill
        yield Tile(128, 128, 8)
