"""The items of a response's output, each with the events that stream it."""

import json
import re
from abc import ABC, abstractmethod

from treadle.server.apis.blocks import Block
from treadle.server.apis.responses.tools import INPUT, Offered
from treadle.server.apis.translation import pack_reasoning
from treadle.server.work import Json

_STATUSES = {"open": "in_progress", "done": "completed", "broken": "incomplete"}


class OutputItem(ABC):
    """A block as an item. Its events come between `output_item.added` and `output_item.done`."""

    def __init__(self, block: Block, kind: str, id_prefix: str) -> None:
        self.block, self._kind, self._id = block, kind, f"{id_prefix}_{block.id}"

    @abstractmethod
    def _fields(self) -> Json: ...

    def as_json(self) -> Json:
        status = _STATUSES[self.block.status]
        return {"id": self._id, "type": self._kind, "status": status, **self._fields()}

    def opened(self) -> list[Json]:
        return []

    def grown(self, text: str) -> list[Json]:
        return []

    def closed(self) -> list[Json]:
        return []

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self.block.index}
        return {"type": f"response.{name}", **place, **fields}


class _TextItem(OutputItem):
    """An item with one part of text, which is among its content or its summary."""

    def __init__(self, block: Block, kind: str, id_prefix: str, part_type: str) -> None:
        super().__init__(block, kind, id_prefix)
        self._part_type = part_type
        is_summary = part_type == "summary_text"
        self._part_event = "reasoning_summary_part" if is_summary else "content_part"
        self._text_event = "reasoning_summary_text" if is_summary else part_type
        self._place = {"summary_index" if is_summary else "content_index": 0}

    def opened(self) -> list[Json]:
        return [self._event(f"{self._part_event}.added", **self._place, part=self._part())]

    def grown(self, text: str) -> list[Json]:
        return [self._event(f"{self._text_event}.delta", **self._place, delta=text)]

    def closed(self) -> list[Json]:
        return [
            self._event(f"{self._text_event}.done", **self._place, text=self.block.text),
            self._event(f"{self._part_event}.done", **self._place, part=self._part()),
        ]

    def _part(self) -> Json:
        return {"type": self._part_type, "text": self.block.text}

    def _parts(self) -> list[Json]:
        return [self._part()] if self.block.parts else []


class MessageItem(_TextItem):
    def __init__(self, block: Block, unsent_logprobs: list[Json]) -> None:
        """Each delta takes the entries that have gathered in `unsent_logprobs`."""
        super().__init__(block, "message", "msg", "output_text")
        self._unsent, self._logprobs = unsent_logprobs, list[Json]()

    def grown(self, text: str) -> list[Json]:
        logprobs = self._unsent.copy()
        self._unsent.clear()
        self._logprobs += logprobs
        return [event | {"logprobs": logprobs} for event in super().grown(text)]

    def closed(self) -> list[Json]:
        text_done, part_done = super().closed()
        return [text_done | {"logprobs": self._logprobs}, part_done]

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self._logprobs.copy()}

    def _fields(self) -> Json:
        return {"role": "assistant", "content": self._parts()}


class ReasoningItem(_TextItem):
    """Reasoning. For a client that asks for a summary, all of it stands in for that."""

    def __init__(self, block: Block, is_summary: bool, is_packed: bool) -> None:
        part_type = "summary_text" if is_summary else "reasoning_text"
        super().__init__(block, "reasoning", "rs", part_type)
        self._field, self._is_packed = "summary" if is_summary else "content", is_packed

    def _fields(self) -> Json:
        fields: Json = {"summary": [], self._field: self._parts()}
        if self._is_packed and self.block.status != "open":
            fields["encrypted_content"] = pack_reasoning(self.block.text)
        return fields


class _CallItem(OutputItem):
    def __init__(self, block: Block, tool: Offered, id_prefix: str) -> None:
        super().__init__(block, tool.function.CALL, id_prefix)
        self._call = {"call_id": f"call_{block.id}", "name": tool.function.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class FunctionCallItem(_CallItem):
    def grown(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def closed(self) -> list[Json]:
        if self.block.status != "done":
            return []
        name, arguments = self._call["name"], self.block.text
        return [self._event("function_call_arguments.done", name=name, arguments=arguments)]

    def _fields(self) -> Json:
        return self._call | {"arguments": self.block.text}


class CustomCallItem(_CallItem):
    """A call whose input is the one string among the arguments that the model writes."""

    _HEAD = f'{{"{INPUT}": "'
    _WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u.{4}|\\[^u])*+')

    def __init__(self, block: Block, tool: Offered, id_prefix: str) -> None:
        super().__init__(block, tool, id_prefix)
        self._unread, self._is_in_string = "", False

    def grown(self, text: str) -> list[Json]:
        self._unread += text
        if not self._is_in_string and self._unread.startswith(self._HEAD):
            self._unread, self._is_in_string = self._unread.removeprefix(self._HEAD), True
        match = self._is_in_string and self._WHOLE_CHARACTERS.match(self._unread)
        if not match or not match[0]:
            return []
        self._unread = self._unread[match.end() :]
        return [self._event("custom_tool_call_input.delta", delta=json.loads(f'"{match[0]}"'))]

    def closed(self) -> list[Json]:
        if self.block.status != "done":
            return []
        return [self._event("custom_tool_call_input.done", input=self._input())]

    def _input(self) -> str:
        """Empty unless the call is complete, as clients would run a part of it."""
        if self.block.status != "done":
            return ""
        text = json.loads(self.block.text).get(INPUT)
        return text if isinstance(text, str) else self.block.text

    def _fields(self) -> Json:
        return self._call | {"input": self._input()}


class SearchCallItem(_CallItem):
    def _fields(self) -> Json:
        arguments = json.loads(self.block.text) if self.block.status == "done" else {}
        return {"call_id": self._call["call_id"], "execution": "client", "arguments": arguments}


def call_item(block: Block, tool: Offered) -> OutputItem:
    kind, id_prefix = {
        "function_call": (FunctionCallItem, "fc"),
        "custom_tool_call": (CustomCallItem, "ctc"),
        "tool_search_call": (SearchCallItem, "tsc"),
    }[tool.function.CALL]
    return kind(block, tool, id_prefix)
