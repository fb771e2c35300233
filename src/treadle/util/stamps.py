"""Telling whether files have changed since they were read, without reading them again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from treadle.errors import TreadleError


class Stamp(NamedTuple):
    """One version of one file, as the file system describes it."""

    device: int
    inode: int
    size: int
    mtime: int
    ctime: int  # which a program that writes to the file cannot set back


def stamp_of(file: Path | int) -> Stamp | None:
    """The stamp of a path or a descriptor, or None if there is no such file."""
    try:
        stat = os.stat(file)  # noqa: PTH116  (pathlib takes no descriptor)
    except (OSError, ValueError):  # the second is for a name that no file can have
        return None
    return Stamp(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class FileChangedError(TreadleError):
    """A file is no longer what it was when it was opened."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} changed while the model was being read; try again when its files are complete"
        )


class Sources:
    """The files that a model is read from: its weights, configs, tokenizer and adapters."""

    def __init__(self) -> None:
        self.stamps: set[tuple[Path, Stamp | None]] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A context in which each file that this thread reads through `files.py` is added."""
        token = _recording.set(self)
        try:
            yield
        finally:
            _recording.reset(token)

    def check(self) -> None:
        """Raise if any has been changed or replaced, since what was read may then be a mix."""
        if changed := [path for path, stamp in self.stamps if stamp_of(path) != stamp]:
            raise FileChangedError(min(changed))


_recording: ContextVar[Sources | None] = ContextVar("recording", default=None)


def record(path: Path) -> None:
    """Note a file that is about to be read, or looked for."""
    if sources := _recording.get():
        sources.stamps.add((path.absolute(), stamp_of(path)))
