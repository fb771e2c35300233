"""Choosing how the ranks exchange their results, and joining them that way."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.backends.communicator import Communicator
from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.load import torchrun
from treadle.load.devices import LINK_VARIABLE, Device, named_link
from treadle.parallel.channel import patience
from treadle.util.checks import check_choice

_FOREVER = 1e6  # seconds; on one machine, a wait ends when the leader kills the workers


class Rendezvous(NamedTuple):
    communicator: str
    ranks: int
    folder: str | None  # on one machine, a private one


def link_for(devices: Sequence[Device], is_parallel: bool, is_local: bool) -> str:
    gpus = {device.gpu for device in devices}
    has_own_gpus = None not in gpus and (len(gpus) == len(devices) or not is_local)
    has_nccl = has_own_gpus and _has_nccl()
    usable = ["nccl"] * has_nccl + ["memory"] * is_local + ["gloo"]
    check_choice(LINK_VARIABLE, named_link(), usable)
    # A layer split exchanges too little to pay for NCCL's buffers.
    return named_link() or (usable[0] if is_parallel else "memory")


def join(meeting: Rendezvous, rank: int, device: Device, graph: Op) -> Communicator:
    communicator, ranks, folder = meeting
    if communicator == "memory":
        from treadle.backends.cpu.shared_memory import SharedMemoryCommunicator

        widest = max(op.edges[-1] for op in ops.all_gathers(graph))
        return SharedMemoryCommunicator(Path(folder or "", "slots"), ranks, widest)
    distributed = torchrun.distributed()
    from treadle.backends.torch_communicator import TorchCommunicator, gloo_group

    store = distributed.FileStore(f"{folder}/store", ranks) if folder else torchrun.store()
    place, seconds = (store, rank, ranks, bool(folder)), 1.25 * patience()
    try:
        if communicator == "gloo":
            return TorchCommunicator(gloo_group(*place, seconds), _FOREVER if folder else seconds)
        from treadle.backends.cuda.all_gather import NcclCommunicator, nccl_group

        return NcclCommunicator(nccl_group(*place), _FOREVER, device.gpu)
    except RuntimeError as error:
        raise TreadleError(
            f"the ranks cannot connect over {communicator} ({error!s:.200}); name the network "
            f"interface in {communicator.upper()}_SOCKET_IFNAME"
        ) from error


def _has_nccl() -> bool:
    import torch

    return torch.cuda.is_available() and torchrun.distributed().is_nccl_available()
