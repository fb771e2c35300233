"""The all-gather between a GPU and other ranks: over NCCL, or through the host's memory."""

import os
import threading
from typing import Any

import torch

from treadle.backends.communicator import Communicator
from treadle.backends.cuda.device import current_device
from treadle.backends.cuda.kernels.common import HALF_UNIT
from treadle.backends.torch_communicator import TorchCommunicator
from treadle.graph.ops import AllGather

_ABORT_SECONDS = 10


class NcclCommunicator(TorchCommunicator):
    """A communicator between GPUs, whose all-gathers a CUDA graph can capture."""

    def __init__(self, group: Any, seconds: float, gpu: int | None) -> None:
        super().__init__(group, seconds)
        device = current_device(gpu)
        # NCCL connects, and takes its buffers, at the first use. In a step that looks like a hang.
        with device.selected():
            incoming, outgoing = device.zeros(group.size()), device.zeros(group.size())
            group.alltoall_base(incoming, outgoing, [], [], self._options).wait()
            device.wait()
        self._is_over = threading.Event()
        self._aborting = threading.Thread(target=self._abort_when_over, daemon=True)
        self._aborting.start()

    def abort(self) -> None:
        self._is_over.set()

    def close(self) -> None:
        self.abort()
        self._aborting.join(_ABORT_SECONDS)

    def _abort_when_over(self) -> None:
        """The aborting thread. An abort ends NCCL's kernels at once, but waits for CUDA graphs."""
        self._is_over.wait()
        self._group.abort()


def nccl_group(store: Any, rank: int, ranks: int, is_local: bool) -> Any:
    """This rank's NCCL process group. `is_local` says that all ranks are on one host."""
    if is_local:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # or a failure ends the process
    nccl: Any = torch.distributed.ProcessGroupNCCL
    return nccl(store, rank, ranks, nccl.Options())


def all_gather(
    op: AllGather,
    communicator: Communicator,
    rows: int,
    piece: torch.Tensor | None,
    out: torch.Tensor,
    places: torch.Tensor | None,
) -> None:
    """Send this rank's piece, and put all ranks' pieces side by side in `out`.

    In an MoE, `places` has the row of each choice of an expert, as each GPU has its own order.
    """
    source = out[:, :0] if piece is None or not op.piece else piece[:, : op.piece.width]
    for part in communicator.rounds(op, rows):
        order = part if places is None else places[part].long()
        sent = source[order]
        sent = sent.float() * HALF_UNIT.value if sent.dtype == torch.half else sent
        shape = len(sent), op.width * op.receives
        if isinstance(communicator, NcclCommunicator):
            result = sent.new_empty(shape)
            communicator.all_gather_tensors(op, sent, result)
        else:
            result = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=out.is_cuda)
            communicator.all_gather(op, sent.cpu().numpy(), result.numpy())
        if op.receives:
            out[order, : op.width] = result.to(out.device, non_blocking=True)
