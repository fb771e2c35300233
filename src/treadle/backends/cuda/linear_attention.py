"""Launching linear attention: by the scan alone, or with the chunked delta rule for prompts."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import TURING, AutotuneConfig
from treadle.backends.cuda.head_inputs import HeadInputs, padded_size
from treadle.backends.cuda.kernels import linear_attention as kernels
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.cuda.lowering import Lowering
from treadle.backends.cuda.recurrent import chunks_of
from treadle.graph import ops

_LONGEST_BLOCK, _SHORTEST_BLOCK = 32, 16
_WIDEST_BLOCK = 128  # keys; a block of wider heads would not fit in registers
_WARPS_EACH = 32  # for each multiprocessor; past that, a program takes several chunks in turn


class ScanTiling(NamedTuple):
    """A program of `scan_tokens`: its columns of a head's state, and its warps."""

    values: int
    warps: int


class BlockTiling(NamedTuple):
    """The chunked form: a block's tokens, the warps that summarize it, and how it is scanned."""

    tokens: int
    summary_warps: int
    values: int
    warps: int
    stages: int
    flip: bool = False


def _summary_sizes(op: ops.LinearAttention, rows: int, tokens: int) -> list[int]:
    """The floats of each of the `BlockSummaries`."""
    keys, height = padded_size(op.key_size), tokens * (2 if op.delta_a else 1)
    sizes = keys, height * height, height * keys, keys * height
    return [rows // tokens * op.heads * size for size in sizes]


def workspace_size(graph: Iterable[ops.Op], rows: int) -> int:
    """The floats of the scratch memory that all layers share."""
    layers = (op for op in graph if isinstance(op, ops.LinearAttention))
    sizes = (
        sum(_summary_sizes(op, rows, tokens))
        for op in layers
        if op.key_size <= _WIDEST_BLOCK
        for tokens in (_SHORTEST_BLOCK, _LONGEST_BLOCK)
    )
    return max(sizes, default=0)


class LinearAttentionLayer:
    """A layer with its memory. A call launches it for a step of that shape, autotuned at first."""

    def __init__(
        self,
        lowering: Lowering,
        op: ops.LinearAttention,
        states: torch.Tensor,
        workspace: torch.Tensor,
    ) -> None:
        self._op, self._device, self._workspace = op, lowering.device, workspace
        self._batch, self._out = lowering.batch, lowering.buffer(op)
        inputs = HeadInputs(op, lowering.plan.inlined.__contains__)
        self._head, operands = inputs.head, []
        for x, _, indices in inputs.operands:
            is_in_order = indices == tuple(range(op.heads))
            pieces = None if is_in_order else self._device.upload(np.array(indices, np.int32))
            operands.append(kernels.HeadOperand(lowering.buffer(x), pieces))
        self._memory = chunks_of(lowering), strided(states), tuple(operands)
        self._chosen: dict[StepShape, AutotuneConfig] = {}

    def __call__(self, shape: StepShape) -> None:
        if shape not in self._chosen:
            op, size = self._op, (next_power_of_2(shape.rows), shape.is_decode)
            work = f"linear attention {op.heads} x {op.key_size} x {op.value_size}"
            work += f" {self._head.kinds} x {size}"
            error_of = partial(self._error, shape)
            self._chosen[shape] = self._device.autotune(
                work, self._configs(shape), shape.rows, error_of
            )
        self._chosen[shape](shape.rows)

    def _configs(self, shape: StepShape) -> dict[str, AutotuneConfig]:
        scans = self._scan_tilings(shape)
        configs: dict[str, AutotuneConfig] = {
            str(tiling): lambda _, tiling=tiling: self._scan_tokens(tiling, shape)
            for tiling in scans
        }
        for tiling in self._block_tilings(shape):
            configs[str(tiling)] = lambda _, tiling=tiling: self._chunked(tiling, scans[0], shape)
        return configs

    def _scan_tilings(self, shape: StepShape) -> list[ScanTiling]:
        values, keys = next_power_of_2(self._op.value_size), self._head.padded_keys
        warps = (1, 2, 4) if shape.is_decode else (1,)
        return list(dict.fromkeys(ScanTiling(min(values, 1024 * n // keys), n) for n in warps))

    def _block_tilings(self, shape: StepShape) -> list[BlockTiling]:
        is_narrow = self._op.key_size <= _WIDEST_BLOCK
        if shape.longest <= _SHORTEST_BLOCK or self._device.capability == TURING or not is_narrow:
            return []
        return [BlockTiling(16, 4, values, 4, 3, True) for values in (32, 16)]

    def _error(self, shape: StepShape, config: AutotuneConfig, rows: int) -> float:
        """A config's relative error against the first tiling of the scan."""
        results = self._out.data[: self._batch.counts.rows, : self._op.width]
        self._scan_tokens(self._scan_tilings(shape)[0], shape)
        expected = results.clone()
        results.zero_()
        config(rows)
        if not expected.isfinite().all():  # the weights are damaged, which generating reports
            return 0.0
        return float(torch.dist(results, expected) / (expected.norm() + 1e-30))

    def _chunked(self, tiling: BlockTiling, rest: ScanTiling, shape: StepShape) -> None:
        self._summarize_blocks(tiling, shape)
        self._scan_blocks(tiling, shape)
        self._scan_tokens(rest, shape, tiling.tokens)

    def _scan_tokens(self, tiling: ScanTiling, shape: StepShape, block_tokens: int = 0) -> None:
        self._device.launch(
            kernels.scan_tokens,
            self._grid(tiling, shape.chunks, shape.is_decode),
            *self._memory,
            self._out,
            HEAD=self._head,
            VALUES=tiling.values,
            TOKENS=block_tokens,
            STAGES=1 if shape.is_decode else 3,
            num_warps=tiling.warps,
            maxnreg=min(255, 2048 // tiling.warps),
        )

    def _summarize_blocks(self, tiling: BlockTiling, shape: StepShape) -> None:
        self._device.launch(
            kernels.summarize_blocks,
            (self._op.heads, shape.rows // tiling.tokens),
            *self._memory,
            self._summaries(tiling, shape),
            HEAD=self._head,
            TOKENS=tiling.tokens,
            num_warps=tiling.summary_warps,
            maxnreg=255,
        )

    def _scan_blocks(self, tiling: BlockTiling, shape: StepShape) -> None:
        self._device.launch(
            kernels.scan_blocks,
            self._grid(tiling, min(shape.chunks, shape.rows // tiling.tokens)),
            *self._memory,
            self._summaries(tiling, shape),
            self._out,
            HEAD=self._head,
            VALUES=tiling.values,
            TOKENS=tiling.tokens,
            STAGES=tiling.stages,
            FLIP=tiling.flip,
            num_warps=tiling.warps,
            maxnreg=255,
        )

    def _grid(
        self, tiling: ScanTiling | BlockTiling, chunks: int, is_full: bool = False
    ) -> tuple[int, int, int]:
        """Unless the batch `is_full`, most of its chunks may be empty, and get no programs."""
        slices, heads = cdiv(self._op.value_size, tiling.values), self._op.heads
        enough = cdiv(_WARPS_EACH * self._device.multiprocessors, slices * heads * tiling.warps)
        return slices, heads, chunks if is_full else min(chunks, enough)

    def _summaries(self, tiling: BlockTiling, shape: StepShape) -> kernels.BlockSummaries:
        sizes = _summary_sizes(self._op, shape.rows, tiling.tokens)
        return kernels.BlockSummaries(*self._workspace[: sum(sizes)].split(sizes))
