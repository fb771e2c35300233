"""The bytes of one tensor in a file."""

from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

from treadle.util.files import damaged
from treadle.util.pinned_file import Bytes as Bytes
from treadle.util.pinned_file import PinnedFile


@dataclass(eq=False)
class Span:
    """The bytes of one tensor in a file.

    They are read, not mapped, as mapped pages would count as a second copy of the model.
    """

    file: PinnedFile
    name: str
    offset: int
    size: int
    # The tensor's type and shape in its header's own terms. It is part of the model's identity.
    form: tuple[object, ...] = ()
    is_direct: bool = False  # read past the page cache, where the file system can
    # Each output's weights lie all over it, so it is read once and held until `release`.
    is_scattered: bool = False
    # Of a span for only some of a tensor's columns: their bytes in a row, and a whole row's.
    runs: tuple[int, int] | None = None
    _held: Bytes | None = field(default=None, init=False, repr=False)
    _lock: Lock = field(default_factory=Lock, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.offset < 0 or self.offset + self.size > self.file.size:
            raise damaged(self.path, f"it ends before the tensor {self.name} does")

    @property
    def path(self) -> Path:
        return self.file.path

    def read(self, start: int, stop: int) -> Bytes:
        return self.file.read(self.offset + start, stop - start, self.is_direct)

    def read_runs(self, starts: range, size: int) -> Bytes:
        """So many bytes from each of these starts, as `[starts, size]`."""
        offsets = range(self.offset + starts.start, self.offset + starts.stop, starts.step)
        return self.file.read_runs(offsets, size, self.is_direct)

    def whole(self) -> Bytes:
        with self._lock:
            if self._held is None:
                size, step = self.runs or (self.size, self.size)
                self._held = self.read_runs(range(0, self.size, step), size)
            return self._held

    def release(self) -> None:
        self._held = None
