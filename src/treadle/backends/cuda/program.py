"""Turning a graph into launches: which kernel runs on which memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.base import Resources
from treadle.backends.buffers import assign_buffers, buffer_sorts
from treadle.backends.communicator import Communicator
from treadle.backends.cuda import attention, matmul, recurrent
from treadle.backends.cuda.all_gather import NcclCommunicator, all_gather
from treadle.backends.cuda.batch import Batch, Shape
from treadle.backends.cuda.device import Device
from treadle.backends.cuda.kernels import elementwise, sampling, trellis
from treadle.backends.cuda.kernels import rows as row_kernels
from treadle.backends.cuda.moe import Routing
from treadle.backends.cuda.packing import CHUNK, Arrays, PackedMatrix
from treadle.backends.kv_cache import (
    kind_of,
    page_layout,
    rotation_blocks,
    state_layout,
    writes_cache,
)
from treadle.backends.packing import round_up
from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.spaces import spaces
from treadle.weights import StoredMatrix
from treadle.weights.trellis import RowTrellisCoding

_ROW_BLOCK = 128  # a product's tiles read past the last row
_EMBED_TOKENS = 16
_BLOCK = 1024
_MOST_CELLS = 2**31 - 1  # of a buffer, as kernels reckon places in it with 32 bits
_TURNS_AT_ONCE = 8192  # positions

_Sort = tuple[int, int, torch.dtype]  # a buffer's width, rows and type


def _half_ops(result: Op) -> set[Op]:
    """These results are made for a product, which then needs no launch to convert them."""
    inputs = ops.matmul_inputs(result).items()
    halves = {op for op, user in inputs if PackedMatrix.of(user).input_type == torch.half}
    for op in ops.in_order(result):
        is_gated = isinstance(op, ops.Linear) and op.gated
        if (
            isinstance(op, ops.Attention)
            or is_gated
            or (isinstance(op, ops.OutputRows) and op.x in halves)
        ):
            halves.add(op)
    return halves


def _sorts(result: Op, rows: int, outputs: int) -> Callable[[Op], _Sort]:
    halves, space = _half_ops(result), spaces(result)

    def sort_of(op: Op) -> _Sort:
        height = space[op].rows(rows, outputs) + _ROW_BLOCK * (op is not result)
        return op.width, height, torch.half if op in halves else torch.float

    return sort_of


def _copy_sort(op: ops.Linear, sort_of: Callable[[Op], _Sort]) -> _Sort | None:
    """That of a product's own copy of its input, if it cannot read that where it is."""
    (width, height, dtype), wanted = sort_of(op.x), PackedMatrix.of(op).input_type
    is_usable = dtype == wanted and not isinstance(op.x, ops.Columns | ops.Constant)
    return None if is_usable else (width, height, wanted)


def working_bytes(result: Op, rows: int, outputs: int, length: int) -> int:
    """All that grows with the size of a step, and the tables of RoPE's turns."""
    sort_of, space = _sorts(result, rows, outputs), spaces(result)
    linears = [op for op in ops.in_order(result) if isinstance(op, ops.Linear)]
    copies = filter(None, {_copy_sort(op, sort_of) for op in linears})
    sorts = [*buffer_sorts(result, sort_of), *copies]
    uses = [(PackedMatrix.of(op), space[op].rows(rows, outputs)) for op in linears]
    layers = ops.attention_layers(result)
    return (
        sum(round_up(width, CHUNK) * height * dtype.itemsize for width, height, dtype in sorts)
        + max((matmul.expanded_bytes(*use) for use in uses), default=0)
        + max((2 * rows * op.queries.width for op in layers), default=0)
        + sum(8 * length * len(rope.frequencies) for rope in {op.rope for op in layers})
        + 8 * outputs * result.width  # for drawing
    )


