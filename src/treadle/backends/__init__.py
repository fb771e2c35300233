"""Back ends: each runs a graph on one kind of device."""

import ctypes
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec

from treadle.backends.base import Backend, DeviceBackend, Resources
from treadle.backends.batch import ScheduledChunk
from treadle.backends.cuda.failures import gpu_failures
from treadle.backends.kv_cache import PAGE
from treadle.errors import TreadleError

__all__ = [
    "DEVICES",
    "PAGE",
    "Backend",
    "DeviceBackend",
    "Resources",
    "ScheduledChunk",
    "backend_for",
]

DEVICES = ("cpu", "cuda", "reference")
_NO_GPU = 34, 100  # the driver's CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


def default_device() -> str:
    """The GPU, if the `cuda` extra is installed and there is one.

    One that does not work is chosen too, so that the user learns why from its error.
    """
    try:  # the driver is asked, as torch would take seconds
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "cpu"
    return "cuda" if _has_cuda_extra() and driver.cuInit(0) not in _NO_GPU else "cpu"


def backend_for(device: str | None) -> type[DeviceBackend]:
    """The back end of a device, or of the default one. Only its own libraries are imported."""
    device = device or default_device()
    if device == "cuda" and not _has_cuda_extra():
        raise TreadleError(
            "the cuda device needs torch and Triton; install treadle with its `cuda` extra, "
            "or use --device cpu"
        )
    with gpu_failures("start", "reinstall the `cuda` extra") if device == "cuda" else nullcontext():
        module = import_module(f"{__name__}.{device}.backend")
    backend: type[DeviceBackend] = getattr(module, f"{device.title()}Backend")
    return backend


def _has_cuda_extra() -> bool:
    return all(map(find_spec, ("torch", "triton")))
