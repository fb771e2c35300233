"""Launching linear attention: token by token, or by the chunked delta rule for prompts."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import TURING, AutotuneConfig
from treadle.backends.cuda.fusion import Fused
from treadle.backends.cuda.head_inputs import HeadInputs
from treadle.backends.cuda.kernels import chunked_delta_rule as chunked
from treadle.backends.cuda.kernels import linear_attention as kernels
from treadle.backends.cuda.kernels.common import Strided, strided
from treadle.backends.cuda.kernels.formula import Formula, FormulaMemory, Source
from treadle.backends.cuda.kernels.head_inputs import HeadOperand
from treadle.backends.cuda.kv_cache import padded
from treadle.backends.cuda.lowering import Formulas, Lowering, launch_elementwise, rerun_error
from treadle.backends.cuda.recurrent import chunks_of
from treadle.backends.packing import round_up
from treadle.graph import ops

_BLOCK_TOKENS: int = chunked.TOKENS.value
_MOST_BLOCK_KEYS = 128  # a block of wider heads would not fit in registers
_WARP_CELLS = 1024  # of a state, in the registers of one warp
_WARPS_EACH = 32  # for each multiprocessor; past that, a program takes several chunks in turn
_STORE = Formula("sequence", (Formula("store", (Formula("operand"),)),))


class ScanTiling(NamedTuple):
    """An autotune config that goes token by token: a program's columns of a state, and warps."""

    values: int
    warps: int


class BlockTiling(ScanTiling):
    """The same for the chunked delta rule."""


def _summary_sizes(op: ops.LinearAttention, rows: int) -> list[int]:
    """The floats of each of the `BlockSummaries`."""
    keys, height = padded(op.key_size), _BLOCK_TOKENS * (2 if op.delta_a else 1)
    sizes = keys, height * height, height * keys, keys * height
    blocks = rows // _BLOCK_TOKENS if keys <= _MOST_BLOCK_KEYS else 0
    return [blocks * op.heads * size for size in sizes]


def _results_size(op: ops.LinearAttention, rows: int) -> int:
    return round_up(rows * op.width, 16)  # so that what follows is aligned


def workspace_size(graph: Iterable[ops.Op], rows: int) -> int:
    """The floats of the scratch memory that all layers share."""
    layers = (op for op in graph if isinstance(op, ops.LinearAttention))
    sizes = (_results_size(op, rows) + sum(_summary_sizes(op, rows)) for op in layers)
    return max(sizes, default=0)


