"""The devices that the load options ask for, and the memory that each may use."""

import os
from typing import NamedTuple

from treadle.backends import DeviceBackend, backend_for, default_device
from treadle.errors import TreadleError
from treadle.load import torchrun
from treadle.options import LoadOptions, split_of
from treadle.util import address_space, machine

COMMUNICATOR_VARIABLE = "TREADLE_LINK"
_UNLIMITED = 2**62
# What a rank takes of its GPU besides the model. Rank 0 has its CUDA context when it measures.
_CONTEXT_BYTES, _NCCL_BYTES = 500_000_000, 600_000_000


class Device(NamedTuple):
    """A CPU or GPU that a model may be placed on, with the memory and threads that it may use."""

    kind: str
    gpu: int | None
    free_bytes: int
    threads: int

    @property
    def backend(self) -> type[DeviceBackend]:
        return backend_for(self.kind)

    @property
    def name(self) -> str:
        return self.kind if self.gpu is None else f"{self.kind}:{self.gpu}"


def is_divided(options: LoadOptions) -> bool:
    """Whether the options ask for tensor parallelism, a layer split or offloading."""
    return bool(options.tensor_parallel or options.gpu_split is not None or options.offload)


def named_communicator() -> str | None:
    """The kind of communicator that the environment asks for, if any."""
    return os.environ.get(COMMUNICATOR_VARIABLE) or None


def devices_for(options: LoadOptions) -> list[Device]:
    """The devices to place a model on. Under --offload, the last is the CPU."""
    cores = options.threads or machine.usable_cores()
    if not is_divided(options):
        kind = options.device or default_device()
        free = backend_for(kind).free_memory()
        if options.threads and not backend_for(kind).is_gpu:  # each has a stack
            free = int(min(free, address_space.free_bytes(options.threads)))
        if options.memory:
            free = min(free, round(options.memory * 1e9))
        return [Device(kind, None, free, cores)]
    if options.memory:
        raise TreadleError("--memory is for one device; give each its size with --gpu-split")
    sizes = split_of(options.gpu_split)
    kind = options.device or ("cuda" if sizes or options.offload else default_device())
    if kind == "reference" or (options.offload and kind != "cuda"):
        flag = "--offload" if options.offload else "several devices"
        raise TreadleError(f"--device {kind} does not go with {flag}; leave one out")
    count = _count(options, kind)
    sizes = sizes or [_UNLIMITED] * count
    if torchrun.is_in_use(options):
        return _across_hosts(options, sizes)
    devices = [_local(options, kind, number, sizes) for number in range(count)]
    cpu = Device("cpu", None, machine.free_memory(), cores)
    return [*devices, cpu] if options.offload else devices


def own_device(options: LoadOptions) -> Device:
    """The device of a process that torchrun started."""
    number, count = torchrun.local_place()
    return _local(options, options.device or default_device(), number, [_UNLIMITED] * count)


def _count(options: LoadOptions, kind: str) -> int:
    given, sizes = options.tensor_parallel, split_of(options.gpu_split)
    asked = 0 if isinstance(given, bool) else given
    if asked and sizes and asked != len(sizes):
        raise TreadleError(
            f"-tp is {asked}, but -gs has {len(sizes)} sizes; give one for each rank"
        )
    if torchrun.is_in_use(options):
        if (asked := asked or len(sizes) or torchrun.ranks()) != torchrun.ranks():
            raise TreadleError(
                f"-tp or -gs asks for {asked} ranks, but torchrun started {torchrun.ranks()}; "
                "make them agree"
            )
        return asked
    return asked or len(sizes) or backend_for(kind).gpu_count() or (2 if given else 1)


def _local(options: LoadOptions, kind: str, number: int, sizes: list[int]) -> Device:
    """One of this machine's ranks. Those that share a memory get parts of it by their sizes."""
    backend, count, size = backend_for(kind), len(sizes), sizes[number]
    threads = options.threads or max(1, machine.usable_cores() // count)
    if not backend.is_gpu:
        return Device(kind, None, min(size, machine.free_memory() * size // sum(sizes)), threads)
    gpus = backend.gpu_count()
    places = gpus if gpus and named_communicator() else count  # shared only to test communicators
    gpu = number % places
    if not size or (gpu >= gpus and size < _UNLIMITED):  # an absent one can still be planned for
        return Device(kind, gpu, size, threads)
    if 0 < gpus < places and size == _UNLIMITED:
        raise TreadleError(f"{count} ranks need as many GPUs, and there are {gpus}; lower -tp")
    has_nccl = bool(options.tensor_parallel) and named_communicator() in (None, "nccl")
    free = backend.free_memory(gpu) * size // sum(sizes[gpu::places])
    free -= (_CONTEXT_BYTES if number else 0) + (_NCCL_BYTES if has_nccl else 0)
    return Device(kind, gpu, max(0, min(size, free)), threads)


def _across_hosts(options: LoadOptions, sizes: list[int]) -> list[Device]:
    if options.offload:
        raise TreadleError("--offload works on one machine; leave it out, or run without torchrun")
    others = []
    for rank in range(1, len(sizes)):
        if isinstance(fields := torchrun.wait_for(f"device {rank}"), str):
            raise TreadleError(f"rank {rank} failed: {fields}")
        others.append(Device(*fields))
    # This one is measured last, as the others take some of the first GPU in looking for one.
    pairs = zip([own_device(options), *others], sizes, strict=True)
    return [device._replace(free_bytes=min(size, device.free_bytes)) for device, size in pairs]
