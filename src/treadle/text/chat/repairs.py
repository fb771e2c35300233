"""The repairs that can make a chat's history fit a strict template.

No repair loses any text, and none puts the words of a user or a tool into another role's message,
where tags may become special tokens. Each changes a message in its place, so a history that grows
keeps its start, and with that its cached prefix.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import date
from itertools import count, groupby
from typing import Any

from treadle.text.chat.history import History, Message, as_text
from treadle.text.chat.loose_schemas import described, flattened
from treadle.text.chat.templates import REASONING_KEYS
from treadle.text.chat.tools.formats import ToolCall

_FILLER = "..."  # some templates refuse an empty message
_ID_LENGTH = 9  # Mistral's templates take no other


def _paragraphs(contents: Iterable[Any]) -> str:
    return "\n\n".join(as_text(each) for each in contents if each)


def _is_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def _rounds(messages: list[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message but the results, with the results that follow it. Those may also come first."""
    rounds: list[tuple[Message | None, list[Message]]] = []
    for message in messages:
        if not _is_result(message):
            rounds.append((message, []))
        elif rounds:
            rounds[-1][1].append(message)
        else:
            rounds.append((None, [message]))
    return rounds


def _owners(calls: list[Message], results: list[Message]) -> list[int]:
    """The place of each result's call: by its id, or else in order."""
    places = {call["id"]: place for place, call in enumerate(calls) if call.get("id")}
    if len(places) < len(calls):
        places = {}
    last = len(calls) - 1
    return [places.get(each.get("tool_call_id"), min(n, last)) for n, each in enumerate(results)]


def _merged(history: History, role: str) -> History:
    """Neighbours of this role as one message."""
    messages: list[Message] = []
    for is_role, group in groupby(history.messages, lambda each: each["role"] == role):
        if len(run := list(group)) == 1 or not is_role:
            messages += run
            continue
        merged = {key: value for each in run for key, value in each.items()}
        for key in merged.keys() & {"content", *REASONING_KEYS}:
            merged[key] = _paragraphs(each.get(key) for each in run)
        if "tool_calls" in merged:
            merged["tool_calls"] = [call for each in run for call in each.get("tool_calls", [])]
        messages.append(merged)
    return history.with_messages(messages)


def _leading_systems(messages: list[Message]) -> int:
    return next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))


def describe_tools(history: History) -> History:
    return history.with_functions(described)


def flatten_schemas(history: History) -> History:
    return history.with_functions(flattened)


def write_tools(history: History) -> History:
    """The tools, and how to call them, at the start of the system message."""
    if not history.tools:
        return history
    listed = "\n".join(as_text(tool["function"]) for tool in history.tools)
    example = history.chat.calls.write([ToolCall("function_name", {"parameter_name": "value"})])
    text = f"You can call these functions:\n{listed}\n\nTo call one, reply like this:\n{example}"
    first, *others = messages = history.messages
    if first["role"] == "system":
        messages = [{**first, "content": _paragraphs([text, first["content"]])}, *others]
    else:
        messages = [{"role": "system", "content": text}, *messages]
    return replace(history, messages=messages, tools=None)


def list_no_tools(history: History) -> History:
    """An empty list, for a template that loops over its tools unasked."""
    return replace(history, tools=history.tools or [])


def define_variables(history: History) -> History:
    """Two variables that transformers lacks, and FireFunction's template takes for granted."""
    defaults = {"functions": "[]", "datetime": f"{date.today():%b %d %Y}"}
    return replace(history, variables={**defaults, **history.variables})


def drop_empty(history: History) -> History:
    """Without the messages that say nothing, but for one that is to be continued."""
    messages, prefill = history.messages, history.prefill
    kept = [
        each
        for each in messages
        if each["content"] or "tool_calls" in each or _is_result(each) or each is prefill
    ]
    return history.with_messages(kept or messages)


