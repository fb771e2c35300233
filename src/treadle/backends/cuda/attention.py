"""Lowering attention layers: one launch in decode, and RoPE apart from the rest for prompts."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from treadle.backends.base import Resources
from treadle.backends.cuda.attention_launches import BASE_2, AttentionKernels, partial_results
from treadle.backends.cuda.attention_tasks import list_name, phases_for
from treadle.backends.cuda.attention_tiling import Phase
from treadle.backends.cuda.attention_tuning import AttentionTuner
from treadle.backends.cuda.batch import DeviceBatch
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.fusion import Fused
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.cuda.kernels.formula import Source
from treadle.backends.cuda.kernels.rope import LayerForm, LayerMemory
from treadle.backends.cuda.kv_cache import cache_layouts
from treadle.backends.cuda.lowering import Formulas, Lowering
from treadle.backends.cuda.plain_attention import attend_plainly
from treadle.backends.kv_cache import kind_of, writes_cache
from treadle.graph import ops
from treadle.graph.ops import Op

_COS_SIN_AT_ONCE = 8192  # positions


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
        self._partials = partial_results(layers, device)
        self._tuner = AttentionTuner(resources)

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
            cap=op.cap * BASE_2,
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
            sinks=None if op.sinks is None else device.upload(op.sinks * np.float32(BASE_2)),
            queries=self._queries,
            positions=batch.arrays["positions"],
            slots=batch.arrays["slots"],
            visible_ends=batch.ends_for(op),
            row_pages=batch.arrays[f"row_pages {kind}"],
            page_tables=batch.arrays[f"pages {kind}"],
        )
        layer = AttentionKernels(op, device, form, memory, self._partials)
        if not op.attends:
            lowering.launches.append(layer.rope_and_cache)
        elif lowering.resources.flash:
            lowering.launches.append(partial(_attend, layer, batch, self._tuner))
        else:
            mixed = device.zeros(lowering.resources.rows, op.width)
            lowering.launches += [
                layer.rope_and_cache,
                lambda _: attend_plainly(layer, batch, mixed),
            ]
            sources = Source(strided(mixed)), *out.memory.sources
            rest = Formulas(out.sequence, out.memory._replace(sources=sources))
            lowering.add_elementwise(op, rest, fused.group)


def _attend(
    layer: AttentionKernels, batch: DeviceBatch, tuner: AttentionTuner, shape: StepShape
) -> None:
    # Autotuning overwrites the layer's results, so it precedes all its launches.
    tilings = {phase: tuner.tiling(layer, phase) for phase in phases_for(shape)}
    if Phase.PREFILL in tilings:
        layer.rope_and_cache(shape)
    for phase, tiling in tilings.items():
        count = batch.attention.most_splits(kind_of(layer.op), phase, shape)
        layer.attend(phase, tiling, batch.arrays[list_name(kind_of(layer.op), phase)], count)
