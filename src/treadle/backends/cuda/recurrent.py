"""Launching the ops with a recurrent state."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from treadle.backends.cuda.batch import DeviceBatch, StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels import recurrent as kernels
from treadle.backends.cuda.kernels.common import Strided
from treadle.graph import ops

_BLOCK = 1024
_WKV_FEATURES = 128
# Tokens follow one another, so only small tiles of the state give enough programs.
_STATE_CELLS = 1024


class RecurrentLayer(NamedTuple):
    """A stateful op with its memory. Each scheduled chunk's tokens are scanned in order."""

    op: ops.Stateful
    device: CudaDevice
    batch: DeviceBatch
    states: Strided
    inputs: list[Strided]
    out: Strided

    def launch(self, shape: StepShape) -> None:
        op, device, batch, states, inputs, out = self
        memory = batch.arrays["chunk_rows"], batch.arrays["snapshots"], states
        launch = device.launch
        if isinstance(op, ops.TokenShift):
            block = min(_BLOCK, next_power_of_2(op.width))
            grid = cdiv(shape.rows, _BLOCK // block), cdiv(op.width, block)
            arguments = shape.rows, batch.arrays["row_chunks"], *memory, *inputs, out, op.width
            launch(kernels.token_shift, grid, *arguments, ROWS=_BLOCK // block, BLOCK=block)
        elif isinstance(op, ops.LinearAttention):
            keys = next_power_of_2(op.key_size)
            values = min(next_power_of_2(op.value_size), _STATE_CELLS // keys)
            heads = min(next_power_of_2(op.heads), _STATE_CELLS // keys // values)
            absent_delta = [] if op.delta_a else [None, None]
            launch(
                kernels.linear_attention,
                (shape.chunks, cdiv(op.heads, heads), cdiv(op.value_size, values)),
                *memory,
                out,
                op.heads,
                *inputs,
                *absent_delta,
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
            grid = shape.chunks, cdiv(op.width, _WKV_FEATURES)
            launch(kernels.wkv4, grid, *memory, out, op.width, *inputs, BLOCK=_WKV_FEATURES)
