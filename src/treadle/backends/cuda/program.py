"""Turning a graph into launches: which kernel runs on which memory."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.base import Resources
from treadle.backends.buffers import assign_buffers
from treadle.backends.cuda import attention, products
from treadle.backends.cuda.batch import Batch, Shape
from treadle.backends.cuda.device import Device
from treadle.backends.cuda.kernels import rows as row_kernels
from treadle.backends.cuda.kernels import sampling
from treadle.backends.cuda.packing import CHUNK, Arrays, PackedMatrix
from treadle.backends.packing import round_up
from treadle.graph import ops
from treadle.graph.ops import Op

_ROW_BLOCK = 128  # a product's tiles read past the last row
_EMBED_TOKENS = 16


def _is_half(op: Op) -> bool:
    """These results are made for a product, which then needs no launch to convert them."""
    if isinstance(op, ops.OutputRows):
        return _is_half(op.x)
    return isinstance(op, ops.Attention) or (isinstance(op, ops.Linear) and op.gated)


class Program:
    def __init__(
        self,
        result: Op,
        device: Device,
        resources: Resources,
        weights: Mapping[PackedMatrix, Arrays],
        cache: torch.Tensor,
    ) -> None:
        self._device, self._resources, self._weights = device, resources, weights
        self._free_cache = cache
        layers, self._narrow = ops.attention_layers(result), ops.on_output_rows(result)
        task_tokens = [attention.tiling(op, device, False).queries // op.group for op in layers]
        self.batch = Batch(resources, device, min(task_tokens, default=resources.rows))
        linears = [op for op in ops.in_order(result) if isinstance(op, ops.Linear)]
        uses = [(PackedMatrix.of(op), self._capacity(op)) for op in linears]
        self._for_products = products.Workspace(device, uses)
        self._for_attention = attention.Workspace(device, layers, resources.rows)
        ropes = {op.rope for op in layers}
        self._turns = {
            rope: device.upload(rope.turns(np.arange(resources.length))) for rope in ropes
        }
        self._prepared: dict[int, torch.Tensor] = {}

        self._values = assign_buffers(
            result,
            lambda op: (op.width, self._capacity(op), torch.half if _is_half(op) else torch.float),
            self._buffer,
        )
        self.launches: list[Callable[[Shape], None]] = []
        for op in ops.in_order(result):
            self._lower(op)
        self.result = self._values[result][:, : result.width]
        if not _is_half(result):
            self._draw()

    def _capacity(self, op: Op) -> int:
        return self._resources.outputs if op in self._narrow else self._resources.rows

    def _buffer(self, width: int, rows: int, dtype: torch.dtype) -> torch.Tensor:
        """The columns past the width stay zero, and products rely on that."""
        rows = round_up(rows, _ROW_BLOCK) if dtype == torch.half else rows
        return self._device.zeros(rows, round_up(width, CHUNK), dtype=dtype)

    def _row_count(self, op: Op) -> Callable[[Shape], int]:
        return attrgetter("outputs" if op in self._narrow else "rows")

    def _each_row(
        self, op: Op, kernel: Any, blocks: int, *arguments: Any, **constants: Any
    ) -> None:
        rows, launch = self._row_count(op), self._device.launch
        self.launches.append(
            lambda shape: launch(kernel, (rows(shape), blocks), *arguments, **constants)
        )

    def _lower(self, op: Op) -> None:
        values, out = self._values, self._values[op]
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.Normalize(x, norm):
                self._copy(op, x, out, norm)
            case ops.OutputRows(x):
                self._copy(op, x, out, sources=self.batch.parts["output_rows"])
            case ops.Linear():
                self._linear(op)
            case ops.Attention():
                self._attention(op)
            case ops.Gate(left, right) | ops.Add(left, right):
                tensors = [
                    each for x in (values[left], values[right], out) for each in (x, x.stride(0))
                ]
                constants = {"IS_GATE": isinstance(op, ops.Gate), "BLOCK": 1024}
                self._each_row(
                    op, row_kernels.combine, cdiv(op.width, 1024), *tensors, op.width, **constants
                )
            case ops.Columns():
                pass
            case _:
                raise NotImplementedError(type(op))

    def _copy(
        self,
        op: Op,
        x: Op,
        out: torch.Tensor,
        norm: ops.Norm | None = None,
        sources: torch.Tensor | None = None,
    ) -> None:
        scaling = (self._device.upload(norm.weight), norm.epsilon) if norm else (None, 0.0)
        source, block = self._values[x], min(8192, next_power_of_2(x.width))
        arguments = source, source.stride(0), sources, *scaling, out, out.stride(0), x.width
        self._each_row(op, row_kernels.copy_rows, 1, *arguments, BLOCK=block, num_warps=8)

    def _embed(self, op: ops.Embed) -> None:
        matrix, out, launch = PackedMatrix.of(op), self._values[op], self._device.launch
        inputs = (
            self.batch.parts["tokens"],
            self.batch.drawn,
            *self._weights[matrix],
            matrix.features,
        )
        self.launches.append(
            lambda shape: launch(
                row_kernels.embed,
                (matrix.chunks, cdiv(shape.rows, _EMBED_TOKENS)),
                *(*inputs, out, shape.rows, op.width, out.stride(0)),
                CODING=matrix.group_coding,
                TOKENS=_EMBED_TOKENS,
            )
        )

    def _linear(self, op: ops.Linear) -> None:
        matrix, x, out = PackedMatrix.of(op), self._values[op.x], self._values[op]
        if op.norm or not _is_half(op.x):
            if op.x.width not in self._prepared:
                self._prepared[op.x.width] = self._buffer(
                    op.x.width, self._resources.rows, torch.half
                )
            x = self._prepared[op.x.width]
            self._copy(op, op.x, x, op.norm)
        bias = None if op.bias is None else self._device.upload(matrix.placed(op.bias))
        ending = bias, self._values[op.residual] if op.residual else None, out
        arrays, rows = self._weights[matrix], self._row_count(op)
        product = products.Product(self._device, self._for_products, matrix, arrays, x, ending)
        self.launches.append(lambda shape: product(rows(shape)))

    def _attention(self, op: ops.Attention) -> None:
        inputs = [self._values[x] for x in (op.queries, op.keys, op.values)]
        memory = (
            self._for_attention,
            inputs,
            self._turns[op.rope],
            self._free_cache,
            self._values[op],
        )
        layer = attention.AttentionLayer(op, self._device, self.batch, *memory)
        self._free_cache = self._free_cache[:, attention.layer_halves(op) :]
        self.launches += (
            layer.write,
            layer.attend if self._resources.flash else layer.attend_plainly,
        )

    def _draw(self) -> None:
        logits, batch, launch = self.result, self.batch, self._device.launch
        shape = batch.max_outputs, logits.stride(0)
        scratch = self._device.zeros(*shape), self._device.zeros(*shape, dtype=torch.int32)
        arguments = logits, logits.stride(0), batch.parts["draws"], *scratch, batch.drawn
        block = min(4096, next_power_of_2(logits.shape[1]))
        self.launches.append(
            lambda shape: launch(
                sampling.draw, (shape.outputs,), *arguments, BLOCK=block, num_warps=16
            )
        )
