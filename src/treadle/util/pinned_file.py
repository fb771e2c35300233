"""A file that is held open, so that every read is of the version that was first opened."""

import math
import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedReader, FileIO
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from treadle.util.files import damaged, unreadable
from treadle.util.stamps import FileChangedError, stamp_of

Bytes = NDArray[np.uint8]

_SECTOR = 4096  # direct reads start, end and land on multiples of this
_LEAST_GAP = 512  # bytes between runs that are worth skipping, at a call of the system each


class PinnedFile:
    """One version of a file of weights, for as long as a model may read it.

    It stays readable if it is moved, replaced or deleted. If it is written to, reads fail.
    """

    def __init__(self, path: Path, opened: BufferedReader) -> None:
        self.path, self._absolute_path = path, path.absolute()
        self._file, self._lock = FileIO(os.dup(opened.fileno())), Lock()
        self.close = weakref.finalize(self, self._file.close)
        if not (stamp := stamp_of(self._file.fileno())):
            raise FileChangedError(path)
        self.stamp = stamp

    @property
    def size(self) -> int:
        return self.stamp.size

    def read(self, offset: int, size: int, is_direct: bool = False) -> Bytes:
        """Read a range, on any thread. Direct I/O bypasses the system's file cache, if it can."""
        data = None
        if is_direct and hasattr(os, "preadv"):  # Windows has none
            with suppress(OSError):
                data = self._read_directly(offset, size)
        if data is None:
            return self._read_plainly([offset], size).ravel()
        self._check()
        return data

    def read_runs(self, offsets: range, size: int, is_direct: bool = False) -> Bytes:
        """Read so many bytes at each of these evenly spaced offsets, as `[offsets, size]`."""
        if offsets.step - size >= _LEAST_GAP and not is_direct:
            return self._read_plainly(offsets, size)
        data = self.read(offsets[0], offsets[-1] - offsets[0] + size, is_direct)
        runs = np.ndarray((len(offsets), size), np.uint8, data, strides=(offsets.step, 1))
        return np.ascontiguousarray(runs)

    def _check(self) -> None:
        """Call it after reading, as a write stamps the file before it changes any byte."""
        now = stamp_of(self._file.fileno())
        if now == self.stamp:
            return
        # Moving or deleting a file changes its ctime, and nothing in it.
        has_new_ctime_only = now and now._replace(ctime=self.stamp.ctime) == self.stamp
        if not has_new_ctime_only or stamp_of(self._absolute_path) == now:
            raise FileChangedError(self.path)

    def _read_plainly(self, offsets: Sequence[int], size: int) -> Bytes:
        runs = np.empty((len(offsets), size), np.uint8)
        try:
            is_whole = all(map(self._fill, runs, offsets))
        except OSError as error:
            raise unreadable(self.path, error) from error
        self._check()
        if not is_whole:
            raise damaged(self.path, "it is shorter than its size says")
        return runs

    def _fill(self, data: Bytes, offset: int) -> bool:
        """Read until `data` is full. False if the file ends first."""
        done = 0
        while done < len(data) and (count := self._read_into(data[done:], offset + done)):
            done += count
        return done == len(data)

    def _read_into(self, data: Bytes, offset: int) -> int:
        part = data[: 1 << 30].data  # macOS refuses 2 GB at once
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [part], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(part) or 0

    def _read_directly(self, offset: int, size: int) -> Bytes | None:
        """A range by direct I/O, or None if the path now names another file or it falls short."""
        lead = offset % _SECTOR
        length = math.ceil((lead + size) / _SECTOR) * _SECTOR
        memory = np.empty(length + _SECTOR, np.uint8)
        data = memory[-memory.ctypes.data % _SECTOR :][:length]  # from its first aligned byte
        descriptor = os.open(self._absolute_path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        try:
            if not os.path.sameopenfile(descriptor, self._file.fileno()):
                return None
            if sys.platform == "darwin":
                import fcntl

                fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            count = os.preadv(descriptor, [data.data], offset - lead)
        finally:
            os.close(descriptor)
        return data[lead : lead + size] if count >= lead + size else None
