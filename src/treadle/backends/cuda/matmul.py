"""Launching matmuls, by the fused kernel in one of several tilings or by cuBLAS."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, cast

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.device import HOPPER, TURING, AutotuneConfig, CudaDevice
from treadle.backends.cuda.fusion import Fused, FusionPlan
from treadle.backends.cuda.kernels import matmul as kernels
from treadle.backends.cuda.kernels.common import Prefetch
from treadle.backends.cuda.lowering import Lowering
from treadle.backends.cuda.packing import FEATURE_TILE, K_TILE, CudaMatrix, PackedArrays
from treadle.graph import ops
from treadle.weights.trellis import TrellisCoding

CUBLAS_ROWS = 128  # from here, dequantizing the weights once may pay
_MAX_TOKENS = 128
_MOST_SPLITS: int = kernels.MOST_SPLITS.value
_LEAST_SUMS = 1 << 22  # floats, which leaves room to split K in small steps
_ARRIVALS = 1 << 16
_EPILOGUE_CELLS = 16  # numbers that a thread takes at a time
_COMPARED_ROWS = 128


class MatmulTiling(NamedTuple):
    """An autotune config of the fused kernel: one program's tile, and how K is divided."""

    tokens: int
    features: int
    warps: int
    slices: int  # K tiles that a program takes at a time, one for each warp; or 1 for all warps
    splits: int  # programs that share the K of one tile
    stages: int = 0
    finishes: bool = (
        True  # otherwise an epilogue that needs several programs' sums is launched apart
    )


def _linears(kernel: Iterable[Fused]) -> list[ops.Linear]:
    return [op for fused in kernel for op in fused.anchors if isinstance(op, ops.Linear)]


def _features(op: ops.Linear) -> int:
    """How many packed rows a token meets."""
    return CudaMatrix.of(op).features // op.experts


def _suits_cublas(op: ops.Linear, rows: int) -> bool:
    return rows >= CUBLAS_ROWS and op.stacked == 1 and CudaMatrix.of(op).input_type == torch.half


def workspace_sizes(plan: FusionPlan, rows: int, outputs: int) -> tuple[int, int]:
    """How many float32 sums, and how many float16 weights for cuBLAS, matmuls need room for."""
    sums = weights = 0
    for linears in filter(None, map(_linears, plan.kernels)):
        most = plan.spaces[linears[0]].rows(rows, outputs)
        sums = max(sums, _LEAST_SUMS, most * sum(map(_features, linears)))
        for matrix in (CudaMatrix.of(op) for op in linears if _suits_cublas(op, most)):
            weights = max(weights, matrix.features * matrix.k_tiles * K_TILE)
    return sums, weights


class MatmulWorkspace:
    """Scratch memory that all matmuls share."""

    def __init__(self, device: CudaDevice, sums: int, weights: int) -> None:
        self.sums = kernels.Sums(device.zeros(sums), device.zeros(_ARRIVALS, dtype=torch.int32))
        self.weights = device.zeros(weights, dtype=torch.float16)


