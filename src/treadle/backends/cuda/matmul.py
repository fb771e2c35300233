"""Launching a matmul, by the fused kernel in one of several tilings or by cuBLAS."""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.device import HOPPER, TURING, AutotuneConfig, CudaDevice
from treadle.backends.cuda.kernels import matmul as kernels
from treadle.backends.cuda.kernels.common import SplitScratch, strided
from treadle.backends.cuda.moe import Routing
from treadle.backends.cuda.packing import FEATURE_TILE, K_TILE, CudaMatrix, PackedArrays
from treadle.weights.trellis import TrellisCoding

CUBLAS_ROWS = 128  # from here, dequantizing the weights once may pay
_MAX_TOKENS = 128
_MAX_WAVES = 4
_COMPARED_ROWS = 128


class MatmulTiling(NamedTuple):
    """An autotune config of the fused kernel: one program's tile, and how far K is split."""

    tokens: int
    features: int
    warps: int
    waves: int  # K is split until there are this many programs for each multiprocessor


def cublas_bytes(matrix: CudaMatrix, rows: int) -> int:
    """The scratch memory that cuBLAS needs for this many rows: its weights and its result."""
    if rows < CUBLAS_ROWS or matrix.input_type != torch.half or matrix.experts > 1:
        return 0
    return matrix.features * (2 * matrix.k_tiles * K_TILE + 4 * rows)


def most_cublas_bytes(sizes: Iterable[tuple[CudaMatrix, int]]) -> int:
    return max((cublas_bytes(matrix, rows) for matrix, rows in sizes), default=0)


