"""Back ends: each runs a graph on one kind of device."""

import ctypes
import sys
from importlib import import_module
from importlib.util import find_spec

from treadle.backends.base import PAGE, Backend, DeviceBackend, Resources, Segment
from treadle.errors import TreadleError

__all__ = ["DEVICES", "PAGE", "Backend", "DeviceBackend", "Resources", "Segment", "backend_for"]

DEVICES = ("cpu", "cuda", "reference")


def default_device() -> str:
    return "cuda" if _gpu_is_usable() else "cpu"


def backend_for(device: str | None) -> type[DeviceBackend]:
    """By default, a usable GPU's. Only the chosen back end's libraries are imported."""
    device = device or default_device()
    if device == "cuda" and not _has_cuda_extra():
        raise TreadleError(
            "the cuda device needs torch and Triton; install treadle with its `cuda` extra, "
            "or use --device cpu"
        )
    module = import_module(f"{__name__}.{device}.backend")
    backend: type[DeviceBackend] = getattr(module, f"{device.title()}Backend")
    return backend


def _has_cuda_extra() -> bool:
    return all(map(find_spec, ("torch", "triton")))


def _gpu_is_usable() -> bool:
    try:
        # Asking torch takes seconds, so first see whether there is a driver at all.
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return bool(backend_for("cuda").facts())  # which takes none of its memory
    except (OSError, TreadleError):
        return False
