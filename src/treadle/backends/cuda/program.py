"""Lowering a graph to launches: which kernel runs on which memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.base import Resources
from treadle.backends.buffers import assign_buffers, buffer_sorts
from treadle.backends.communicator import Communicator
from treadle.backends.cuda import attention, matmul
from treadle.backends.cuda.all_gather import NcclCommunicator, all_gather
from treadle.backends.cuda.batch import DeviceBatch, StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels import elementwise, moe, sampling, trellis
from treadle.backends.cuda.kernels import rows as row_kernels
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.cuda.kernels.matmul import Epilogue
from treadle.backends.cuda.kv_cache import layer_halves
from treadle.backends.cuda.moe import Routing
from treadle.backends.cuda.packing import K_TILE, CudaMatrix, PackedArrays
from treadle.backends.cuda.recurrent import RecurrentLayer
from treadle.backends.draft_head import head_shares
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
from treadle.weights.trellis import RowTrellisCoding

_SPARE_ROWS = 128  # a matmul's tiles read past the last row
_EMBED_ROWS = 16
_BLOCK = 1024
_MOST_CELLS = 2**31 - 1  # of a buffer, as kernels reckon places in it with 32 bits
_COS_SIN_AT_ONCE = 8192  # positions

Launch = Callable[[StepShape], None]


class _BufferSpec(NamedTuple):
    width: int
    rows: int
    dtype: torch.dtype


def _half_ops(result: Op) -> set[Op]:
    """The ops that write float16 for a matmul, which then needs no launch to convert them."""
    inputs = ops.matmul_inputs(result).items()
    halves = {op for op, user in inputs if CudaMatrix.of(user).input_type == torch.half}
    for op in ops.in_order(result):
        is_gated = isinstance(op, ops.Linear) and op.gated
        selects_halves = isinstance(op, ops.OutputRows) and op.x in halves
        if isinstance(op, ops.Attention) or is_gated or selects_halves:
            halves.add(op)
    return halves


def _buffer_specs(result: Op, rows: int, outputs: int) -> dict[Op, _BufferSpec]:
    """The buffer that each op writes, in the largest step."""
    halves, specs = _half_ops(result), {}
    for op, space in spaces(result).items():
        height = space.rows(rows, outputs) + (0 if op is result else _SPARE_ROWS)
        specs[op] = _BufferSpec(op.width, height, torch.half if op in halves else torch.float)
    return specs


def _input_copy(op: ops.Linear, specs: Mapping[Op, _BufferSpec]) -> _BufferSpec | None:
    """The buffer for a matmul's own copy of its input, if it cannot read that where it is."""
    wanted = CudaMatrix.of(op).input_type
    is_usable = specs[op.x].dtype == wanted and not isinstance(op.x, ops.Columns | ops.Constant)
    return None if is_usable else specs[op.x]._replace(dtype=wanted)


def _matmul_sizes(result: Op, rows: int, outputs: int) -> list[tuple[CudaMatrix, int]]:
    """Each matmul's matrix, and the most rows that it runs on."""
    linears = {op: space for op, space in spaces(result).items() if isinstance(op, ops.Linear)}
    return [(CudaMatrix.of(op), space.rows(rows, outputs)) for op, space in linears.items()]


def _input_width(result: Op) -> int:
    return sum(op.width for op in ops.in_order(result) if isinstance(op, ops.InputRows))


def working_bytes(result: Op, rows: int, outputs: int, length: int) -> int:
    """The memory that grows with the size of a step, and RoPE's cos/sin caches."""
    specs, layers = _buffer_specs(result, rows, outputs), ops.attention_layers(result)
    copies = {_input_copy(op, specs) for op in specs if isinstance(op, ops.Linear)}
    buffers = [*buffer_sorts(result, specs.__getitem__), *filter(None, copies)]
    return (
        sum(round_up(width, K_TILE) * height * dtype.itemsize for width, height, dtype in buffers)
        + matmul.most_cublas_bytes(_matmul_sizes(result, rows, outputs))
        + max((2 * rows * op.queries.width for op in layers), default=0)
        + sum(8 * length * len(rope.frequencies) for rope in {op.rope for op in layers})
        + 4 * rows * _input_width(result)
        + 8 * outputs * result.width  # for sampling
    )


