"""Lowering a graph to launches: which kernel runs on which memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from triton import cdiv

from treadle.backends.base import MAX_BATCH, Resources
from treadle.backends.buffers import assign_buffers, buffer_sorts
from treadle.backends.communicator import Communicator
from treadle.backends.cuda import (
    attention,
    collectives,
    encoder_attention,
    linear_attention,
    matmul,
    moe,
    recurrent,
)
from treadle.backends.cuda.attention_tasks import AttentionPlanner
from treadle.backends.cuda.batch import DeviceBatch
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.fusion import Cast, Fused, FusionPlan
from treadle.backends.cuda.kernels import rows as row_kernels
from treadle.backends.cuda.kernels import trellis
from treadle.backends.cuda.kv_cache import layer_halves
from treadle.backends.cuda.lowering import Lowering
from treadle.backends.cuda.packing import K_TILE, CudaMatrix, PackedArrays
from treadle.backends.cuda.sampler import CudaSampler, sampler_bytes
from treadle.backends.draft_head import head_shares
from treadle.backends.kv_cache import page_layout, state_layout
from treadle.backends.packing import round_up
from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.weights.trellis import RowTrellisCoding

_EMBED_ROWS = 16
_MOST_CELLS = 2**31 - 1  # of a buffer, as kernels reckon places in it with 32 bits


class _BufferSpec(NamedTuple):
    width: int
    rows: int
    dtype: torch.dtype


def _buffer_specs(plan: FusionPlan, rows: int, outputs: int) -> dict[Op, _BufferSpec]:
    """The buffer that each stored op writes, in the largest step."""

    def dtype(op: Op) -> torch.dtype:
        if isinstance(op, Cast):
            return op.dtype
        return torch.half if isinstance(op, ops.Attention | ops.AllReduce) else torch.float

    heights = {op: plan.spaces[op].rows(rows, outputs) for op in plan.stored}
    return {op: _BufferSpec(op.width, height, dtype(op)) for op, height in heights.items()}


def _input_width(result: Op) -> int:
    return sum(op.width for op in ops.in_order(result) if isinstance(op, ops.InputRows))


def working_bytes(result: Op, rows: int, outputs: int, length: int) -> int:
    """The memory that grows with the size of a step, and RoPE's cos/sin caches."""
    plan, layers = FusionPlan(result), ops.attention_layers(result)
    buffers = buffer_sorts(plan.accesses, _buffer_specs(plan, rows, outputs).__getitem__)
    sums, weights = matmul.workspace_sizes(plan, rows, outputs)
    return (
        sum(round_up(width, K_TILE) * height * dtype.itemsize for width, height, dtype in buffers)
        + (4 * sums + 2 * weights)
        + attention.working_bytes(layers, rows, length)
        + encoder_attention.working_bytes(plan.spaces, rows, length)
        + 4 * linear_attention.workspace_size(plan.spaces, rows)
        + 4 * rows * _input_width(result)
        + (sampler_bytes(outputs, result.width) if outputs <= MAX_BATCH else 0)
    )


