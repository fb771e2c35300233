"""Launching matmuls, by the fused kernel in one of several tilings or by cuBLAS."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.device import TURING, AutotuneConfig, CudaDevice
from treadle.backends.cuda.fusion import Fused, FusionPlan
from treadle.backends.cuda.kernels import matmul as kernels
from treadle.backends.cuda.lowering import BLOCK, Lowering, rerun_error
from treadle.backends.cuda.matmul_tiling import MatmulTiling, tilings
from treadle.backends.cuda.packing import FEATURE_TILE, K_TILE, CudaMatrix, PackedArrays
from treadle.graph import ops

CUBLAS_ROWS = 128  # from here, dequantizing the weights once may pay
_LEAST_SUMS = 1 << 22  # floats, which leaves room to split K in small steps
_ARRIVALS = 1 << 16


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
        self._experts = first.experts
        self._branches: tuple[kernels.Branch, ...] = ()
        self._features, forms = 0, []
        for fused in kernel:
            branch, form = _branch(lowering, fused, weights, self._features)
            self._branches += (branch,)
            self._features += len(branch.products) * branch.features
            forms.append(form)
        self._forms = kernels.LaunchForm(tuple(forms))
        self._chosen: dict[tuple[int, bool], AutotuneConfig] = {}

    def __call__(self, rows: int) -> None:
        if not rows:
            return
        # With all that the configs depend on, or two sizes would undo each other's autotuning.
        size = next_power_of_2(rows), self._may_use_cublas(rows)
        if size not in self._chosen:
            # The forms do not tell one type of float from another.
            sorts = [
                (each.stored.shape, each.stored.coding, each.experts) for each in self._matrices
            ]
            work = f"matmul {self._forms} {sorts} x {size}"
            self._chosen[size] = self._device.autotune(work, self._configs(rows), rows, self._error)
        self._chosen[size](rows)

    def _error(self, config: AutotuneConfig, rows: int) -> float:
        """A config's relative error against the first tiling for one row."""
        targets = (target.data for branch in self._branches for target in branch.memory.targets)
        results = [target[:rows] for target in targets]
        self._workspace.sums.arrivals.zero_()  # a faulty config may have left a count
        self._fused(self._tilings(1)[0], rows)
        return rerun_error(results, partial(config, rows))

    def _may_use_cublas(self, rows: int) -> bool:
        return all(_suits_cublas(op, rows) for op in self._ops)

    def _tilings(self, rows: int) -> list[MatmulTiling]:
        rows = next_power_of_2(rows)
        # Some experts get more than their share.
        tokens = rows if self._experts == 1 else next_power_of_2(cdiv(2 * rows, self._experts))
        if self._device.capability > TURING:  # tensor cores take at least eight
            tokens = max(8, tokens)
        return tilings(self._device, self._matrices, self._forms, self._features, tokens, rows)

    def _configs(self, rows: int) -> dict[str, AutotuneConfig]:
        configs: dict[str, AutotuneConfig] = {}
        for tiling in self._tilings(rows):
            configs[str(tiling)] = partial(self._fused, tiling)
        if self._may_use_cublas(rows):
            configs["cuBLAS"] = self._cublas
        return configs

    def _fused(self, tiling: MatmulTiling, rows: int) -> None:
        sums, tile = self._workspace.sums, tiling.tile
        # Each expert may end in a tile that is not full.
        tiles = min(rows, cdiv(rows, tile.tokens) + self._experts - 1)
        grid = tiles, self._features // tile.features
        splits = min(tiling.splits, len(sums.data) // (rows * self._features))
        merges = tiling.merges and grid[0] * grid[1] <= _ARRIVALS
        is_light = tile.tokens == 8 and tile.slices  # and leaves room for the next launch
        self._device.launch(
            kernels.matmul,
            (*grid, splits),
            rows,
            self._branches,
            sums,
            splits,
            self._routing.tables if self._routing else None,
            FORMS=self._forms,
            EXPERTS=self._routing.padded if self._routing else 0,
            TILE=tile,
            SPLITS=tiling.most_splits,
            MERGES=merges,
            num_warps=tile.warps,
            maxnreg=128 if is_light else 255,  # unasked, ptxas spills to use fewer
            num_stages=1 if tile.slices else 3,
        )
        for branch, form in zip(self._branches, self._forms.branches, strict=True):
            if not merges and kernels.needs_merging(form, tile.features, tiling.most_splits):
                self._finish(branch, form, rows, splits, tiling.most_splits)

    def _finish(
        self, branch: kernels.Branch, form: kernels.BranchForm, rows: int, splits: int, most: int
    ) -> None:
        """Launch a branch's epilogue apart."""
        features = max(form.together, FEATURE_TILE)
        tokens = max(1, BLOCK // features)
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
            for index, (x, arrays, k_tiles, *_) in enumerate(branch.products):
                weights = self._workspace.weights[: features * k_tiles * K_TILE].view(features, -1)
                grid, constants = (
                    (k_tiles, features // 64),
                    {"CODING": form[index], "WARPS": 4, "maxnreg": 255},
                )
                self._device.launch(kernels.dequantize, grid, arrays, k_tiles, weights, **constants)
                own = sums[(branch.first + index * features) * rows :][: rows * features]
                self._device.matmul(x[:rows], weights.T, own.view(rows, features))
            self._finish(branch, form, rows, 1, 1)


def _branch(
    lowering: Lowering, fused: Fused, weights: Mapping[CudaMatrix, PackedArrays], first: int
) -> tuple[kernels.Branch, kernels.BranchForm]:
    linears, products = cast(list[ops.Linear], fused.anchors), []
    for op in linears:
        matrix = CudaMatrix.of(op)
        bias = None if op.bias is None else lowering.device.upload(matrix.placed(op.bias))
        row_tokens = None
        if op.router and not lowering.plan.spaces[op.x].router:
            row_tokens = lowering.routings[op.router].tables.row_tokens
        products.append(
            kernels.Product(
                lowering.values[op.x], weights[matrix], matrix.k_tiles, bias, row_tokens
            )
        )
    formulas, memory = lowering.epilogue(fused)
    form = kernels.BranchForm(
        codings=tuple(CudaMatrix.of(each).kernel_coding for each in linears),
        formulas=formulas,
        together=matrix.parts * next_power_of_2(max(1, fused.group)),
        parts=matrix.parts,
        stacked=op.blocks,
        share=op.matrix.shape[1] if op.blocks > 1 else 0,  # 0 lets shapes share kernels
    )
    return kernels.Branch(tuple(products), memory, first, _features(op), matrix.part_rows), form
