"""The control channel between the leader and a worker: messages, heartbeats and their timeout.

Activations do not pass here, but through a communicator.
"""

import json
import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from treadle.util.checks import check_number

TIMEOUT_VARIABLE = "TREADLE_PATIENCE"
HEARTBEATS_PER_TIMEOUT = 10

_HEADER = struct.Struct("<QQ")  # the sizes of a message's JSON and of its arrays
_READ_BYTES = 1 << 20  # so that a long message shows signs of life as it arrives


def timeout_seconds() -> float:
    """How long a rank may be silent, or all ranks may be stalled, before that counts as a hang."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "20"
    seconds = int(text) if text.isdecimal() else text
    check_number(TIMEOUT_VARIABLE, seconds, 1, 1_000_000)
    return float(seconds)


class Rendezvous(NamedTuple):
    """Where the leader waits for its workers, and the secret that they must show it."""

    host: str
    port: int
    secret: str


def to_json(value: Any) -> Any:
    """The JSON form of a path, a range or one of NumPy's numbers."""
    return os.fspath(value) if isinstance(value, os.PathLike) else np.asarray(value).tolist()


class Channel:
    """One end of a TCP connection that carries messages. Any thread may send.

    A message is a list of JSON values and NumPy arrays. An array's bytes follow the JSON, which
    gives their place, type and shape. Nothing is unpickled, so a peer cannot send code.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._file = connection, connection.makefile("rb")
        self._lock = threading.Lock()
        self.missed_heartbeats = 0  # the watchdog counts them, and whatever arrives resets this

    def send(self, *message: Any) -> None:
        data = bytearray()

        def encode(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return to_json(value)
            start = len(data)
            data.extend(value.tobytes())
            return {"array": [start, len(data), value.dtype.str, value.shape]}

        text = json.dumps(message, default=encode).encode()
        with self._lock:
            self._socket.sendall(_HEADER.pack(len(text), len(data)) + text)
            if data:
                self._socket.sendall(data)

    def receive(self, max_bytes: int = sys.maxsize) -> Any:
        """The next message, with its tuples as lists."""
        sizes = _HEADER.unpack(self._read(_HEADER.size))
        if sum(sizes) > max_bytes:
            raise ConnectionError("the message is too long")
        text, data = map(self._read, sizes)

        def decode(fields: dict[str, Any]) -> Any:
            if "array" not in fields:
                return fields
            start, stop, dtype, shape = fields["array"]
            return np.frombuffer(data[start:stop], dtype).reshape(shape)

        # A hook needs a new decoder, which a step with no arrays is spared.
        return json.loads(text, object_hook=decode if b'"array"' in text else None)

    def close(self) -> None:
        """End the connection, and wake any thread that is receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._file.close()
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._file.read(min(_READ_BYTES, size - len(data)))):
                raise ConnectionError("the connection has ended")
            data += piece
            self.missed_heartbeats = 0
        return data


class StallDetector:
    """Tells whether a thread makes progress, by looking at the instruction that it is at.

    No single call into a kernel or a library takes long, so a thread that stays in one is stalled.
    """

    def __init__(self) -> None:
        self._instruction: tuple[FrameType, int] | None = None
        self._stalls = 0

    def poll(self, thread: int | None) -> int:
        """How many times in a row the thread has been found in the same call; 0 for no thread."""
        frame = sys._current_frames().get(thread or 0)
        instruction = (frame, frame.f_lasti) if frame else None
        self._stalls = self._stalls + 1 if frame and instruction == self._instruction else 0
        self._instruction = instruction
        return self._stalls
