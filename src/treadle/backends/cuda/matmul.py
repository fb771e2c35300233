"""The ways to launch a matrix product. Timing chooses among them."""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.device import HOPPER, TURING, Device, Way
from treadle.backends.cuda.kernels import matmul
from treadle.backends.cuda.moe import Routing
from treadle.backends.cuda.packing import CHUNK, FEATURE_BLOCK, Arrays, PackedMatrix
from treadle.weights.trellis import TrellisCoding

CUBLAS_ROWS = 128  # from here, expanding the weights once may pay
_MAX_TOKENS = 128
_MAX_WAVES = 4
_COMPARED_ROWS = 128


class Tiling(NamedTuple):
    tokens: int
    features: int
    warps: int
    waves: int  # the input is split until there are this many programs for each processor


def expanded_bytes(matrix: PackedMatrix, rows: int) -> int:
    """The scratch memory that cuBLAS needs for this many rows: its weights and its result."""
    if rows < CUBLAS_ROWS or matrix.input_type != torch.half or matrix.experts > 1:
        return 0
    return matrix.features * (2 * matrix.chunks * CHUNK + 4 * rows)


class Workspace:
    """Scratch memory that all products share."""

    def __init__(self, device: Device, uses: Iterable[tuple[PackedMatrix, int]]) -> None:
        programs = _MAX_WAVES * device.processors
        self.partials = device.zeros(programs * _MAX_TOKENS * FEATURE_BLOCK)
        self.arrivals = device.zeros(programs, dtype=torch.int32)
        size = max((expanded_bytes(*use) for use in uses), default=0)
        self.expanded = device.zeros(size // 2, dtype=torch.float16)


class Product:
    def __init__(
        self,
        device: Device,
        workspace: Workspace,
        matrix: PackedMatrix,
        arrays: Arrays,
        x: torch.Tensor,
        ending: tuple[torch.Tensor | None, torch.Tensor | None, int, torch.Tensor],
        routing: Routing | None = None,
        dispatches: bool = False,
    ) -> None:
        """`ending` is the bias, the residual, its stride, and the output."""
        tables = (
            (routing.starts, routing.row_tokens if dispatches else None)
            if routing
            else (None, None)
        )
        self._routing, self._tables = routing, tables
        self._device, self._workspace, self._matrix, self._x = device, workspace, matrix, x
        self._weights, self._ending = (*arrays, matrix.features, matrix.chunks), ending
        self._sizes = matrix.part_rows, ending[-1].stride(0)
        self._experts, self._blocks = (matrix.experts, 1) if routing else (1, matrix.experts)
        self._gated = matrix.parts == 2
        self._row_bytes = matrix.nbytes // matrix.features // matrix.chunks + 8  # of a chunk
        if isinstance(matrix.stored.coding, TrellisCoding):  # each run fetches its own words
            self._row_bytes = 3 * CHUNK
        self._chosen: dict[tuple[int, int, bool], Way] = {}
        self._name = (
            f"product {matrix.stored.coding} {matrix.stored.shape} {matrix.parts} {matrix.experts}"
        )

    def __call__(self, rows: int) -> None:
        if not rows:
            return
        # With all that the ways depend on, or two counts of rows would undo each other's tuning.
        size = self._bucket(rows), self._tokens(rows), self._may_expand(rows)
        if size not in self._chosen:
            work, ways = f"{self._name} x {size}", self._ways(rows)
            self._chosen[size] = self._device.fastest(work, ways, rows, self._error)
        self._chosen[size](rows)

    def _error(self, way: Way, rows: int) -> float:
        """Against the tiling that all others, and through them the reference, are compared with."""
        last_rows = self._ending[-1][max(0, rows - _COMPARED_ROWS) : rows]
        self._workspace.arrivals.zero_()  # a faulty way may have left a count
        self._fused(self._tilings(1)[0], rows)
        expected = last_rows.to(torch.float64, copy=True)
        last_rows.zero_()
        way(rows)
        if not expected.isfinite().all():  # the weights are damaged, which generating reports
            return 0.0
        return float(
            torch.dist(last_rows.double(), expected) / (expected.square().sum().sqrt() + 1e-30)
        )

    def _bucket(self, rows: int) -> int:
        # Tensor cores take eight tokens at the least; on Turing, Triton does without them.
        return int(max(1 if self._device.capability == TURING else 8, next_power_of_2(rows)))

    def _tokens(self, rows: int) -> int:
        """That a matrix may expect. Some experts get more than their share."""
        return self._bucket(rows if self._experts == 1 else cdiv(2 * rows, self._experts))

    def _may_expand(self, rows: int) -> bool:
        return 0 < expanded_bytes(self._matrix, rows) <= self._workspace.expanded.nbytes

    def _tilings(self, rows: int) -> list[Tiling]:
        tokens = self._tokens(rows)
        if self._device.capability == TURING:
            tokens = min(tokens, 4)
            tilings = [Tiling(tokens, 64 // tokens, 2, waves) for waves in (4, 2)]
        elif self._x.dtype == torch.float:  # each product is made of three, which takes registers
            return [Tiling(min(tokens, 16), 32, 4, waves) for waves in (2, 4)]
        else:
            # On Hopper, two warps multiply without waiting for a group of four.
            sizes = product((4, 8, 2) if tokens <= 16 else (4, 8), (2, 4, 1))
            tilings = [Tiling(min(tokens, 64), 16 * warps, warps, waves) for warps, waves in sizes]
        if tokens >= _MAX_TOKENS and self._device.capability == HOPPER:  # others would spill
            tilings.append(Tiling(_MAX_TOKENS, 128, 8, 1))
        return [tiling for tiling in tilings if self._stages(tiling) > 1]

    def _ways(self, rows: int) -> dict[str, Way]:
        ways: dict[str, Way] = {str(t): partial(self._fused, t) for t in self._tilings(rows)}
        if self._may_expand(rows):
            ways["cuBLAS"] = self._expanded
        return ways

    def _stages(self, tiling: Tiling) -> int:
        """How many chunks can be in shared memory, or on their way there."""
        stage = tiling.features * self._row_bytes + tiling.tokens * CHUNK * self._x.element_size()
        room = self._device.shared_bytes - tiling.features * CHUNK  # less some for changing layouts
        return min(room // stage, 4 if tiling.tokens <= 16 else 3)

    def _fused(self, tiling: Tiling, rows: int) -> None:
        device, matrix = self._device, self._matrix
        # Each expert may end in a tile that is not full.
        tiles = min(rows, cdiv(rows, tiling.tokens) + self._experts - 1)
        grid = tiles, matrix.features // self._experts // tiling.features
        wanted = tiling.waves * device.processors // (grid[0] * grid[1])
        splits = max(1, min(wanted, matrix.chunks // 2))
        is_light = 8 <= tiling.tokens <= 16 and self._x.dtype == torch.half
        device.launch(
            matmul.product,
            (*grid, splits),
            *(self._x, *self._weights, *self._ending, rows, *self._sizes),
            *(self._workspace.partials, self._workspace.arrivals, splits, *self._tables),
            EXPERTS=self._routing.padded if self._routing else 0,
            BLOCKS=self._blocks,
            SHARE=matrix.stored.shape[1] * (self._blocks > 1),  # so others share a compiled kernel,
            CODING=matrix.kernel_coding,
            PRECISION="ieee" if device.capability == TURING else "tf32x3",
            GATED=self._gated,
            TOKENS=tiling.tokens,
            FEATURES=tiling.features,
            num_warps=tiling.warps,
            maxnreg=128 if is_light else 255,  # unasked, ptxas spills to use fewer
            num_stages=self._stages(tiling),
        )

    def _expanded(self, rows: int) -> None:
        device, matrix, scratch = self._device, self._matrix, self._workspace.expanded
        features, size = matrix.features, matrix.features * matrix.chunks * CHUNK
        weights = scratch[:size].view(features, -1)
        # Float16 would round a result near 1e-5 by several percent.
        plain = scratch[size : size + 2 * rows * features].view(torch.float).view(rows, features)
        grid = matrix.chunks, features // 64
        coding = matrix.kernel_coding
        device.launch(matmul.expand, grid, *self._weights, weights, CODING=coding, FEATURES=64)
        device.matmul(self._x[:rows], weights.T, plain)
        device.launch(
            matmul.finish_product,
            (features // FEATURE_BLOCK, cdiv(rows, 32)),
            *(plain, features, *self._ending, rows, *self._sizes),
            GATED=self._gated,
            TOKENS=32,
            FEATURES=FEATURE_BLOCK,
        )
