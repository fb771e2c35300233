"""Launching a route, and the tables that it leaves for the ops on its experts' rows."""

from functools import partial

import torch
from triton import cdiv, next_power_of_2

from treadle.backends.cuda.device import Device
from treadle.backends.cuda.kernels import moe as kernels
from treadle.graph import ops

_BLOCK = 1024


class Routing:
    def __init__(
        self,
        op: ops.Router,
        device: Device,
        tokens: int,
        scores: torch.Tensor,
        choices: torch.Tensor,
    ) -> None:
        self.op, self._device, self._scores, self._choices = op, device, scores, choices
        self.padded = int(next_power_of_2(op.experts))
        zeros = partial(device.zeros, dtype=torch.int32)
        self.places, self.row_tokens, self.row_experts = (
            zeros(tokens * op.top_k) for _ in range(3)
        )
        self._counts, self.starts, self._arrivals = map(zeros, (self.padded, self.padded + 1, 1))
        self._bias = None if op.bias is None else device.upload(op.bias)

    def choose(self, tokens: int) -> None:
        op, launch, rows = self.op, self._device.launch, max(1, _BLOCK // 2 // self.padded)
        choices = self._choices, self._choices.stride(0)
        launch(
            kernels.choose,
            (cdiv(tokens, rows),),
            *(tokens, self._scores, self._scores.stride(0), self._bias, *choices),
            *(self.places, self._counts, self.starts, self._arrivals),
            EXPERTS=op.experts,
            CHOSEN=op.top_k,
            TAKES_SOFTMAX=op.takes_softmax,
            NORMALIZES=op.normalizes,
            GROUPS=op.groups,
            CHOSEN_GROUPS=op.top_k_groups,
            ROWS=rows,
            PADDED=self.padded,
        )
        count = tokens * op.top_k
        tables = self.starts, self.places, self.row_tokens, self.row_experts
        launch(
            kernels.place,
            (cdiv(count, _BLOCK),),
            count,
            *choices,
            *tables,
            CHOSEN=op.top_k,
            BLOCK=_BLOCK,
        )

    def combine(self, tokens: int, x: torch.Tensor, out: torch.Tensor, width: int) -> None:
        self._device.launch(
            kernels.combine,
            (tokens, cdiv(width, _BLOCK)),
            *(self._choices, self._choices.stride(0), self.places),
            *(x, x.stride(0), out, out.stride(0), width),
            CHOSEN=self.op.top_k,
            BLOCK=_BLOCK,
        )
