"""Launching attention layers: one launch in decode, and RoPE apart from the rest for prompts."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.base import Resources
from treadle.backends.cuda.attention_tasks import list_name, phases_for
from treadle.backends.cuda.attention_tiling import (
    AttentionTiling,
    Phase,
    key_parts,
    rope_tile,
    tiling_for,
)
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.fusion import Fused
from treadle.backends.cuda.kernels.attention import decode_attention, paged_attention
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.cuda.kernels.formula import Source
from treadle.backends.cuda.kernels.rope import LayerForm, LayerMemory, rope_and_cache
from treadle.backends.cuda.kernels.splits import PartialResults
from treadle.backends.cuda.kv_cache import cache_layouts, padded
from treadle.backends.cuda.lowering import Formulas, Lowering
from treadle.backends.cuda.plain_attention import attend_plainly
from treadle.backends.kv_cache import kind_of, writes_cache
from treadle.graph import ops
from treadle.graph.ops import Op

_COS_SIN_AT_ONCE = 8192  # positions
_ROPE_WARPS = 4  # in a program of `rope_and_cache`, each with a token
_BASE_2 = math.log2(math.e)


def working_bytes(layers: Sequence[ops.Attention], rows: int, length: int) -> int:
    """The memory of the queries after RoPE, and of RoPE's cos/sin caches."""
    tables = sum(8 * length * len(rope.frequencies) for rope in {op.rope for op in layers})
    return tables + max((2 * rows * op.queries.width for op in layers), default=0)


def _cos_sin_cache(rope: ops.Rope, device: CudaDevice, resources: Resources) -> torch.Tensor:
    """RoPE's cosines and sines at each position, made in pieces to spare the host's memory."""
    length, own_places = resources.length, 0 if rope.axes is None else resources.rows
    table = device.zeros(length + own_places, 2, len(rope.frequencies))
    for start in range(0, length, _COS_SIN_AT_ONCE):
        stop = min(start + _COS_SIN_AT_ONCE, length)
        table[start:stop] = device.upload(rope.cos_sin(np.arange(start, stop)))
    return table


