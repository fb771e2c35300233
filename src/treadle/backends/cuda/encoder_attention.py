"""Launching an encoder's attention: RoPE and rounding to float16, and then flash attention."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from triton import cdiv

from treadle.backends.base import Resources
from treadle.backends.cuda.attention_tiling import key_parts
from treadle.backends.cuda.device import HOPPER, TURING, CudaDevice
from treadle.backends.cuda.kernels import encoder_attention as kernels
from treadle.backends.cuda.kernels.common import HALF_UNIT, Strided, strided
from treadle.backends.cuda.lowering import Lowering
from treadle.graph.ops import EncoderAttention, Op, Rope


def working_bytes(graph: Iterable[Op], rows: int, length: int) -> int:
    """The memory of `EncoderLayers`."""
    halves, ropes = _needs(graph)
    return 2 * rows * halves + sum(8 * length * len(rope.frequencies) for rope in ropes)


def _needs(graph: Iterable[Op]) -> tuple[int, set[Rope]]:
    """The most features in a layer's queries, keys and values together, and all their RoPEs."""
    layers = [op for op in graph if isinstance(op, EncoderAttention)]
    halves = max((op.width + 2 * op.keys.width for op in layers), default=0)
    return halves, {op.rope for op in layers if isinstance(op.rope, Rope) and op.rotary_pairs}


class EncoderLayers:
    """The memory that an encoder's attention layers share, and the lowering of each."""

    def __init__(self, graph: Iterable[Op], device: CudaDevice, resources: Resources) -> None:
        halves, ropes = _needs(graph)
        self._workspace = device.zeros(resources.rows * halves, dtype=torch.half)
        self._cos_sin = {
            rope: device.upload(rope.cos_sin(np.arange(resources.length))) for rope in ropes
        }

    def lower(self, lowering: Lowering, op: EncoderAttention) -> None:
        """Add a layer's launches."""
        device, arrays, inputs = (
            lowering.device,
            lowering.batch.arrays,
            (op.queries, op.keys, op.values),
        )
        rows, widths = lowering.resources.rows, [x.width for x in inputs]
        halves = self._workspace[: rows * sum(widths)].view(rows, -1).split_with_sizes(widths, 1)
        angles: tuple[Strided | None, torch.Tensor | None] = None, None
        if isinstance(op.rope, Rope) and op.rotary_pairs:
            angles = strided(self._cos_sin[op.rope]), arrays["positions"]
        elif isinstance(op.rope, Op):
            angles = lowering.buffer(op.rope), None
        manners = (op.rotary_pairs, 1.0), (op.rotary_pairs, 1.0), (0, 1 / HALF_UNIT.value)
        for x, out, (half, factor) in zip(inputs, halves, manners, strict=True):
            arguments = lowering.buffer(x), *angles, factor, strided(out)
            lowering.add_by_row(x, kernels.rope_and_round, *arguments, SIZE=op.head_size, HALF=half)

        tiling = _tiling(op, device)
        memory = (
            *map(strided, halves),
            lowering.count("rows"),
            arrays["row_chunks"],
            arrays["chunk_rows"],
            lowering.buffer(op.reach) if op.reach else None,
            math.log2(math.e) * op.score_scale,
            lowering.buffer(op),
        )
        sizes = {"GROUP": op.heads // op.kv_heads, "SIZE": op.head_size, "WINDOW": op.window}

        def launch(rows: int) -> None:
            grid = cdiv(rows, tiling["QUERIES"]), op.heads
            device.launch(kernels.encoder_attention, grid, *memory, **sizes, **tiling)

        lowering.add(op, launch)


def _tiling(op: EncoderAttention, device: CudaDevice) -> dict[str, int]:
    """Tiles that fit in the registers and the shared memory of this GPU."""
    most, rest = key_parts(op)
    if device.capability == TURING:  # Triton uses no tensor cores there
        queries, keys, stages = 16, 16, 1
    else:
        queries = max(16, min(64, 64 * 128 // most))
        keys = max(16, min(64, (64 * 128 if device.capability == HOPPER else 64 * 64) // most))
        stages = 2 if most <= 256 else 1
    tiles = {"MOST": most, "REST": rest, "QUERIES": queries, "KEYS": keys}
    return tiles | {"num_warps": 8 if most > 128 else 4, "num_stages": stages, "maxnreg": 255}
