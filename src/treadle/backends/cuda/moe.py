"""Launching the router of a mixture of experts (MoE), and the sum over its experts."""

from functools import partial

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.fusion import Fused
from treadle.backends.cuda.kernels import moe as kernels
from treadle.backends.cuda.kernels.common import SplitScratch
from treadle.backends.cuda.lowering import BLOCK, Lowering
from treadle.graph import ops

_MOST_SCORES = 2048  # for one program of the router
_MOST_SORTED = 1024  # choices, by the router's last program; more are quicker in a second launch
_MOST_WARPS = 16


class Routing:
    """A router's launches, and the `tables` that they leave for the ops on its experts' rows.

    There is a row for each choice of an expert by a token, sorted by expert.
    """

    def __init__(self, lowering: Lowering, op: ops.Router) -> None:
        self._op, self._device = op, lowering.device
        self._scores, self.choices = lowering.buffer(op.scores), lowering.buffer(op)
        self.padded = int(next_power_of_2(op.experts))
        space, resources = lowering.plan.spaces[op], lowering.resources
        self._real_tokens = lowering.count("outputs" if space.outputs_only else "rows")
        rows = space.rows(resources.rows, resources.outputs) * op.top_k
        tiles = rows // kernels.TABLE_TOKENS.value + 2 * self.padded
        zeros = partial(self._device.zeros, dtype=torch.int32)
        sizes = rows, rows, rows, self.padded + 1, tiles * kernels.TILE_CELLS.value
        self.tables = kernels.ExpertTables(*map(zeros, sizes))
        self._tally = SplitScratch(zeros(self.padded), zeros(1))
        self._bias = None if op.bias is None else self._device.upload(op.bias)

    def launch(self, tokens: int) -> None:
        op, launch = self._op, self._device.launch
        rows, count = min(next_power_of_2(tokens), _MOST_SCORES // self.padded), tokens * op.top_k
        launch(
            kernels.route_top_k,
            (cdiv(tokens, rows),),
            tokens,
            self._real_tokens,
            self._scores,
            self._bias,
            self.choices,
            self.tables,
            None if tokens <= rows else self._tally,
            EXPERTS=op.experts,
            TOP_K=op.top_k,
            TAKES_SOFTMAX=op.takes_softmax,
            NORMALIZES=op.normalizes,
            GROUPS=op.groups,
            TOP_K_GROUPS=op.top_k_groups,
            ROWS=rows,
            PADDED=self.padded,
            SORTED=_MOST_SORTED if count <= _MOST_SORTED else 0,
            num_warps=min(rows, _MOST_WARPS),  # a row within one warp needs no shared memory
        )
        if tokens > rows and count > _MOST_SORTED:
            arguments = (cdiv(count, BLOCK),), count, self.choices, self.tables
            launch(kernels.sort_by_expert, *arguments, TOP_K=op.top_k, BLOCK=BLOCK)


def lower_router(lowering: Lowering, op: ops.Router) -> None:
    lowering.routings[op] = Routing(lowering, op)
    lowering.add(op, lowering.routings[op].launch)


def lower_combine(lowering: Lowering, op: ops.Combine, fused: Fused) -> None:
    routing, launch = lowering.routings[op.router], lowering.device.launch
    x, (sequence, memory) = lowering.buffer(op.x), lowering.epilogue(fused)
    lowering.add(
        op,
        lambda rows: launch(
            kernels.combine,
            (rows, cdiv(op.width, fused.span)),
            routing.choices,
            routing.tables.places,
            x,
            memory,
            op.width,
            FORMULAS=sequence,
            TOP_K=op.router.top_k,
            SPAN=fused.span,
            num_warps=min(_MOST_WARPS, next_power_of_2(cdiv(fused.span, 128))),
        ),
    )
