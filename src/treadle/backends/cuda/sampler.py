"""Launching the sampler, with the trip of its specs to the GPU and of its tokens back."""

from collections.abc import Sequence

import numpy as np
import torch
from triton import next_power_of_2

from treadle.backends.base import UNUSED_SPEC, SampleSpec
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels.sampling import SPEC_CELLS, sample


class CudaSampler:
    """Samples each row of logits. A step calls its four methods once each, in their order."""

    def __init__(self, device: CudaDevice, logits: torch.Tensor, sampled: torch.Tensor) -> None:
        outputs, self._device, self._sampled = len(sampled), device, sampled
        self._specs = device.zeros(outputs, SPEC_CELLS.value)
        self._staged = device.pinned(outputs, SPEC_CELLS.value, dtype=torch.float32)
        self._tokens, self._arrival = device.pinned(outputs, dtype=torch.int32), device.event()
        probs = device.zeros(outputs, logits.stride(0))
        ids = device.zeros(*probs.shape, dtype=torch.int32)
        self._arguments = logits, logits.stride(0), self._specs, probs, ids, sampled
        self._block = min(4096, next_power_of_2(logits.shape[1]))

    def upload(self, specs: Sequence[SampleSpec], outputs: int) -> None:
        specs = [*specs, *[UNUSED_SPEC] * (outputs - len(specs))]
        cells = self._staged.numpy()[:outputs]
        cells[:] = specs
        cells.view(np.uint32)[:, -1] = [spec.key for spec in specs]
        self._specs[:outputs].copy_(self._staged[:outputs], non_blocking=True)

    def launch(self, shape: StepShape) -> None:
        tiling = {"BLOCK": self._block, "num_warps": min(16, max(1, self._block // 64))}
        self._device.launch(sample, (shape.outputs,), *self._arguments, **tiling)

    def send_back(self, count: int) -> None:
        self._tokens.copy_(self._sampled, non_blocking=True)
        self._arrival.record()

    def collect(self, count: int) -> list[int]:
        self._arrival.synchronize()
        return self._tokens[:count].tolist()
