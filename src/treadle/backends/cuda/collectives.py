"""All-reduces and all-gathers between a GPU and other ranks: over NCCL, or through the host."""

import os
import threading
from typing import Any

import torch

from treadle.backends.communicator import Communicator
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import current_device
from treadle.backends.cuda.kernels.common import HALF_UNIT
from treadle.backends.cuda.lowering import Lowering
from treadle.backends.torch_communicator import TorchCommunicator
from treadle.graph.ops import AllGather, AllReduce

_ABORT_SECONDS = 10
_FIRST_SIZES = 1 << 12, 1 << 18, 1 << 24  # of all-reduces; NCCL picks its algorithm by the size


class NcclCommunicator(TorchCommunicator):
    """A communicator between GPUs, whose collectives a CUDA graph can capture."""

    def __init__(self, group: Any, seconds: float, gpu: int | None) -> None:
        super().__init__(group, seconds)
        device = current_device(gpu)
        # NCCL connects, and takes its buffers, at the first use. In a step that looks like a hang.
        with device.selected():
            incoming, outgoing = device.zeros(group.size()), device.zeros(group.size())
            self._all_to_all(incoming, outgoing, [], [])
            for size in _FIRST_SIZES:
                self.all_reduce(device.zeros(size, dtype=torch.half))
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


def lower(lowering: Lowering, op: AllGather, communicator: Communicator) -> None:
    """Add the launch of an all-gather or an all-reduce."""
    device, batch, space = lowering.device, lowering.batch, lowering.plan.spaces[op]
    out = lowering.values[op]
    piece = lowering.values[op.piece][:, : op.piece.width] if op.piece else out[:, :0]
    places = lowering.routings[op.router].tables.places if op.router else None
    is_on_host = not isinstance(communicator, NcclCommunicator)

    def launch(shape: StepShape) -> None:
        if device.is_dry:
            return
        sizes = batch.counts if is_on_host else shape  # ranks on the CPU do not pad a batch
        rows = space.rows(sizes.rows, sizes.outputs)
        if isinstance(op, AllReduce) and isinstance(communicator, TorchCommunicator):
            _all_reduce(op, communicator, out[:rows])
        else:
            _all_gather(op, communicator, rows, piece, out, places)

    lowering.launches.append(launch)
    if is_on_host:
        lowering.uncapturable.add(launch)


def _all_reduce(op: AllReduce, communicator: TorchCommunicator, rows: torch.Tensor) -> None:
    """Add all ranks' float16 rows in place. They are the piece's own buffer, if there is one."""
    if len(rows):
        communicator.all_reduce(rows if op.piece else rows.zero_())


def _all_gather(
    op: AllGather,
    communicator: Communicator,
    rows: int,
    piece: torch.Tensor,
    out: torch.Tensor,
    places: torch.Tensor | None,
) -> None:
    """Send this rank's piece, and put all ranks' pieces side by side in `out`, or else their sum.

    In an MoE, `places` has the row of each choice of an expert, as each GPU has its own order.
    """
    for part in communicator.rounds(op, rows):
        order = part if places is None else places[part].long()
        sent = piece[order]
        sent = sent.float() * HALF_UNIT.value if sent.dtype == torch.half else sent
        shape = len(sent), op.edges[-1] * op.receives
        if isinstance(communicator, NcclCommunicator):
            result = sent.new_empty(shape)
            communicator.all_gather_tensors(op, sent, result)
        else:
            result = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=out.is_cuda)
            communicator.all_gather(op, sent.cpu().numpy(), result.numpy())
            result = result.to(out.device, non_blocking=True)
        if isinstance(op, AllReduce):
            result = result.view(len(result), -1, op.width).sum(1) / HALF_UNIT.value
        if op.receives:
            out[order, : op.width] = result
