"""Launching one attention layer's kernels, in a given tiling."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.attention_tiling import (
    AttentionTiling,
    Phase,
    key_parts,
    merged_at_once,
    rope_tile,
    tilings_for,
)
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels.attention import decode_attention, paged_attention
from treadle.backends.cuda.kernels.rope import LayerForm, LayerMemory, rope_and_cache
from treadle.backends.cuda.kernels.splits import PartialResults
from treadle.backends.cuda.kv_cache import padded
from treadle.graph import ops

BASE_2 = math.log2(math.e)  # turns a score into an exponent of two
_ROPE_WARPS = 4  # in a program of `rope_and_cache`, each with a token


def partial_results(layers: Sequence[ops.Attention], device: CudaDevice) -> PartialResults:
    """Memory for all layers. Tasks are split into no more programs than the GPU runs at once."""
    queries = halves = 0
    for op in layers:
        for phase in Phase:
            tilings = tilings_for(op, device, phase)
            own = device.multiprocessors * tilings[0].resident * max(t.queries for t in tilings)
            queries, halves = max(queries, own), max(halves, own * padded(op.value_size))
    arrivals = device.zeros(queries, dtype=torch.int32)
    return PartialResults(device.zeros(halves, dtype=torch.half), device.zeros(queries), arrivals)


class AttentionKernels(NamedTuple):
    """An attention layer with its memory."""

    op: ops.Attention
    device: CudaDevice
    form: LayerForm
    memory: LayerMemory
    partials: PartialResults

    def rope_and_cache(self, shape: StepShape) -> None:
        op, tile = self.op, rope_tile(self.op, _ROPE_WARPS, _ROPE_WARPS)
        parts = self.form.writes + (cdiv(op.group, tile.members) if op.attends else 0)
        self.device.launch(
            rope_and_cache,
            (cdiv(shape.rows, tile.tokens), op.kv_heads, parts),
            shape.rows,
            self.memory,
            LAYER=self.form,
            TILE=tile,
            num_warps=_ROPE_WARPS,
        )

    def attend(
        self, phase: Phase, tiling: AttentionTiling, splits: torch.Tensor, count: int
    ) -> None:
        """Flash attention for a list of splits. Only prefill needs `rope_and_cache` first."""
        op = self.op
        self.device.launch(
            decode_attention if tiling.in_registers else paged_attention,
            (op.kv_heads * op.group // tiling.members, count),
            splits,
            self.memory,
            self.partials,
            op.score_scale * BASE_2,
            LAYER=self.form,
            MEMBERS=tiling.members,
            QUERIES=tiling.queries,
            KEYS=tiling.keys,
            MERGED=merged_at_once(op, tiling),
            num_warps=tiling.warps,
            maxnreg=255,  # unasked, ptxas would rather spill
            **({"AHEAD": tiling.ahead} if tiling.in_registers else self._paged(phase, tiling)),
        )

    def _paged(self, phase: Phase, tiling: AttentionTiling) -> dict[str, Any]:
        """The constants that only `paged_attention` has."""
        most, rest = key_parts(self.op)
        tile = rope_tile(self.op, next_power_of_2(tiling.tokens), tiling.warps)
        return {
            "MOST": most,
            "REST": rest,
            "ROPE_TILE": None if phase == Phase.PREFILL else tile,
            "num_stages": 1 + 2 * tiling.ahead,  # loading through the page table takes two a tile
        }