def merge_systems(history: History) -> History:
    """The leading system messages as one."""
    size = _leading_systems(history.messages)
    head = _merged(history.with_messages(history.messages[:size]), "system")
    return history.with_messages(head.messages + history.messages[size:])


def late_systems_as_user(history: History) -> History:
    """In their place: moving one to the start would change the prompt's prefix."""
    size = _leading_systems(history.messages)
    return history.with_messages(
        {**each, "role": "user"} if each["role"] == "system" and place >= size else each
        for place, each in enumerate(history.messages)
    )


def system_as_user(history: History) -> History:
    """The leading system messages as the start of the user's first."""
    messages = history.messages
    if not (size := _leading_systems(messages)):
        return history
    size += size < len(messages) and messages[size]["role"] == "user"
    first = {"role": "user", "content": _paragraphs(each["content"] for each in messages[:size])}
    return history.with_messages([first, *messages[size:]])


def results_after_calls(history: History) -> History:
    """Each result straight after its call, ahead of any message that came between them."""
    groups: list[list[Message]] = []
    by_call: dict[str, list[Message]] = {}
    for message in history.messages:
        if _is_result(message) and message.get("tool_call_id") in by_call:
            by_call[message["tool_call_id"]].append(message)
            continue
        groups.append(group := [message])
        by_call |= {call["id"]: group for call in message.get("tool_calls", []) if call.get("id")}
    return history.with_messages(message for group in groups for message in group)


def call_before_results(history: History) -> History:
    """A call for each result that has none, as in a history whose start was cut off."""
    messages: list[Message] = []
    for message, results in _rounds(history.messages):
        messages += [message] if message else []
        size = len(message.get("tool_calls", [])) if message else 0
        messages += results[:size]
        for result in results[size:]:
            function = {"name": result.get("name", "unknown"), "arguments": {}}
            call = {"id": result.get("tool_call_id", ""), "type": "function", "function": function}
            messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, result]
    return history.with_messages(messages)


def merge_assistants(history: History) -> History:
    return _merged(history, "assistant")


def label_results(history: History) -> History:
    """Ids of nine letters and digits for all calls, and on each result its call's id and name."""
    numbers = count()

    def shortened(given: object) -> str:
        if re.fullmatch(f"[A-Za-z0-9]{{{_ID_LENGTH}}}", str(given)):
            return str(given)
        return hashlib.sha256(f"{given} {next(numbers)}".encode()).hexdigest()[:_ID_LENGTH]

    def labelled(message: Message | None, results: list[Message]) -> Iterator[Message]:
        if not message or "tool_calls" not in message:
            yield from filter(None, [message, *results])
            return
        calls = [{**call, "id": shortened(call.get("id"))} for call in message["tool_calls"]]
        yield {**message, "tool_calls": calls}
        for result, place in zip(results, _owners(message["tool_calls"], results), strict=True):
            call = calls[place]
            yield {"name": call["function"]["name"], **result, "tool_call_id": call["id"]}

    return history.with_messages(m for each in _rounds(history.messages) for m in labelled(*each))


def one_call_each(history: History) -> History:
    """Parallel calls as a message for each, followed by its result."""
    messages: list[Message] = []
    for message, results in _rounds(history.messages):
        if not message or "tool_calls" not in message:
            messages += filter(None, [message, *results])
            continue
        calls, bare = message["tool_calls"], {"role": "assistant", "content": ""}
        groups = [[{**(bare if n else message), "tool_calls": [c]}] for n, c in enumerate(calls)]
        for result, place in zip(results, _owners(calls, results), strict=True):
            groups[place].append(result)
        messages += (each for group in groups for each in group)
    return history.with_messages(messages)


def write_calls(history: History) -> History:
    """Calls as the text that the model writes for them."""

    def written(message: Message) -> Message:
        if calls := (message := dict(message)).pop("tool_calls", None):
            text = history.chat.calls.write([ToolCall(**call["function"]) for call in calls])
            message["content"] = _paragraphs([message["content"], text])
        return message

    return history.with_messages(map(written, history.messages))