class LinearAttentionLayer:
    """A layer with its memory. A call launches it for a step of that shape, autotuned at first."""

    def __init__(
        self,
        lowering: Lowering,
        op: ops.LinearAttention,
        fused: Fused,
        states: torch.Tensor,
        workspace: torch.Tensor,
    ) -> None:
        self._op, self._device, self._batch = op, lowering.device, lowering.batch
        self._epilogue, self._group = lowering.epilogue(fused), fused.group
        self._results = Strided(workspace, op.width)  # before the epilogue
        self._for_summaries = workspace[_results_size(op, lowering.resources.rows) :]
        inputs = HeadInputs(op, lowering.plan.inlined.__contains__)
        self._head, operands = inputs.head, []
        for x, _, indices in inputs.operands:
            is_in_order = indices == tuple(range(op.heads))
            pieces = None if is_in_order else self._device.upload(np.array(indices, np.int32))
            operands.append(HeadOperand(lowering.buffer(x), pieces))
        self._memory = chunks_of(lowering), strided(states), tuple(operands)
        self._chosen: dict[StepShape, AutotuneConfig] = {}

    def __call__(self, shape: StepShape) -> None:
        if shape not in self._chosen:
            op, size = self._op, (next_power_of_2(shape.rows), shape.is_decode)
            sizes = f"{op.heads} x {op.key_size} x {op.value_size} from {self._head.kinds}"
            sizes += f" for groups of {self._group}"
            configs = {str(each): partial(self._run, each, shape) for each in self._tilings(shape)}
            self._chosen[shape] = self._device.autotune(
                f"linear attention {sizes} x {size}",
                configs,
                shape.rows,
                partial(self._error, shape),
            )
        self._chosen[shape](shape.rows)

    def _tilings(self, shape: StepShape) -> list[ScanTiling]:
        tilings, keys = [self._scan_tiling(1)], self._head.padded_keys
        if shape.is_decode:
            # With more threads than keys, Triton keeps the state in the layout that it is read in.
            tilings.append(self._scan_tiling(min(keys // 16, 8)))
        elif shape.rows > _BLOCK_TOKENS and keys <= _MOST_BLOCK_KEYS:
            has_tf32 = self._device.capability > TURING
            tilings += [BlockTiling(values, 4) for values in (16, 32) if has_tf32]
        return tilings

    def _scan_tiling(self, warps: int) -> ScanTiling:
        values = cdiv(_WARP_CELLS * warps, self._head.padded_keys)
        return ScanTiling(min(values, next_power_of_2(self._op.value_size)), warps)

    def _error(self, shape: StepShape, config: AutotuneConfig, rows: int) -> float:
        """A config's relative error against the first, which was checked at load."""
        targets = self._epilogue.memory.targets
        results = [target.data[: self._batch.counts.rows, : self._op.width] for target in targets]
        self._run(self._tilings(shape)[0], shape, rows)
        return rerun_error(results, partial(config, rows))

    def _run(self, tiling: ScanTiling, shape: StepShape, rows: int) -> None:
        """The epilogue takes its own launch, unless a program of decode has its whole groups."""
        sequence, memory = self._epilogue
        if shape.is_decode and self._group <= tiling.values:
            self._launch(kernels.decode_token, tiling, shape, memory, FORMULAS=sequence)
            return
        if shape.is_decode:
            plain = FormulaMemory((), (self._results,))
            self._launch(kernels.decode_token, tiling, shape, plain, FORMULAS=_STORE)
        elif isinstance(tiling, BlockTiling):
            self._run_chunked(tiling, shape)
        else:
            self._launch(kernels.scan_tokens, tiling, shape, self._results, AFTER_BLOCKS=False)
        memory = memory._replace(sources=(Source(self._results), *memory.sources))
        epilogue = Formulas(sequence, memory)
        launch_elementwise(self._device, epilogue, self._group, self._op.width, rows)

    def _run_chunked(self, tiling: BlockTiling, shape: StepShape) -> None:
        sizes = _summary_sizes(self._op, shape.rows)
        summaries = chunked.BlockSummaries(*torch.split(self._for_summaries[: sum(sizes)], sizes))
        grid, arguments = (self._op.heads, shape.rows // _BLOCK_TOKENS), (*self._memory, summaries)
        self._device.launch(
            chunked.summarize_blocks, grid, *arguments, HEAD=self._head, maxnreg=255
        )
        self._launch(chunked.scan_blocks, tiling, shape, summaries, self._results)
        rest = self._tilings(shape)[0]
        self._launch(kernels.scan_tokens, rest, shape, self._results, AFTER_BLOCKS=True)

    def _launch(
        self, kernel: Any, tiling: ScanTiling, shape: StepShape, *arguments: Any, **constants: Any
    ) -> None:
        """Launch a kernel that holds the state. Outside decode, most chunks may be padding."""
        slices, heads = cdiv(self._op.value_size, tiling.values), self._op.heads
        enough = cdiv(_WARPS_EACH * self._device.multiprocessors, slices * heads * tiling.warps)
        registers = 168 if shape.is_decode else 255  # unasked, ptxas spills to use fewer
        self._device.launch(
            kernel,
            (slices, heads, shape.chunks if shape.is_decode else min(shape.chunks, enough)),
            *self._memory,
            *arguments,
            **constants,
            HEAD=self._head,
            VALUES=tiling.values,
            num_warps=tiling.warps,
            maxnreg=registers if tiling.warps < 8 else 128,
        )
