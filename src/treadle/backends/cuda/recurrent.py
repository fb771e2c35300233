"""Launching the ops with a small recurrent state: token shift and RWKV-4's WKV."""

from collections.abc import Mapping

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.fusion import Fused
from treadle.backends.cuda.kernels import recurrent as kernels
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.cuda.lowering import BLOCK, Lowering
from treadle.graph import ops
from treadle.graph.ops import Op

_WKV_FEATURES = 128


def chunks_of(lowering: Lowering) -> kernels.Chunks:
    arrays, count = lowering.batch.arrays, lowering.count("chunks")
    return kernels.Chunks(arrays["chunk_rows"], count, arrays["row_chunks"], arrays["snapshots"])


def lower_token_shifts(
    lowering: Lowering, fused: Fused, states: torch.Tensor, state_starts: Mapping[Op, int]
) -> None:
    """Add one launch for shifts that each follow the last, and for the formulas that read them."""
    op, launch, span = fused.anchors[0], lowering.device.launch, fused.span
    starts = lowering.device.upload(np.array([state_starts[x] for x in fused.anchors], np.int32))
    sequence, memory = lowering.epilogue(fused)
    arguments = chunks_of(lowering), strided(states), starts, lowering.buffer(op.inputs[0])

    def launch_rows(rows: int) -> None:
        tile_rows = 1 if rows <= 16 else cdiv(BLOCK, next_power_of_2(span))
        launch(
            kernels.token_shift,
            (cdiv(rows, tile_rows), cdiv(op.width, span)),
            rows,
            *arguments,
            memory,
            op.width,
            FORMULAS=sequence,
            SHIFTS=len(fused.anchors),
            ROWS=tile_rows,
            SPAN=span,
            num_warps=min(16, tile_rows * next_power_of_2(cdiv(span, 128))),
        )

    lowering.add(op, launch_rows)


def lower_wkv4(lowering: Lowering, op: ops.Wkv4, states: torch.Tensor) -> None:
    launch, tiles = lowering.device.launch, cdiv(op.width, _WKV_FEATURES)
    memory = chunks_of(lowering), strided(states), lowering.buffer(op)
    arguments = *memory, op.width, *map(lowering.buffer, op.inputs)
    lowering.launches.append(
        lambda shape: launch(kernels.wkv4, (shape.chunks, tiles), *arguments, BLOCK=_WKV_FEATURES)
    )