class Matmul:
    """A kernel of matmuls. A call launches it on that many rows, autotuned at first."""

    def __init__(
        self,
        lowering: Lowering,
        kernel: Sequence[Fused],
        weights: Mapping[CudaMatrix, PackedArrays],
        workspace: MatmulWorkspace,
    ) -> None:
        self._device, self._workspace, self._ops = lowering.device, workspace, _linears(kernel)
        self._matrices, first = list(map(CudaMatrix.of, self._ops)), self._ops[0]
        self._routing = lowering.routings[first.router] if first.router else None
        dispatches = self._routing and not lowering.plan.spaces[first.x].router
        self._row_tokens = self._routing.tables.row_tokens if dispatches else None
        self._experts, self._input_type = first.experts, self._matrices[0].input_type
        self._branches: tuple[kernels.Branch, ...] = ()
        self._features, forms = 0, []
        for fused in kernel:
            branch, form = _branch(lowering, fused, weights, self._features)
            self._branches += (branch,)
            self._features += len(branch.products) * branch.features
            forms.append(form)
        self._forms = kernels.LaunchForm(tuple(forms))
        self._chosen: dict[tuple[int, int, bool], AutotuneConfig] = {}
        self.early: tuple[Prefetch, ...] = ()
        self.late: tuple[Prefetch, ...] = ()

    def __call__(self, rows: int) -> None:
        if not rows:
            return
        # With all that the configs depend on, or two sizes would undo each other's autotuning.
        size = self._bucket(rows), self._tokens(rows), self._may_use_cublas(rows)
        if size not in self._chosen:
            shapes = [(matrix.stored.shape, matrix.experts) for matrix in self._matrices]
            work = f"matmul {self._forms} {shapes} x {size}"
            self._chosen[size] = self._device.autotune(work, self._configs(rows), rows, self._error)
        self._chosen[size](rows)

    def _error(self, config: AutotuneConfig, rows: int) -> float:
        """A config's relative error against the first tiling for one row, checked at load."""
        targets = (target.data for branch in self._branches for target in branch.memory.targets)
        results = [target[max(0, rows - _COMPARED_ROWS) : rows] for target in targets]
        self._workspace.sums.arrivals.zero_()  # a faulty config may have left a count
        self._fused(self._tilings(1)[0], rows)
        expected = torch.cat(results, 1).double()
        for result in results:
            result.zero_()
        config(rows)
        # Rows that pad a batch hold anything, and generating reports damaged weights.
        is_finite = expected.isfinite().all(1)
        actual, expected = torch.cat(results, 1).double()[is_finite], expected[is_finite]
        return float(torch.dist(actual, expected) / (expected.norm() + 1e-30))

    def _bucket(self, rows: int) -> int:
        """The rows, rounded up. Tensor cores take at least eight; Turing does without them."""
        return int(max(1 if self._device.capability == TURING else 8, next_power_of_2(rows)))

    def _tokens(self, rows: int) -> int:
        """How many rows one matrix may expect. Some experts get more than their share."""
        return self._bucket(rows if self._experts == 1 else cdiv(2 * rows, self._experts))

    def _may_use_cublas(self, rows: int) -> bool:
        return all(_suits_cublas(op, rows) for op in self._ops)

    def _tilings(self, rows: int) -> list[MatmulTiling]:
        tokens = self._tokens(rows)
        if self._device.capability == TURING:
            tokens = min(tokens, 4)
            # Two stages of 64 float32 features would not fit in its shared memory.
            features = min(64 // tokens, 32 if self._input_type == torch.float else 64)
            tilings = [MatmulTiling(tokens, features, 2, 1, splits) for splits in (4, 1)]
        elif self._input_type == torch.float:  # each multiplication takes three, and registers
            return [MatmulTiling(min(tokens, 16), 32, 4, 1, splits) for splits in (4, 1)]
        else:
            # On Hopper, two warps multiply without waiting for a group of four.
            sizes = product((4, 8), (4, 1) if tokens <= 64 else (1,))
            tile = min(tokens, 64)
            tilings = [MatmulTiling(tile, 16 * warps, warps, 1, splits) for warps, splits in sizes]
        if tokens >= _MAX_TOKENS and self._device.capability == HOPPER:  # others would spill
            tilings.append(MatmulTiling(_MAX_TOKENS, 128, 8, 1, 1))
        return [tiling._replace(finishes=False) for tiling in tilings if self._stages(tiling) > 1]

    def _configs(self, rows: int) -> dict[str, AutotuneConfig]:
        configs: dict[str, AutotuneConfig] = {}
        for tiling in self._tilings(rows):
            configs[str(tiling)] = partial(self._fused, tiling)
        if self._may_use_cublas(rows):
            configs["cuBLAS"] = self._cublas
        return configs

    def _stages(self, tiling: MatmulTiling) -> int:
        """How many steps along K can be in shared memory, or on their way there."""
        row_bytes = max(map(_row_bytes, self._matrices))
        stage = tiling.features * row_bytes + tiling.tokens * K_TILE * self._input_type.itemsize
        room = self._device.shared_bytes - tiling.features * K_TILE  # the rest changes layouts
        most = tiling.stages or (4 if tiling.tokens <= 16 else 3)
        return min(room // (stage * tiling.slices), most)

    def _fused(self, tiling: MatmulTiling, rows: int) -> None:
        device, sums = self._device, self._workspace.sums
        # Each expert may end in a tile that is not full.
        tiles = min(rows, cdiv(rows, tiling.tokens) + self._experts - 1)
        grid = tiles, self._features // tiling.features
        steps = min(matrix.k_tiles for matrix in self._matrices) // tiling.slices
        splits = min(tiling.splits, steps, len(sums.data) // (rows * self._features))
        most_splits = _MOST_SPLITS if tiling.splits > 1 else 1
        finishes = tiling.finishes and grid[0] * grid[1] <= _ARRIVALS
        is_light = 8 <= tiling.tokens <= 16 and self._input_type == torch.half
        device.launch(
            kernels.matmul,
            (*grid, splits),
            rows,
            self._branches,
            sums,
            splits,
            self._routing.tables if self._routing else None,
            self._row_tokens,
            self.early,
            self.late,
            FORMS=self._forms,
            EXPERTS=self._routing.padded if self._routing else 0,
            PRECISION="ieee" if device.capability == TURING else "tf32x3",
            TOKENS=tiling.tokens,
            FEATURES=tiling.features,
            SLICES=tiling.slices,
            SPLITS=most_splits,
            CELLS=32 * tiling.warps * _EPILOGUE_CELLS if finishes else 0,
            num_warps=tiling.warps,
            maxnreg=128 if is_light else 255,  # unasked, ptxas spills to use fewer
            num_stages=self._stages(tiling),
        )
        for branch, form in zip(self._branches, self._forms.branches, strict=True):
            has_all = most_splits == len(branch.products) == 1 and form.span <= tiling.features
            if not (finishes or has_all):
                self._finish(branch, form, rows, splits, most_splits)

    def _finish(
        self, branch: kernels.Branch, form: kernels.BranchForm, rows: int, splits: int, most: int
    ) -> None:
        """Launch a branch's epilogue apart."""
        features = max(form.span, FEATURE_TILE)
        tokens = max(1, (1024 if rows <= 64 else 4096) // features)
        self._device.launch(
            kernels.finish,
            (cdiv(rows, tokens), cdiv(branch.features, features)),
            rows,
            branch,
            self._workspace.sums,
            splits,
            FORM=form,
            TOKENS=tokens,
            FEATURES=features,
            SPLITS=most,
            num_warps=min(16, tokens * features // 256),
        )

    def _cublas(self, rows: int) -> None:
        """Dequantize each whole matrix, multiply with cuBLAS, and apply the epilogues."""
        sums = self._workspace.sums.data
        for branch, form in zip(self._branches, self._forms.branches, strict=True):
            features = branch.features
            for index, (x, arrays, k_tiles, _) in enumerate(branch.products):
                weights = self._workspace.weights[: features * k_tiles * K_TILE].view(features, -1)
                grid, constants = (k_tiles, features // 64), {"CODING": form[index], "FEATURES": 64}
                self._device.launch(kernels.dequantize, grid, arrays, k_tiles, weights, **constants)
                own = sums[(branch.first + index * features) * rows :][: rows * features]
                self._device.matmul(x[:rows], weights.T, own.view(rows, features))
            self._finish(branch, form, rows, 1, 1)


def _row_bytes(matrix: CudaMatrix) -> int:
    """The shared memory that one feature takes in a K tile."""
    size = matrix.nbytes // matrix.features // matrix.k_tiles
    # Each run of a trellis fetches all the words that it touches.
    return 3 * K_TILE // 2 if isinstance(matrix.stored.coding, TrellisCoding) else size + 8


def _branch(
    lowering: Lowering, fused: Fused, weights: Mapping[CudaMatrix, PackedArrays], first: int
) -> tuple[kernels.Branch, kernels.BranchForm]:
    linears, products = cast(list[ops.Linear], fused.anchors), []
    for op in linears:
        matrix = CudaMatrix.of(op)
        bias = None if op.bias is None else lowering.device.upload(matrix.placed(op.bias))
        products.append(
            kernels.Product(lowering.values[op.x], weights[matrix], matrix.k_tiles, bias)
        )
    formulas, memory = lowering.epilogue(fused)
    form = kernels.BranchForm(
        codings=tuple(CudaMatrix.of(each).kernel_coding for each in linears),
        formulas=formulas,
        span=matrix.parts * next_power_of_2(max(1, fused.group)),
        parts=matrix.parts,
        stacked=op.blocks,
        share=op.matrix.shape[1] if op.blocks > 1 else 0,  # 0 lets shapes share kernels
    )
    return kernels.Branch(tuple(products), memory, first, _features(op), matrix.part_rows), form
