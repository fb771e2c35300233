"""Back ends: each runs a graph on one kind of device."""

from treadle.backends.base import PAGE, Backend, Resources, Segment
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.reference.backend import ReferenceBackend

__all__ = ["BACKENDS", "PAGE", "Backend", "Resources", "Segment"]

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "reference": ReferenceBackend}
