"""The bytes of one tensor in a file."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from treadle.files import damaged, open_file

Bytes = NDArray[np.uint8]

_SECTOR = 4096  # direct reads start, end and land on multiples of this


@dataclass(eq=False)
class Span:
    """It is read, not mapped, as mapped pages would count as a second copy of the model."""

    path: Path
    name: str
    offset: int
    size: int
    is_direct: bool = False  # read past the page cache, where the file system can
    # Each output's weights lie all over it, so it is read once and held until `release`.
    is_scattered: bool = False
    _held: Bytes | None = field(default=None, init=False, repr=False)
    _lock: Lock = field(default_factory=Lock, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.offset < 0 or self.offset + self.size > self.path.stat().st_size:
            raise self._cut_short()

    def read(self, start: int, stop: int) -> Bytes:
        if self.is_direct and hasattr(os, "preadv"):  # Windows has none
            with suppress(OSError):
                return self._read_directly(self.offset + start, stop - start)
        data = np.empty(stop - start, np.uint8)
        with open_file(self.path) as file:
            file.seek(self.offset + start)
            if file.readinto(data.data) != data.nbytes:
                raise self._cut_short()
        return data

    def whole(self) -> Bytes:
        with self._lock:
            if self._held is None:
                self._held = self.read(0, self.size)
            return self._held

    def release(self) -> None:
        self._held = None

    def _read_directly(self, offset: int, size: int) -> Bytes:
        lead = offset % _SECTOR
        length = lead + size + -(lead + size) % _SECTOR
        memory = np.empty(length + _SECTOR, np.uint8)
        data = memory[-memory.ctypes.data % _SECTOR :][:length]
        descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        try:
            if sys.platform == "darwin":
                import fcntl

                fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            if os.preadv(descriptor, [data.data], offset - lead) < lead + size:
                raise OSError("short read")  # the plain read says why
        finally:
            os.close(descriptor)
        return data[lead : lead + size]

    def _cut_short(self) -> Exception:
        return damaged(self.path, f"it ends before the tensor {self.name} does")