class CudaProgram:
    """A graph as a list of `launches` over fixed buffers, which end with sampling.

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
        self._weights, self._caches, self._spaces = weights, caches, spaces(result)
        self._shares: dict[Op, slice] = (
            head_shares(result, model._shares) if model else page_layout(result, layer_halves)[0]
        )
        self._states = {op: states[:, start:] for op, start in state_layout(result)[0].items()}
        layers, rows, outputs = ops.attention_layers(result), resources.rows, resources.outputs
        tilings = [attention.tiling(op, device, is_decode=False) for op in layers]
        task_tokens = min((tiling.queries // tiling.members for tiling in tilings), default=rows)
        windows = {kind_of(op): op.window for op in layers}
        self.batch = DeviceBatch(resources, device, task_tokens, windows, _input_width(result))
        self._for_matmuls = matmul.MatmulWorkspace(device, _matmul_sizes(result, rows, outputs))
        self._for_attention = attention.AttentionWorkspace(device, layers, rows)
        self._cos_sin: dict[ops.Rope, torch.Tensor] = (
            model._cos_sin
            if model
            else {rope: self._cos_sin_cache(rope) for rope in {op.rope for op in layers}}
        )
        self._routings: dict[Op, Routing] = {}
        self._input_copies: dict[_BufferSpec, torch.Tensor] = {}
        self._specs = specs = _buffer_specs(result, rows, outputs)
        self._values = assign_buffers(
            result, specs.__getitem__, self._buffer, lambda row: device.upload(row).expand(2, -1)
        )
        self.launches: list[Launch] = []
        self.uncapturable: set[Launch] = set()  # those that wait for the GPU
        for op in ops.in_order(result):
            self._lower(op)
        self.result = self._values[result][:, : result.width]
        has_logits = result.receives if isinstance(result, ops.AllGather) else True
        if has_logits and self.result.dtype == torch.float:
            self._sample()

    def _buffer(self, width: int, rows: int, dtype: torch.dtype) -> torch.Tensor:
        """A new buffer, padded to whole K tiles. Matmuls rely on the padding to stay zero."""
        if rows * round_up(width, K_TILE) > _MOST_CELLS:
            raise TreadleError(
                f"{self.resources.rows} tokens of this model are too many for one step on a GPU; "
                "lower --chunk-size"
            )
        return self._device.zeros(rows, round_up(width, K_TILE), dtype=dtype)

    def _cos_sin_cache(self, rope: ops.Rope) -> torch.Tensor:
        """RoPE's cosines and sines at each position, made in pieces to spare the host's memory."""
        length = self.resources.length
        table = self._device.zeros(length, 2, len(rope.frequencies))
        for start in range(0, length, _COS_SIN_AT_ONCE):
            stop = min(start + _COS_SIN_AT_ONCE, length)
            table[start:stop] = self._device.upload(rope.cos_sin(np.arange(start, stop)))
        return table

    def _lower(self, op: Op) -> None:
        """Add the launches of one op."""
        values, out, device = self._values, self._values[op], self._device
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.InputRows():
                self._elementwise(op, ops.IDENTITY, [self.batch.input_rows], out)
            case ops.PreviousRow(x, first):
                sources = strided(values[x]), strided(values[first])
                self._each_row(
                    op, row_kernels.previous_rows, self.batch.arrays["row_chunks"], *sources
                )
            case ops.Elementwise(formula, operands, group):
                self._elementwise(op, formula, [values[x] for x in operands], out, group)
            case ops.OutputRows(x):
                self._select(op, self.batch.arrays["output_rows"], values[x])
            case ops.Router(scores):
                tokens = self._spaces[op].rows(self.resources.rows, self.resources.outputs)
                routing = Routing(op, device, tokens, strided(values[scores]), strided(out))
                self._routings[op] = routing
                self._add(op, routing.launch)
            case ops.Dispatch(x, router):
                self._select(op, self._routings[router].row_tokens, values[x])
            case ops.ExpertLookup(router, table):
                self._select(op, self._routings[router].row_experts, device.upload(table))
            case ops.Combine(x, router):
                choices, places = self._routings[router].choices, self._routings[router].places
                self._each_row(
                    op, moe.combine, choices, places, strided(values[x]), TOP_K=router.top_k
                )
            case ops.Concat(first, second):
                for x, part in (first, out), (second, out[:, first.width :]):
                    self._elementwise(op, ops.IDENTITY, [values[x]], part, width=x.width)
            case ops.Gather(x, sources, router):
                places, rows = device.upload(sources.astype(np.int32)), strided(values[x])
                experts = self._routings[router].row_experts if router else None
                self._each_row(op, row_kernels.gather_columns, places, experts, rows, x.width)
            case ops.Linear():
                self._linear(op)
            case ops.Attention():
                self._attention(op)
            case ops.Stateful():
                states, inputs = strided(self._states[op]), [strided(values[x]) for x in op.inputs]
                layer = RecurrentLayer(op, device, self.batch, states, inputs, strided(out))
                self.launches.append(layer.launch)
            case ops.AllGather():
                self._all_gather(op)
            case ops.Columns() | ops.Constant():
                pass
            case _:
                raise NotImplementedError(type(op))

    def _add(self, op: Op, launch: Callable[[int], None]) -> None:
        """Add a launch that is given the number of the op's rows in each step."""
        space = self._spaces[op]
        self.launches.append(lambda shape: launch(space.rows(shape.rows, shape.outputs)))

    def _each_row(self, op: Op, kernel: Any, *inputs: Any, **constants: Any) -> None:
        """Add a kernel that takes these and then the op's output, for tiles of each row."""
        launch, tiles = self._device.launch, cdiv(op.width, _BLOCK)
        inputs += strided(self._values[op]), op.width
        self._add(
            op, lambda rows: launch(kernel, (rows, tiles), *inputs, **constants, BLOCK=_BLOCK)
        )

    def _select(self, op: Op, sources: torch.Tensor, x: torch.Tensor) -> None:
        self._each_row(op, row_kernels.select_rows, sources, strided(x))

    def _elementwise(
        self, op: Op, formula: ops.Formula, xs: list[Any], out: Any, group: int = 0, width: int = 0
    ) -> None:
        """Add a formula of the operands `xs`, over the op's rows, and by default its width."""
        launch, width = self._device.launch, width or op.width
        group = group or min(width, _BLOCK)
        padded = next_power_of_2(group)
        groups = max(1, _BLOCK // padded)
        self._add(
            op,
            lambda rows: launch(
                elementwise.elementwise,
                (cdiv(rows * cdiv(width, group), groups),),
                rows,
                tuple(map(strided, xs)),
                strided(out),
                width,
                FORMULA=repr(formula),
                GROUP=group,
                GROUPS=groups,
                PADDED=padded,
                num_warps=min(16, groups * padded // 256),
            ),
        )

    def _all_gather(self, op: ops.AllGather) -> None:
        communicator, space, batch = self._communicator, self._spaces[op], self.batch
        piece, out = self._values[op.piece] if op.piece else None, self._values[op]
        places = self._routings[op.router].places if op.router else None
        assert communicator
        is_on_host = not isinstance(communicator, NcclCommunicator)

        def launch(shape: StepShape) -> None:
            padding = batch.padding if is_on_host else 0  # ranks on the CPU do not pad a batch
            rows = space.rows(shape.rows - padding, shape.outputs - padding)
            all_gather(op, communicator, rows, piece, out, places)

        self.launches.append(launch)
        if is_on_host:
            self.uncapturable.add(launch)

    def _embed(self, op: ops.Embed) -> None:
        matrix, out, launch = CudaMatrix.of(op), strided(self._values[op]), self._device.launch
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

        self._add(op, launch_rows)

    def _linear(self, op: ops.Linear) -> None:
        matrix, x, device = CudaMatrix.of(op), self._values[op.x], self._device
        if spec := _input_copy(op, self._specs):
            if spec not in self._input_copies:
                self._input_copies[spec] = self._buffer(spec.width, spec.rows, spec.dtype)
            self._elementwise(op.x, ops.IDENTITY, [x], self._input_copies[spec])
            x = self._input_copies[spec]
        bias = None if op.bias is None else device.upload(matrix.placed(op.bias))
        residual = strided(self._values[op.residual]) if op.residual else None
        epilogue = Epilogue(bias, residual, strided(self._values[op]), matrix.part_rows)
        routing = self._routings[op.router] if op.router else None
        arrays, dispatches = self._weights[matrix], not self._spaces[op.x].router
        launch = matmul.Matmul(
            device, self._for_matmuls, matrix, arrays, x, epilogue, routing, dispatches
        )
        self._add(op, launch)

    def _attention(self, op: ops.Attention) -> None:
        out, device = self._values[op], self._device
        layer = attention.AttentionLayer(
            op,
            device,
            self.batch,
            self._for_attention,
            inputs=[strided(self._values[x]) for x in (op.queries, op.keys, op.values)],
            cos_sin_cache=self._cos_sin[op.rope],
            cache=self._caches[kind_of(op)][:, self._shares[op]],
            out=out,
            sinks=None if op.sinks is None else device.upload(op.sinks / np.log(np.float32(2))),
            writes=writes_cache(op, self._shares),
        )
        self.launches.append(layer.rope_and_cache)
        if not op.attends:
            return
        self.launches.append(layer.attend if self.resources.flash else layer.attend_plainly)
        if (group := rotation_blocks(op)[1]) > 1:  # a second Hadamard rotation undoes the values'
            self._elementwise(op, ("rotate", ops.IDENTITY), [out], out, group)

    def _sample(self) -> None:
        logits, batch, launch = self.result, self.batch, self._device.launch
        probs = self._device.zeros(self.resources.outputs, logits.stride(0))
        ids = self._device.zeros(*probs.shape, dtype=torch.int32)
        arguments = logits, logits.stride(0), batch.arrays["specs"], probs, ids, batch.sampled
        block = min(4096, next_power_of_2(logits.shape[1]))
        tiling = {"BLOCK": block, "num_warps": min(16, max(1, block // 64))}
        self.launches.append(
            lambda shape: launch(sampling.sample, (shape.outputs,), *arguments, **tiling)
        )
