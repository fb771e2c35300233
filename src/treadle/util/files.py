"""Reading and writing files, with errors that say what to do about a bad one."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from treadle.errors import TreadleError
from treadle.util.stamps import record

CACHE_VARIABLE = "TREADLE_CACHE"
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    """Open one of a model's files for reading, and record its stamp."""
    record(path)
    try:
        if not path.exists():  # unlike `open`, this copes with a name that no file can have
            raise TreadleError(f"{path} is missing; download the whole model again")
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise TreadleError(
                    f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there"
                )
            yield file
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> TreadleError:
    return TreadleError(f"cannot read {path}: {error.strerror or error}")


def read_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in one of a model's files."""
    remedy = "correct it, or download it again"
    try:
        content = json.loads(read_bytes(path))
    except UnicodeError as error:
        raise _not_utf8(path, error) from error
    except (ValueError, RecursionError) as error:
        raise TreadleError(f"{path} is not valid JSON ({error}); {remedy}") from error
    if not isinstance(content, dict):
        raise TreadleError(f"{path} does not hold a JSON object; {remedy}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """As `read_json`, but empty if there is no such file."""
    record(path)
    return read_json(path) if path.exists() else {}


def read_text(path: Path) -> str:
    """All of a text file, as `as_text` decodes it."""
    record(path)
    try:
        with path.open("rb") as file, as_text(file, path) as text:
            return text.read()
    except OSError as error:
        raise TreadleError(f"cannot read {path} ({error.strerror}); name a text file") from error


@contextmanager
def as_text(file: BinaryIO, name: object) -> Iterator[TextIO]:
    """A binary file as UTF-8 text, without a byte-order mark and with plain line ends."""
    try:
        with TextIOWrapper(file, "utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise _not_utf8(name, error) from error


def _not_utf8(name: object, error: UnicodeError) -> TreadleError:
    return TreadleError(f"{name} is not UTF-8 ({error}); save it as that")


def as_path(given: str | os.PathLike[str]) -> Path:
    """A path that a user gave, with `~` expanded."""
    if not isinstance(given, str | os.PathLike):
        raise TreadleError(f"{given!r:.60} is not a path; give a string or a Path")
    return Path(os.path.expanduser(given))  # noqa: PTH111  (pathlib's raises on an unknown user)


def cache_folder() -> Path:
    """The folder for compiled kernels and the autotune cache."""
    if chosen := os.environ.get(CACHE_VARIABLE):
        return as_path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("treadle")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which then takes the place of `path`.

    As with a plain write, a symbolic link is followed, and the file keeps its permissions.
    """
    path = Path(os.path.realpath(path))
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError("it is not a regular file")
    temporary = path.with_name(f".treadle-{os.urandom(8).hex()}")
    try:
        if old:
            temporary.touch(0o600)  # the old file may be private
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if old:
            copy_permissions(old, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def copy_permissions(old: os.stat_result, path: Path) -> None:
    """Give a file or folder another's group, owner and mode, as far as the system allows."""
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(OSError, AttributeError):  # Windows has no owners
            os.chown(path, owner, group)
    with suppress(OSError):
        # What the old group could do must not pass to another.
        denied = 0 if path.stat().st_gid == old.st_gid else stat.S_IRWXG
        path.chmod(stat.S_IMODE(old.st_mode) & ~denied)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def damaged(path: Path, reason: str) -> TreadleError:
    return TreadleError(f"{path} is damaged or incomplete ({reason}); download it again")
