"""Collectives through `torch.distributed`: over gloo, unless a back end has a better way."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.communicator import Communicator
from treadle.graph.ops import AllGather

_dist: Any = torch.distributed  # its classes are not annotated


class TorchCommunicator(Communicator):
    """A communicator with a process group of its own, so the user's program may have others."""

    round_words = 1 << 23

    def __init__(self, group: Any, seconds: float) -> None:
        c10d, self._group = _dist.distributed_c10d, group
        self._gathering, self._reducing = c10d.AllToAllOptions(), c10d.AllreduceOptions()
        for options in self._gathering, self._reducing:
            # NCCL then queues its kernel on the current stream, with no events between streams.
            options.timeout, options.asyncOp = timedelta(seconds=seconds), False

    def all_gather(self, op: AllGather, piece: NDArray[Any], result: NDArray[Any]) -> None:
        self.all_gather_tensors(op, torch.from_numpy(piece), torch.from_numpy(result))

    def all_gather_tensors(self, op: AllGather, piece: torch.Tensor, result: torch.Tensor) -> None:
        """`all_gather` for tensors that lie on the group's device."""
        rows, widths = len(piece), np.diff(op.edges).tolist()
        sent = [piece.numel() if rank in op.receivers else 0 for rank in range(len(widths))]
        taken = [rows * width if op.receives else 0 for width in widths]
        outgoing, incoming = piece.flatten().repeat(len(op.receivers)), piece.new_empty(sum(taken))
        self._all_to_all(incoming, outgoing, taken, sent)
        if op.receives:
            pieces = zip(incoming.split_with_sizes(taken), widths, strict=True)
            result.copy_(torch.cat([each.view(rows, width) for each, width in pieces], 1))

    def all_reduce(self, numbers: torch.Tensor) -> None:
        """Replace a contiguous tensor by the sum of all ranks' own."""
        _finish(self._group.allreduce([numbers], self._reducing))

    def _all_to_all(
        self, incoming: torch.Tensor, outgoing: torch.Tensor, taken: list[int], sent: list[int]
    ) -> None:
        _finish(self._group.alltoall_base(incoming, outgoing, taken, sent, self._gathering))

    def abort(self) -> None:
        """Do nothing: gloo gives up when a peer's process ends, or else at its timeout."""


def _finish(work: Any) -> None:
    """Wait for a collective, unless it is already in order on a GPU's stream."""
    if work is not None:
        work.wait()


def gloo_group(store: Any, rank: int, ranks: int, is_local: bool, seconds: float) -> Any:
    """A gloo process group. Among the ranks of one machine, it listens only on loopback."""
    gloo, timeout = _dist.ProcessGroupGloo, timedelta(seconds=seconds)
    if not is_local:
        return gloo(store, rank, ranks, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(store, rank, ranks, options)