class MatmulWorkspace:
    """Scratch memory that all matmuls share."""

    def __init__(self, device: CudaDevice, sizes: Iterable[tuple[CudaMatrix, int]]) -> None:
        programs = _MAX_WAVES * device.multiprocessors
        partials = device.zeros(programs * _MAX_TOKENS * FEATURE_TILE)
        self.splits = SplitScratch(partials, device.zeros(programs, dtype=torch.int32))
        self.cublas = device.zeros(most_cublas_bytes(sizes) // 2, dtype=torch.float16)


class Matmul:
    """A linear op with its memory. A call launches it on that many rows, autotuned at first."""

    def __init__(
        self,
        device: CudaDevice,
        workspace: MatmulWorkspace,
        matrix: CudaMatrix,
        arrays: PackedArrays,
        x: torch.Tensor,
        epilogue: kernels.Epilogue,
        routing: Routing | None,
        dispatches: bool,
    ) -> None:
        """`dispatches` says that x has a row for each token, and not yet one for each expert."""
        self._device, self._workspace, self._matrix = device, workspace, matrix
        self._arrays, self._x, self._epilogue, self._routing = arrays, x, epilogue, routing
        self._row_tokens = routing.row_tokens if routing and dispatches else None
        self._experts, self._stacked = (matrix.experts, 1) if routing else (1, matrix.experts)
        self._gated = matrix.parts == 2
        self._row_bytes = matrix.nbytes // matrix.features // matrix.k_tiles + 8  # of a K tile
        if isinstance(matrix.stored.coding, TrellisCoding):  # each run fetches its own words
            self._row_bytes = 3 * K_TILE
        self._chosen: dict[tuple[int, int, bool], AutotuneConfig] = {}

    def __call__(self, rows: int) -> None:
        if not rows:
            return
        # With all that the configs depend on, or two sizes would undo each other's autotuning.
        size = self._bucket(rows), self._tokens(rows), self._may_use_cublas(rows)
        if size not in self._chosen:
            stored, parts = self._matrix.stored, f"{self._matrix.parts} {self._matrix.experts}"
            work = f"matmul {stored.coding} {stored.shape} {parts} x {size}"
            self._chosen[size] = self._device.autotune(work, self._configs(rows), rows, self._error)
        self._chosen[size](rows)

    def _error(self, config: AutotuneConfig, rows: int) -> float:
        """A config's relative error against the tiling for one row, which was checked at load."""
        last_rows = self._epilogue.out.data[max(0, rows - _COMPARED_ROWS) : rows]
        self._workspace.splits.arrivals.zero_()  # a faulty config may have left a count
        self._fused(self._tilings(1)[0], rows)
        expected = last_rows.to(torch.float64, copy=True)
        last_rows.zero_()
        config(rows)
        if not expected.isfinite().all():  # the weights are damaged, which generating reports
            return 0.0
        return float(torch.dist(last_rows.double(), expected) / (expected.norm() + 1e-30))

    def _bucket(self, rows: int) -> int:
        """The rows, rounded up. Tensor cores take at least eight; Turing does without them."""
        return int(max(1 if self._device.capability == TURING else 8, next_power_of_2(rows)))

    def _tokens(self, rows: int) -> int:
        """How many rows one matrix may expect. Some experts get more than their share."""
        return self._bucket(rows if self._experts == 1 else cdiv(2 * rows, self._experts))

    def _may_use_cublas(self, rows: int) -> bool:
        return 0 < cublas_bytes(self._matrix, rows) <= self._workspace.cublas.nbytes

    def _tilings(self, rows: int) -> list[MatmulTiling]:
        tokens = self._tokens(rows)
        if self._device.capability == TURING:
            tokens = min(tokens, 4)
            # Two stages of 64 float32 features would not fit in its shared memory.
            features = min(64 // tokens, 32 if self._x.dtype == torch.float else 64)
            tilings = [MatmulTiling(tokens, features, 2, waves) for waves in (4, 2)]
        elif self._x.dtype == torch.float:  # each multiplication takes three, which takes registers
            return [MatmulTiling(min(tokens, 16), 32, 4, waves) for waves in (2, 4)]
        else:
            # On Hopper, two warps multiply without waiting for a group of four.
            sizes = product((4, 8, 2) if tokens <= 16 else (4, 8), (2, 4, 1))
            tile = min(tokens, 64)
            tilings = [MatmulTiling(tile, 16 * warps, warps, waves) for warps, waves in sizes]
        if tokens >= _MAX_TOKENS and self._device.capability == HOPPER:  # others would spill
            tilings.append(MatmulTiling(_MAX_TOKENS, 128, 8, 1))
        return [tiling for tiling in tilings if self._stages(tiling) > 1]

    def _configs(self, rows: int) -> dict[str, AutotuneConfig]:
        configs: dict[str, AutotuneConfig] = {}
        for tiling in self._tilings(rows):
            configs[str(tiling)] = partial(self._fused, tiling)
        if self._may_use_cublas(rows):
            configs["cuBLAS"] = self._cublas
        return configs

    def _stages(self, tiling: MatmulTiling) -> int:
        """How many K tiles can be in shared memory, or on their way there."""
        stage = tiling.features * self._row_bytes + tiling.tokens * K_TILE * self._x.element_size()
        room = self._device.shared_bytes - tiling.features * K_TILE  # the rest changes layouts
        return min(room // stage, 4 if tiling.tokens <= 16 else 3)

    def _fused(self, tiling: MatmulTiling, rows: int) -> None:
        device, matrix = self._device, self._matrix
        # Each expert may end in a tile that is not full.
        tiles = min(rows, cdiv(rows, tiling.tokens) + self._experts - 1)
        grid = tiles, matrix.features // self._experts // tiling.features
        wanted = tiling.waves * device.multiprocessors // (grid[0] * grid[1])
        splits = max(1, min(wanted, matrix.k_tiles // 2))
        is_light = 8 <= tiling.tokens <= 16 and self._x.dtype == torch.half
        device.launch(
            kernels.matmul,
            (*grid, splits),
            rows,
            self._x,
            self._arrays,
            matrix.k_tiles,
            self._epilogue,
            self._workspace.splits,
            splits,
            self._routing.starts if self._routing else None,
            self._row_tokens,
            EXPERTS=self._routing.padded if self._routing else 0,
            STACKED=self._stacked,
            SHARE=matrix.stored.shape[1] if self._stacked > 1 else 0,  # 0 lets shapes share kernels
            CODING=matrix.kernel_coding,
            PRECISION="ieee" if device.capability == TURING else "tf32x3",
            GATED=self._gated,
            TOKENS=tiling.tokens,
            FEATURES=tiling.features,
            num_warps=tiling.warps,
            maxnreg=128 if is_light else 255,  # unasked, ptxas spills to use fewer
            num_stages=self._stages(tiling),
        )

    def _cublas(self, rows: int) -> None:
        """Dequantize the whole matrix, multiply with cuBLAS, and apply the epilogue."""
        matrix, scratch, launch = self._matrix, self._workspace.cublas, self._device.launch
        features, size = matrix.features, matrix.features * matrix.k_tiles * K_TILE
        weights = scratch[:size].view(features, -1)
        # Float16 would round a result near 1e-5 by several percent.
        sums = scratch[size : size + 2 * rows * features].view(torch.float).view(rows, features)
        grid, arguments = (matrix.k_tiles, features // 64), (self._arrays, matrix.k_tiles, weights)
        launch(kernels.dequantize, grid, *arguments, CODING=matrix.kernel_coding, FEATURES=64)
        self._device.matmul(self._x[:rows], weights.T, sums)
        grid = features // FEATURE_TILE, cdiv(rows, 32)
        constants = {"GATED": self._gated, "TOKENS": 32, "FEATURES": FEATURE_TILE}
        launch(kernels.apply_epilogue, grid, rows, strided(sums), self._epilogue, **constants)
