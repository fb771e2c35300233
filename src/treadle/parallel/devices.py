"""The devices that the load options ask for, and the memory that each may use."""

import os
from typing import NamedTuple

from treadle import machine
from treadle.backends import DeviceBackend, backend_for, default_device
from treadle.errors import TreadleError
from treadle.options import LoadOptions, split_of
from treadle.parallel import torchrun

LINK_VARIABLE = "TREADLE_LINK"
_CONTEXT_BYTES = 500_000_000  # that a worker takes of its GPU before it loads anything


class Device(NamedTuple):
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
    return bool(options.tensor_parallel or options.gpu_split is not None or options.offload)


def devices_for(options: LoadOptions) -> list[Device]:
    """Under --offload, the last is the CPU."""
    cores = options.threads or machine.usable_cores()
    if not is_divided(options):
        kind = options.device or default_device()
        return [Device(kind, None, backend_for(kind).free_memory(), cores)]
    sizes = split_of(options.gpu_split)
    kind = options.device or ("cuda" if sizes or options.offload else default_device())
    if kind == "reference" or (options.offload and kind != "cuda"):
        flag = "--offload" if options.offload else "several devices"
        raise TreadleError(f"--device {kind} does not go with {flag}; leave one out")
    if torchrun.is_in_use(options):
        return _across_hosts(options, kind)
    count = _count(options, kind)
    devices = [_local(options, kind, n, count, is_limited=bool(sizes)) for n in range(count)]
    devices = _limited(devices, sizes)
    return devices + [Device("cpu", None, machine.free_memory(), cores)] * options.offload


def own_device(options: LoadOptions) -> Device:
    """That of a process that torchrun started."""
    return _local(options, options.device or default_device(), *torchrun.local_place())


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


def _local(
    options: LoadOptions, kind: str, number: int, count: int, is_limited: bool = False
) -> Device:
    threads = options.threads or max(1, machine.usable_cores() // count)
    if kind == "cpu":
        return Device(kind, None, machine.free_memory() // count, threads)
    backend, gpus = backend_for(kind), backend_for(kind).gpu_count()
    if is_limited and number >= gpus:  # it can be planned for, though not loaded
        return Device(kind, number, 2**62, threads)
    if 0 < gpus < count and not (is_limited or LINK_VARIABLE in os.environ):
        raise TreadleError(f"{count} ranks need as many GPUs, and there are {gpus}; lower -tp")
    gpu = number % max(1, gpus)  # ranks may share one, as a test of the link
    sharers = 1 if is_limited else len(range(gpu, count, max(1, gpus)))
    free = backend.free_memory(gpu) // sharers - _CONTEXT_BYTES * (number > 0)
    return Device(kind, gpu, free, threads)


def _across_hosts(options: LoadOptions, kind: str) -> list[Device]:
    if options.offload:
        raise TreadleError("--offload works on one machine; leave it out, or run without torchrun")
    others = (torchrun.wait_for(f"device {rank}") for rank in range(1, _count(options, kind)))
    devices = [own_device(options), *(Device(*fields) for fields in others)]
    return _limited(devices, split_of(options.gpu_split))


def _limited(devices: list[Device], sizes: list[int]) -> list[Device]:
    pairs = zip(devices, sizes or [device.free_bytes for device in devices], strict=True)
    return [device._replace(free_bytes=min(size, device.free_bytes)) for device, size in pairs]
