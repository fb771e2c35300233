"""The Viterbi search of `trellis.ring_finder`, on a GPU."""

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.failures import gpu_failures
from treadle.backends.cuda.kernels import viterbi
from treadle.weights.trellis import RING

_WORKING_BYTES = 1 << 30
_NODES_AT_ONCE = 512  # one for each thread


@gpu_failures("search a trellis")
def cuda_search(
    device: CudaDevice, bits: int, lead: int, targets: NDArray[np.int32]
) -> NDArray[np.int32]:
    with device.selected():
        return launch_search(device, bits, lead, device.upload(targets)).cpu().numpy()


def launch_search(device: CudaDevice, bits: int, lead: int, targets: torch.Tensor) -> torch.Tensor:
    nodes, symbols = 1 << 16 - bits, torch.empty_like(targets)
    at_once = min(len(targets), _WORKING_BYTES // (RING * nodes))
    costs = targets.new_empty((at_once, 2, nodes))
    ways = targets.new_empty((at_once, RING, nodes), dtype=torch.uint8)
    block = min(nodes, _NODES_AT_ONCE)
    constants = {"BITS": bits, "LEAD": lead, "BLOCK": block, "num_warps": block // 32}
    for first in range(0, len(targets), at_once):
        given, found = targets[first : first + at_once], symbols[first : first + at_once]
        device.launch(viterbi.search, (len(given),), given, found, costs, ways, nodes, **constants)
    return symbols