def write_results(history: History) -> History:
    """Results as tagged text from the user, for a template with no role for them."""
    messages: list[Message] = []
    for message, results in _rounds(history.messages):
        messages += [message] if message else []
        tagged = (f"<tool_response>\n{as_text(r['content'])}\n</tool_response>" for r in results)
        messages += [{"role": "user", "content": _paragraphs(tagged)}] if results else []
    return history.with_messages(messages)


def text_before_calls(history: History) -> History:
    """The text that comes with calls as a message of its own."""
    messages = []
    for message in history.messages:
        if message["content"] and "tool_calls" in message:
            messages.append({"role": "assistant", "content": message["content"]})
            message = {**message, "content": ""}
        messages.append(message)
    return history.with_messages(messages)


def merge_users(history: History) -> History:
    return _merged(history, "user")


def start_with_user(history: History) -> History:
    messages, size = history.messages, _leading_systems(history.messages)
    if size < len(messages) and messages[size]["role"] == "user":
        return history
    filler = {"role": "user", "content": _FILLER}
    return history.with_messages([*messages[:size], filler, *messages[size:]])


def alternate(history: History) -> History:
    """Fillers, so that the user and the assistant take turns. Calls and results do not count."""
    messages, last = [], ""
    for message in history.messages:
        if (role := message["role"]) in ("user", "assistant") and "tool_calls" not in message:
            if role == last:
                other = "assistant" if role == "user" else "user"
                messages.append({"role": other, "content": _FILLER})
            last = role
        messages.append(message)
    return history.with_messages(messages)


def write_reasoning(history: History) -> History:
    """Reasoning that is to be continued as the start of a new turn."""
    earlier = history.messages[:-1]
    if not (history.open_thoughts and earlier and history.chat.reasoning_tags):
        return history
    turn = {"continue_final_message": False, "add_generation_prompt": True}
    variables = {**history.variables, **turn, "enable_thinking": True, "thinking": True}
    return replace(history, messages=earlier, variables=variables, thoughts=history.open_thoughts)


def empty_reasoning(history: History) -> History:
    """For a template that wants reasoning in each of the assistant's messages."""
    return history.with_messages(
        {"reasoning_content": "", **each} if each["role"] == "assistant" else each
        for each in history.messages
    )


def arguments_as_text(history: History) -> History:
    def encoded(call: Message) -> Message:
        function = call["function"]
        return {**call, "function": {**function, "arguments": as_text(function["arguments"])}}

    return history.with_calls(encoded)


def null_beside_calls(history: History) -> History:
    """Some templates know a call by its content being null."""
    return history.with_messages(
        {**each, "content": each["content"] or None} if "tool_calls" in each else each
        for each in history.messages
    )


def content_as_parts(history: History) -> History:
    return history.with_messages(
        {**each, "content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each["content"], str)
        else each
        for each in history.messages
    )


def write_images(history: History) -> History:
    """Images within the text, for a template that takes none as a part, or not in every role."""
    return replace(history, has_image_parts=False) if history.images else history


Repair = Callable[[History], History]

# In the order that they are made, each with how far it strays from what the model was trained on.
REPAIRS: dict[Repair, int] = {
    write_reasoning: 2,
    flatten_schemas: 3,
    describe_tools: 1,
    write_tools: 4,
    list_no_tools: 1,
    define_variables: 1,
    drop_empty: 1,
    merge_systems: 1,
    late_systems_as_user: 1,
    system_as_user: 3,
    results_after_calls: 1,
    call_before_results: 2,
    merge_assistants: 1,
    label_results: 1,
    one_call_each: 2,
    write_calls: 6,
    write_results: 12,
    text_before_calls: 2,
    merge_users: 1,
    start_with_user: 1,
    alternate: 2,
    empty_reasoning: 1,
    arguments_as_text: 1,
    null_beside_calls: 1,
    content_as_parts: 2,
    write_images: 2,
}
