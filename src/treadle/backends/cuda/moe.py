"""Launching the router of a mixture of experts (MoE)."""

from functools import partial

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels import moe as kernels
from treadle.backends.cuda.kernels.common import Strided
from treadle.graph import ops

_BLOCK = 1024


class Routing:
    """A router's launches, and the tables that they leave for the ops on its experts' rows.

    There is a row for each choice of an expert by a token, sorted by expert. `places` has each
    choice's row, `row_tokens` and `row_experts` each row's token and expert, and `starts` each
    expert's first row.
    """

    def __init__(
        self, op: ops.Router, device: CudaDevice, tokens: int, scores: Strided, choices: Strided
    ) -> None:
        self._op, self._device, self._scores, self.choices = op, device, scores, choices
        self.padded = int(next_power_of_2(op.experts))
        zeros, rows = partial(device.zeros, dtype=torch.int32), tokens * op.top_k
        self.places, self.row_tokens, self.row_experts = zeros(rows), zeros(rows), zeros(rows)
        self.starts = zeros(self.padded + 1)
        self._counts, self._arrivals = zeros(self.padded), zeros(1)
        self._bias = None if op.bias is None else device.upload(op.bias)

    def launch(self, tokens: int) -> None:
        op, launch, rows = self._op, self._device.launch, max(1, _BLOCK // 2 // self.padded)
        launch(
            kernels.route_top_k,
            (cdiv(tokens, rows),),
            tokens,
            self._scores,
            self._bias,
            self.choices,
            self.places,
            self._counts,
            self.starts,
            self._arrivals,
            EXPERTS=op.experts,
            TOP_K=op.top_k,
            TAKES_SOFTMAX=op.takes_softmax,
            NORMALIZES=op.normalizes,
            GROUPS=op.groups,
            TOP_K_GROUPS=op.top_k_groups,
            ROWS=rows,
            PADDED=self.padded,
        )
        count = tokens * op.top_k
        arguments = count, self.choices, self.starts, self.places, self.row_tokens, self.row_experts
        grid = (cdiv(count, _BLOCK),)
        launch(kernels.sort_by_expert, grid, *arguments, TOP_K=op.top_k, BLOCK=_BLOCK)
