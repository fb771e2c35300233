"""Recent responses, kept in memory so that a client can go on from one."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from treadle.server.errors import ApiError
from treadle.server.work import Json, compact_json

MAX_RESPONSES, MAX_BYTES = 1000, 128 << 20


class Stored(NamedTuple):
    """A response and its whole conversation, as JSON in ASCII, so that it needs no earlier one."""

    response: str
    inputs: Sequence[str]
    outputs: dict[str, str]  # by their ids

    @property
    def items(self) -> list[str]:
        return [*self.inputs, *self.outputs.values()]

    @property
    def size(self) -> int:
        return len(self.response) + sum(map(len, self.items))


class ResponseStore:
    """Responses by their ids, for any thread. The least recently used make room for new ones."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}  # the response of each item of output
        self._size, self._lock = 0, threading.RLock()

    def add(self, response: Json, inputs: Sequence[str]) -> None:
        outputs = {item["id"]: compact_json(item) for item in response["output"]}
        stored = Stored(compact_json(response), inputs, outputs)
        if (size := stored.size) > self._max_bytes:
            return
        with self._lock:
            self._responses[response["id"]] = stored
            self._owners |= dict.fromkeys(outputs, response["id"])
            self._size += size
            while len(self._responses) > self._max_responses or self._size > self._max_bytes:
                self.delete(next(iter(self._responses)))

    def get(self, response_id: str, param: str | None = None) -> Stored:
        """A response. `param` is the field that named it, if any."""
        with self._lock:
            if response_id not in self._responses:
                raise _missing("response", response_id, param)
            self._responses.move_to_end(response_id)
            return self._responses[response_id]

    def item(self, item_id: str) -> str:
        with self._lock:
            if item_id not in self._owners:
                raise _missing("item", item_id, "input")
            return self.get(self._owners[item_id]).outputs[item_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            stored = self.get(response_id)
            del self._responses[response_id]
            for item_id in stored.outputs:
                del self._owners[item_id]
            self._size -= stored.size


def _missing(what: str, identity: str, param: str | None) -> ApiError:
    message = (
        f"the {what} {identity!r:.80} is not stored; only recent ones are, until the server stops, "
        "so send the whole conversation as input"
    )
    if param == "previous_response_id":  # as OpenAI answers, for which clients look
        return ApiError(400, message, code="previous_response_not_found", param=param)
    return ApiError(404, message, param=param)
