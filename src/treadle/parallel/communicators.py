"""Choosing and creating the communicator, which carries the collectives among the ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.backends.communicator import Communicator
from treadle.errors import TreadleError
from treadle.graph import ops
from treadle.load import torchrun
from treadle.load.devices import COMMUNICATOR_VARIABLE, Device, named_communicator
from treadle.parallel.channel import timeout_seconds
from treadle.util.checks import check_choice

_FOREVER = 1e6  # seconds; on one machine, a wait ends when the leader kills the workers


class CommunicatorSpec(NamedTuple):
    """What all ranks must agree on to create their ends of one communicator."""

    kind: str  # "nccl", "memory" or "gloo"
    ranks: int
    folder: str | None  # a private one, if all ranks are on one machine


def choose_communicator(devices: Sequence[Device], tensor_parallel: bool, is_local: bool) -> str:
    """The kind that the user has named, or else the best that these devices allow."""
    gpus = {device.gpu for device in devices}
    has_own_gpus = None not in gpus and (len(gpus) == len(devices) or not is_local)
    is_usable = {"nccl": has_own_gpus and _has_nccl(), "memory": is_local, "gloo": True}
    usable = [kind for kind in is_usable if is_usable[kind]]
    check_choice(COMMUNICATOR_VARIABLE, named_communicator(), usable)
    # A layer split sends too little to pay for NCCL's buffers.
    return named_communicator() or (usable[0] if tensor_parallel else "memory")


def connect(spec: CommunicatorSpec, rank: int, device: Device, graph: ops.Op) -> Communicator:
    """Create a rank's end of the communicator. gloo and NCCL wait here for all other ranks."""
    kind, ranks, folder = spec
    if kind == "memory":
        from treadle.backends.cpu.shared_memory import SharedMemoryCommunicator

        widest = max(op.edges[-1] for op in ops.all_gathers(graph))
        return SharedMemoryCommunicator(Path(folder or "", "slots"), ranks, widest)
    distributed = torchrun.distributed()
    from treadle.backends.torch_communicator import TorchCommunicator, gloo_group

    store = distributed.FileStore(f"{folder}/store", ranks) if folder else torchrun.store()
    is_local, seconds = bool(folder), 1.25 * timeout_seconds()  # the watchdog is to speak first
    try:
        if kind == "gloo":
            group = gloo_group(store, rank, ranks, is_local, seconds)
            return TorchCommunicator(group, _FOREVER if is_local else seconds)
        from treadle.backends.cuda.collectives import NcclCommunicator, nccl_group

        return NcclCommunicator(nccl_group(store, rank, ranks, is_local), _FOREVER, device.gpu)
    except RuntimeError as error:
        raise TreadleError(
            f"the ranks cannot connect over {kind} ({error!s:.200}); name the network "
            f"interface in {kind.upper()}_SOCKET_IFNAME"
        ) from error


def _has_nccl() -> bool:
    import torch

    return torch.cuda.is_available() and torchrun.distributed().is_nccl_available()
