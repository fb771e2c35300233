"""Messages between the leader and a worker: JSON, and plain bytes after it."""

import json
import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from treadle.util.checks import check_number

PATIENCE_VARIABLE = "TREADLE_PATIENCE"
BEATS = 10  # that a worker sends within the patience

_SIZES = struct.Struct("<QQ")
_PIECE = 1 << 20


def patience() -> float:
    """Seconds of silence or of standstill that count as a hang."""
    text = os.environ.get(PATIENCE_VARIABLE) or "20"
    seconds = int(text) if text.isdecimal() else text
    check_number(PATIENCE_VARIABLE, seconds, 1, 1_000_000)
    return float(seconds)


def encoded(message: Any) -> bytes:
    return json.dumps(message, default=_plain).encode()


def _plain(value: Any) -> Any:
    """Of a path, a range, or one of NumPy's numbers or arrays."""
    return os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).tolist()


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._file = connection, connection.makefile("rb")
        self._lock = threading.Lock()
        self.silence = 0  # for a watcher to count up; whatever arrives resets it

    def send(self, *message: Any, data: bytes = b"") -> None:
        text = encoded(message)
        with self._lock:
            self._socket.sendall(_SIZES.pack(len(text), len(data)) + text)
            if data:
                self._socket.sendall(data)

    def receive(self, most_bytes: int = sys.maxsize) -> tuple[list[Any], bytes]:
        sizes = _SIZES.unpack(self._read(_SIZES.size))
        if sum(sizes) > most_bytes:
            raise ConnectionError("the message is too long")
        text, data = map(self._read, sizes)
        return json.loads(text), data

    def close(self) -> None:
        """This also wakes a thread that is receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._file.close()
        self._socket.close()

    def _read(self, size: int) -> bytes:
        pieces = []
        for start in range(0, size, _PIECE):
            wanted = min(_PIECE, size - start)
            pieces.append(self._file.read(wanted))
            if len(pieces[-1]) < wanted:
                raise ConnectionError("the connection has ended")
            self.silence = 0
        return b"".join(pieces)


class Motion:
    """Tells whether a thread gets anywhere. No single call into a kernel or library takes long."""

    def __init__(self) -> None:
        self._place: tuple[FrameType | None, int] = None, 0
        self._still = 0

    def stillness(self, thread: int | None) -> int:
        """How many times in a row it has been found in the same call."""
        frame = sys._current_frames().get(thread or 0)
        place = frame, frame.f_lasti if frame else 0
        self._still = self._still + 1 if frame and place == self._place else 0
        self._place = place
        return self._still