class Program:
    def __init__(
        self,
        result: Op,
        device: Device,
        resources: Resources,
        weights: Mapping[PackedMatrix, Arrays],
        caches: Sequence[torch.Tensor],
        states: torch.Tensor,
        communicator: Communicator | None = None,
    ) -> None:
        self._link = communicator
        self._device, self._resources, self._weights = device, resources, weights
        self._caches, self._shares = caches, page_layout(result, attention.layer_halves)[0]
        layers, self._spaces = ops.attention_layers(result), spaces(result)
        self._routings: dict[Op, Routing] = {}
        tilings = [attention.tiling(op, device, False) for op in layers]
        task_tokens = [tiling.queries // tiling.members for tiling in tilings]
        windows = {kind_of(op): op.window for op in layers}
        self.batch = Batch(resources, device, min(task_tokens, default=resources.rows), windows)
        linears = [op for op in ops.in_order(result) if isinstance(op, ops.Linear)]
        uses = [(PackedMatrix.of(op), self._capacity(op)) for op in linears]
        self._for_products = matmul.Workspace(device, uses)
        self._for_attention = attention.Workspace(device, layers, resources.rows)
        self._turns = {rope: self._turn_table(rope) for rope in {op.rope for op in layers}}
        self._states = {op: states[:, start:] for op, start in state_layout(result)[0].items()}
        self._prepared: dict[_Sort, torch.Tensor] = {}
        self._sort_of = _sorts(result, resources.rows, resources.outputs)
        self._values = assign_buffers(
            result, self._sort_of, self._buffer, lambda row: device.upload(row).expand(2, -1)
        )
        self.launches: list[Callable[[Shape], None]] = []
        self.uncapturable: set[Callable[[Shape], None]] = set()  # those that wait for the GPU
        for op in ops.in_order(result):
            self._lower(op)
        self.result = self._values[result][:, : result.width]
        has_logits = result.receives if isinstance(result, ops.AllGather) else True
        if has_logits and self.result.dtype == torch.float:
            self._draw()

    def _capacity(self, op: Op) -> int:
        return self._spaces[op].rows(self._resources.rows, self._resources.outputs)

    def _buffer(self, width: int, rows: int, dtype: torch.dtype) -> torch.Tensor:
        """The columns past the width stay zero, and products rely on that."""
        if rows * round_up(width, CHUNK) > _MOST_CELLS:
            raise TreadleError(
                f"{self._resources.rows} tokens of this model are too many for one step on a GPU; "
                "lower --chunk-size"
            )
        return self._device.zeros(rows, round_up(width, CHUNK), dtype=dtype)

    def _turn_table(self, rope: ops.Rope) -> torch.Tensor:
        """In pieces, as a long context's angles would take gigabytes of the host's memory."""
        length = self._resources.length
        table = self._device.zeros(length, 2, len(rope.frequencies))
        for start in range(0, length, _TURNS_AT_ONCE):
            stop = min(start + _TURNS_AT_ONCE, length)
            table[start:stop] = self._device.upload(rope.cos_sin(np.arange(start, stop)))
        return table

    def _row_count(self, op: Op) -> Callable[[Shape], int]:
        space = self._spaces[op]
        return lambda shape: space.rows(shape.rows, shape.outputs)

    def _lower(self, op: Op) -> None:
        values, out = self._values, self._values[op]
        match op:
            case ops.Embed(StoredMatrix(coding=RowTrellisCoding(bits))):
                self._embed_rings(op, bits)
            case ops.Embed():
                self._embed(op)
            case ops.Elementwise():
                self._map(op, op, out)
            case ops.OutputRows(x):
                self._select(op, self.batch.parts["output_rows"], values[x])
            case ops.Router():
                self._route(op)
            case ops.Dispatch(x, router):
                self._select(op, self._routings[router].row_tokens, values[x])
            case ops.ExpertLookup(router, table):
                self._select(op, self._routings[router].row_experts, self._device.upload(table))
            case ops.Combine(x, router):
                routing, rows = self._routings[router], self._row_count(op)
                self.launches.append(
                    lambda shape: routing.combine(rows(shape), values[x], out, op.width)
                )
            case ops.Concat(first, second):
                self._map(op, ops.Elementwise(ops.IDENTITY, (first,)), out)
                self._map(op, ops.Elementwise(ops.IDENTITY, (second,)), out[:, first.width :])
            case ops.Gather():
                self._gather(op)
            case ops.Linear():
                self._linear(op)
            case ops.Attention():
                self._attention(op)
            case ops.Stateful():
                memory = self._states[op], [values[x] for x in op.inputs], out
                self.launches.append(recurrent.Scan(op, self._device, self.batch, *memory).launch)
            case ops.AllGather():
                self._exchange(op)
            case ops.Columns() | ops.Constant():
                pass
            case _:
                raise NotImplementedError(type(op))

    def _map(self, user: Op, op: ops.Elementwise, out: torch.Tensor) -> None:
        rows, launch = self._row_count(user), self._device.launch
        group = op.group or min(op.width, _BLOCK)
        padded = next_power_of_2(group)
        groups = max(1, _BLOCK // padded)
        operands = recurrent.operand_arguments([self._values[x] for x in op.operands])
        self.launches.append(
            lambda shape: launch(
                elementwise.map_rows,
                (cdiv(rows(shape) * cdiv(op.width, group), groups),),
                *(rows(shape), *operands, out, out.stride(0), op.width),
                FORMULA=repr(op.formula),
                GROUP=group,
                GROUPS=groups,
                PADDED=padded,
                num_warps=min(16, groups * padded // 256),
            )
        )

    def _exchange(self, op: ops.AllGather) -> None:
        communicator, space, batch = self._link, self._spaces[op], self.batch
        piece = self._values[op.piece] if op.piece else None
        memory = piece, self._values[op], self._routings[op.router].places if op.router else None
        assert communicator
        is_on_host = not isinstance(communicator, NcclCommunicator)

        def launch(shape: Shape) -> None:
            fillers = batch.fillers * is_on_host  # ranks on the CPU have none
            all_gather(
                op, communicator, space.rows(shape.rows - fillers, shape.outputs - fillers), *memory
            )

        self.launches.append(launch)
        if is_on_host:
            self.uncapturable.add(launch)

    def _route(self, op: ops.Router) -> None:
        values, rows = self._values, self._row_count(op)
        self._routings[op] = routing = Routing(
            op, self._device, self._capacity(op), values[op.scores], values[op]
        )
        self.launches.append(lambda shape: routing.choose(rows(shape)))

    def _each_row(self, op: Op, kernel: Any, *inputs: Any) -> None:
        """Launch a kernel that takes these and then the op's output, for blocks of each row."""
        out, rows, launch = self._values[op], self._row_count(op), self._device.launch
        arguments, blocks = (*inputs, out, out.stride(0), op.width), cdiv(op.width, _BLOCK)
        self.launches.append(
            lambda shape: launch(kernel, (rows(shape), blocks), *arguments, BLOCK=_BLOCK)
        )

    def _select(self, op: Op, sources: torch.Tensor, x: torch.Tensor) -> None:
        self._each_row(op, row_kernels.select, sources, x, x.stride(0))

    def _gather(self, op: ops.Gather) -> None:
        x, sources = self._values[op.x], self._device.upload(op.sources.astype(np.int32))
        experts = self._routings[op.router].row_experts if op.router else None
        self._each_row(op, row_kernels.gather, sources, experts, x, x.stride(0), op.x.width)

    def _embed_rings(self, op: ops.Embed, bits: int) -> None:
        batch, out, launch = self.batch, self._values[op], self._device.launch
        records = self._weights[PackedMatrix.of(op)].codes
        arguments = (
            batch.parts[op.by],
            batch.drawn,
            records,
            out,
            out.stride(0),
        )
        self.launches.append(
            lambda shape: launch(
                trellis.embed_rings, (shape.rows, records.shape[1]), *arguments, BITS=bits
            )
        )

    def _embed(self, op: ops.Embed) -> None:
        matrix, out, launch = PackedMatrix.of(op), self._values[op], self._device.launch
        inputs = (
            self.batch.parts[op.by],
            self.batch.drawn,
            *self._weights[matrix],
            matrix.features,
            op.first,
            op.table.shape[0],
        )
        self.launches.append(
            lambda shape: launch(
                row_kernels.embed,
                (matrix.chunks, cdiv(shape.rows, _EMBED_TOKENS)),
                *(*inputs, out, shape.rows, op.width, out.stride(0)),
                CODING=matrix.kernel_coding,
                TOKENS=_EMBED_TOKENS,
            )
        )

    def _linear(self, op: ops.Linear) -> None:
        matrix, x, out = PackedMatrix.of(op), self._values[op.x], self._values[op]
        if sort := _copy_sort(op, self._sort_of):
            if sort not in self._prepared:
                self._prepared[sort] = self._buffer(*sort)
            x = self._prepared[sort]
            self._map(op.x, ops.Elementwise(ops.IDENTITY, (op.x,)), x)
        bias = None if op.bias is None else self._device.upload(matrix.placed(op.bias))
        residual = self._values[op.residual] if op.residual else None
        ending = bias, residual, 0 if residual is None else residual.stride(0), out
        arrays, rows = self._weights[matrix], self._row_count(op)
        routed = self._routings[op.router] if op.router else None, not self._spaces[op.x].router
        product = matmul.Product(
            self._device, self._for_products, matrix, arrays, x, ending, *routed
        )
        self.launches.append(lambda shape: product(rows(shape)))

    def _attention(self, op: ops.Attention) -> None:
        inputs = [self._values[x] for x in (op.queries, op.keys, op.values)]
        memory = (
            self._for_attention,
            inputs,
            self._turns[op.rope],
            self._caches[kind_of(op)][:, self._shares[op]],
            self._values[op],
            None if op.sinks is None else self._device.upload(op.sinks / np.log(np.float32(2))),
            writes_cache(op, self._shares),
        )
        layer = attention.AttentionLayer(op, self._device, self.batch, *memory)
        self.launches += (
            layer.write,
            layer.attend if self._resources.flash else layer.attend_plainly,
        )
        if (block := rotation_blocks(op)[1]) > 1:  # rotating the values again undoes it
            self._map(op, ops.Elementwise(("rotate", ops.IDENTITY), (op,), block), self._values[op])

    def _draw(self) -> None:
        logits, batch, launch = self.result, self.batch, self._device.launch
        shape = batch.max_outputs, logits.stride(0)
        scratch = self._device.zeros(*shape), self._device.zeros(*shape, dtype=torch.int32)
        arguments = logits, logits.stride(0), batch.parts["samples"], *scratch, batch.drawn
        block = min(4096, next_power_of_2(logits.shape[1]))
        self.launches.append(
            lambda shape: launch(
                sampling.sample, (shape.outputs,), *arguments, BLOCK=block, num_warps=16
            )
        )
