"""Launching the ops with a state."""

from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.batch import Batch, Shape
from treadle.backends.cuda.device import Device
from treadle.backends.cuda.kernels import recurrent as kernels
from treadle.graph import ops

_BLOCK = 1024
_SCANNED_FEATURES = 128
# Tokens follow one another, so only small blocks of the state give enough programs.
_SCANNED_CELLS = 1024


def operand_arguments(tensors: list[torch.Tensor]) -> tuple[tuple[Any, ...], ...]:
    return tuple(tensors), tuple(tensor.stride(0) for tensor in tensors)


class Scan(NamedTuple):
    op: ops.Stateful
    device: Device
    batch: Batch
    states: torch.Tensor
    inputs: list[torch.Tensor]
    out: torch.Tensor

    def launch(self, shape: Shape) -> None:
        op, launch, parts = self.op, self.device.launch, self.batch.parts
        memory = (
            *(parts["runs"], self.states, self.states.stride(0)),
            *(*operand_arguments(self.inputs), self.out, self.out.stride(0)),
        )
        if isinstance(op, ops.TokenShift):
            block = min(_BLOCK, next_power_of_2(op.width))
            grid = cdiv(shape.rows, _BLOCK // block), cdiv(op.width, block)
            arguments = shape.rows, parts["row_runs"], *memory, op.width
            launch(kernels.shift, grid, *arguments, ROWS=_BLOCK // block, BLOCK=block)
        elif isinstance(op, ops.LinearAttention):
            keys = next_power_of_2(op.key_size)
            values = min(next_power_of_2(op.value_size), _SCANNED_CELLS // keys)
            heads = min(next_power_of_2(op.heads), _SCANNED_CELLS // keys // values)
            launch(
                kernels.recur,
                (shape.runs, cdiv(op.heads, heads), cdiv(op.value_size, values)),
                *(*memory, op.heads),
                KEY_SIZE=op.key_size,
                VALUE_SIZE=op.value_size,
                READS_FIRST=op.reads_first,
                HEADS=heads,
                KEYS=keys,
                VALUES=values,
                num_warps=1,  # its sums then need no shared memory
                maxnreg=255,
            )
        else:
            grid = shape.runs, cdiv(op.width, _SCANNED_FEATURES)
            launch(kernels.wkv4, grid, *memory, op.width, BLOCK=_SCANNED_FEATURES)