class CudaProgram:
    """A graph as a list of `launches` over fixed buffers, and a `sampler` of its result.

    No launch refers back to the program, so its memory is freed as soon as it is dropped.
    """

    def __init__(
        self,
        result: Op,
        device: CudaDevice,
        resources: Resources,
        weights: Mapping[CudaMatrix, PackedArrays],
        caches: Sequence[torch.Tensor],
        states: torch.Tensor,
        communicator: Communicator | None = None,
        model: "CudaProgram | None" = None,
    ) -> None:
        """A draft head's program shares the pages and RoPE's tables of its `model`."""
        self._device, self.resources, self._communicator = device, resources, communicator
        self._weights = weights
        plan = FusionPlan(result)
        result = plan.result
        self._shares: dict[Op, slice] = (
            head_shares(result, model._shares) if model else page_layout(result, layer_halves)[0]
        )
        self._states, self._state_starts = states, state_layout(result)[0]
        layers, rows, outputs = ops.attention_layers(result), resources.rows, resources.outputs
        planner = AttentionPlanner(layers, device, resources)
        self.batch = DeviceBatch(resources, device, planner, _input_width(result))
        self._for_matmuls = matmul.MatmulWorkspace(
            device, *matmul.workspace_sizes(plan, rows, outputs)
        )
        self._encoder = encoder_attention.EncoderLayers(plan.spaces, device, resources)
        self._for_recurrences = device.zeros(linear_attention.workspace_size(plan.spaces, rows))
        self._attention: attention.AttentionLayers = attention.AttentionLayers(
            layers, device, resources, caches, self._shares, model._attention if model else None
        )
        values = assign_buffers(
            plan.accesses,
            _buffer_specs(plan, rows, outputs).__getitem__,
            self._buffer,
            lambda row: device.upload(row).expand(2, -1),
        )
        self._lowering = lowering = Lowering(plan, device, resources, self.batch, values)
        self.launches, self.uncapturable = lowering.launches, lowering.uncapturable
        for kernel in plan.kernels:
            self._lower(kernel)
        self.result = values[result][:, : result.width]
        has_logits = result.receives if isinstance(result, ops.AllGather) else True
        samples = has_logits and self.result.dtype == torch.float
        samples &= outputs <= MAX_BATCH and not model
        self.sampler = CudaSampler(device, self.result, self.batch.sampled) if samples else None

    def _buffer(self, width: int, rows: int, dtype: torch.dtype) -> torch.Tensor:
        """A new buffer, padded to whole K tiles. Matmuls rely on the padding to stay zero."""
        if rows * round_up(width, K_TILE) > _MOST_CELLS:
            raise TreadleError(
                f"{self.resources.rows} tokens of this model are too many for one step on a GPU; "
                "lower --chunk-size"
            )
        return self._device.zeros(rows, round_up(width, K_TILE), dtype=dtype)

    def _lower(self, kernel: list[Fused]) -> None:
        """Add the launches of one of the plan's kernels."""
        lowering, fused = self._lowering, kernel[0]
        buffer = lowering.buffer
        match op := fused.members[0]:
            case ops.Embed():
                self._embed(op)
            case ops.PreviousRow(x, first):
                arguments = self.batch.arrays["row_chunks"], buffer(x), buffer(first), buffer(op)
                lowering.add_by_row(op, row_kernels.previous_rows, *arguments)
            case ops.Elementwise():
                lowering.add_elementwise(op, lowering.epilogue(fused), fused.group)
            case ops.Router():
                moe.lower_router(lowering, op)
            case ops.Combine():
                moe.lower_combine(lowering, op, fused)
            case ops.Concat(first, second):
                out = lowering.values[op]
                lowering.add_formula(op, ops.IDENTITY, first, out)
                lowering.add_formula(op, ops.IDENTITY, second, out[:, first.width :])
            case ops.Linear():
                lowering.add(op, matmul.Matmul(lowering, kernel, self._weights, self._for_matmuls))
            case ops.Attention():
                self._attention.lower(lowering, fused)
            case ops.EncoderAttention():
                self._encoder.lower(lowering, op)
            case ops.TokenShift():
                recurrent.lower_token_shifts(lowering, fused, self._states, self._state_starts)
            case ops.Wkv4():
                recurrent.lower_wkv4(lowering, op, self._states[:, self._state_starts[op] :])
            case ops.LinearAttention():
                memory = self._states[:, self._state_starts[op] :], self._for_recurrences
                self.launches.append(
                    linear_attention.LinearAttentionLayer(lowering, op, fused, *memory)
                )
            case ops.AllGather():
                assert self._communicator
                collectives.lower(lowering, op, self._communicator)
            case ops.Columns() | ops.Constant():
                pass
            case _:
                raise NotImplementedError(type(op))

    def _embed(self, op: ops.Embed) -> None:
        matrix, out, launch = CudaMatrix.of(op), self._lowering.buffer(op), self._device.launch
        ids, sampled, table = self.batch.arrays[op.by], self.batch.sampled, self._weights[matrix]
        coding = matrix.kernel_coding

        def launch_rows(rows: int) -> None:
            if isinstance(coding, RowTrellisCoding):
                grid = rows, table.codes.shape[1]
                launch(trellis.embed_rings, grid, ids, sampled, table.codes, out, BITS=coding.bits)
            else:
                grid = matrix.k_tiles, cdiv(rows, _EMBED_ROWS)
                arguments = rows, ids, sampled, table, op.first, op.table.shape[0], out, op.width
                launch(row_kernels.embed, grid, *arguments, CODING=coding, ROWS=_EMBED_ROWS)

        self._lowering.add(op, launch_rows)