class AttentionLayers:
    """The memory that a graph's attention layers share, and the lowering of each."""

    def __init__(
        self,
        layers: Sequence[ops.Attention],
        device: CudaDevice,
        resources: Resources,
        caches: Sequence[torch.Tensor],
        shares: Mapping[Op, slice],
        model: "AttentionLayers | None" = None,
    ) -> None:
        """A draft head's layers use the cos/sin caches of its `model`."""
        self._caches, self._shares = caches, shares
        self._cos_sin: dict[ops.Rope, torch.Tensor] = model._cos_sin if model else {}
        for rope in {op.rope for op in layers} - set(self._cos_sin):
            self._cos_sin[rope] = _cos_sin_cache(rope, device, resources)
        width = max((op.queries.width for op in layers), default=0)
        self._queries = device.zeros(resources.rows * width, dtype=torch.half)
        # Tasks are split into no more programs than the GPU runs at once.
        tilings = [(op, tiling_for(op, device, phase)) for op in layers for phase in Phase]
        sizes = [(t.resident * t.queries, padded(op.value_size)) for op, t in tilings]
        queries = device.multiprocessors * max((count for count, _ in sizes), default=0)
        halves = device.multiprocessors * max(map(math.prod, sizes), default=0)
        self._partials = PartialResults(
            device.zeros(halves, dtype=torch.half),
            device.zeros(queries),
            device.zeros(queries, dtype=torch.int32),
        )

    def lower(self, lowering: Lowering, fused: Fused) -> None:
        """Add a layer's launches, which compute the formulas before and after it too."""
        [op], device, batch = fused.anchors, lowering.device, lowering.batch
        assert isinstance(op, ops.Attention)
        q, k, v = map(lowering.prologue, (op.queries, op.keys, op.values))
        out, kind = lowering.epilogue(fused), kind_of(op)
        key_layout, value_layout = cache_layouts(op)
        form = LayerForm(
            kv_heads=op.kv_heads,
            group=op.group,
            half=len(op.rope.frequencies),
            window=op.window,
            cap=op.cap * _BASE_2,
            writes=writes_cache(op, self._shares),
            key_layout=key_layout,
            value_layout=value_layout,
            q=q.sequence,
            k=k.sequence,
            v=v.sequence,
            out=out.sequence,
            out_heads=max(1, fused.group // op.value_size),
        )
        if op.rope.axes is not None:
            batch.cos_sin_caches[op.rope] = self._cos_sin[op.rope]
        memory = LayerMemory(
            q=q.memory,
            k=k.memory,
            v=v.memory,
            out=out.memory,
            cache=strided(self._caches[kind][:, self._shares[op]]),
            cos_sin=self._cos_sin[op.rope],
            sinks=None if op.sinks is None else device.upload(op.sinks * np.float32(_BASE_2)),
            queries=self._queries,
            positions=batch.arrays["positions"],
            slots=batch.arrays["slots"],
            visible_ends=batch.ends_for(op),
            row_pages=batch.arrays[f"row_pages {kind}"],
            page_tables=batch.arrays[f"pages {kind}"],
        )
        rope = partial(_rope_and_cache, op, device, form, memory)
        if not op.attends:
            lowering.launches.append(rope)
        elif lowering.resources.flash:
            kernels = {phase: self._kernel(op, device, form, memory, phase) for phase in Phase}
            lowering.launches.append(partial(_attend, batch, kind, rope, kernels))
        else:
            mixed = device.zeros(lowering.resources.rows, op.width)
            lowering.launches += [rope, lambda _: attend_plainly(op, device, batch, memory, mixed)]
            sources = Source(strided(mixed)), *out.memory.sources
            rest = Formulas(out.sequence, out.memory._replace(sources=sources))
            lowering.add_elementwise(op, rest, fused.group)

    def _kernel(
        self,
        op: ops.Attention,
        device: CudaDevice,
        form: LayerForm,
        memory: LayerMemory,
        phase: Phase,
    ) -> "_Kernel":
        tiling = tiling_for(op, device, phase)
        heads = op.kv_heads * op.group // tiling.members
        arguments = memory, self._partials, op.score_scale * _BASE_2
        kernel, constants = _kernel_for(op, tiling, phase)
        constants |= {
            "LAYER": form,
            "MEMBERS": tiling.members,
            "QUERIES": tiling.queries,
            "KEYS": tiling.keys,
            "MERGED": tiling.merged,
            "num_warps": tiling.warps,
            "maxnreg": 255,  # unasked, ptxas would rather spill
        }
        return lambda splits, count: device.launch(
            kernel, (heads, count), splits, *arguments, **constants
        )


_Kernel = Callable[[torch.Tensor, int], None]  # given a list of splits, and its length


def _kernel_for(
    op: ops.Attention, tiling: AttentionTiling, phase: Phase
) -> tuple[Any, dict[str, Any]]:
    """The kernel for a phase, and the constants that only it has."""
    if tiling.in_registers:
        return decode_attention, {"AHEAD": tiling.stages}
    most, rest = key_parts(op)
    tile = rope_tile(op, next_power_of_2(tiling.tokens), tiling.warps)
    return paged_attention, {
        "MOST": most,
        "REST": rest,
        "ROPE_TILE": None if phase == Phase.PREFILL else tile,
        "num_stages": tiling.stages,
    }


def _attend(
    batch: Any,
    kind: int,
    rope: Callable[[StepShape], None],
    kernels: Mapping[Phase, _Kernel],
    shape: StepShape,
) -> None:
    phases = phases_for(shape)
    if Phase.PREFILL in phases:
        rope(shape)
    for phase in phases:
        count = batch.attention.most_splits(kind, phase, shape)
        kernels[phase](batch.arrays[list_name(kind, phase)], count)


def _rope_and_cache(
    op: ops.Attention, device: CudaDevice, form: LayerForm, memory: LayerMemory, shape: StepShape
) -> None:
    tile = rope_tile(op, _ROPE_WARPS, _ROPE_WARPS)
    parts = form.writes + (cdiv(op.group, tile.members) if op.attends else 0)
    grid = cdiv(shape.rows, tile.tokens), op.kv_heads, parts
    device.launch(
        rope_and_cache, grid, shape.rows, memory, LAYER=form, TILE=tile, num_warps=_ROPE_WARPS
    )
