"""Parsing tool calls."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.text.chat.tools.cursor import Cursor, OpenStringError
from treadle.text.chat.tools.formats import NAME, CallFormat, Pairs, ToolCall
from treadle.text.chat.tools.schemas import Schema, branches_of, is_text, properties_of, values_of

Tools = Mapping[str, Schema]  # the parameters of each, by its name

_JSON_TYPES = {
    type(None): ["null"],
    bool: ["boolean"],
    int: ["integer", "number"],
    float: ["number"],
    list: ["array"],
    dict: ["object"],
}


class Parsed(NamedTuple):
    """The outcome of parsing."""

    calls: list[ToolCall]  # empty unless all of the block calls the given tools
    awaited: str = ""  # what would end the string that the block ends in


def parse_calls(block: str, format: CallFormat, tools: Tools) -> Parsed:
    """The calls in the text between an opener and its closer."""
    cursor, calls = Cursor(block), []
    try:
        cursor.expect(format.inside[0])
        while True:
            calls.append(_call(cursor, format, tools))
            has_ended = cursor.skip(format.inside[1])
            if cursor.is_at_end:
                return Parsed(calls if has_ended else [])
            cursor.skip(format.separator or ";")
    except OpenStringError as error:
        return Parsed([], error.end)
    except (ValueError, RecursionError):
        return Parsed([])


def _call(cursor: Cursor, format: CallFormat, tools: Tools) -> ToolCall:
    if format.head.startswith("{"):  # its keys may come in any order
        whole = cursor.value()
        if not isinstance(whole, dict):
            raise ValueError("a call is an object")
        name, arguments = whole.get("name"), whole.get("arguments", whole.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = Cursor(arguments).value()
    else:
        name = _named(cursor, format.head)
        pairs = format.pairs
        arguments = _pairs(cursor, format, pairs, tools.get(name, {})) if pairs else cursor.value()
        cursor.expect(format.tail)
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise ValueError("not a call of a known tool")
    json.dumps(arguments, ensure_ascii=False).encode()  # refuses half of a surrogate pair
    return ToolCall(name, arguments)


def _named(cursor: Cursor, head: str) -> str:
    before, _, after = head.partition(NAME)
    cursor.expect(before)
    name = cursor.name()
    if cursor.skip("[CALL_ID]"):  # some of Mistral's models make one up
        cursor.name()
    cursor.expect(after)
    return name


def _pairs(cursor: Cursor, format: CallFormat, pairs: Pairs, parameters: Schema) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    # Where a name with a space or a bracket ends, only the schema tells.
    odd_names = [name for name in properties_of(parameters) if not name.isidentifier()]
    odd_names.sort(key=len, reverse=True)
    while not (cursor.is_at_end or (format.tail and cursor.is_at(format.tail))):
        found = (name for name in odd_names if cursor.skip(pairs.head.replace(NAME, name)))
        name = next(found, "") or _named(cursor, pairs.head)
        if pairs.quote == "":
            text = cursor.until(pairs.tail.strip())
            if pairs.head.endswith("\n"):
                text = text.removeprefix("\n").removesuffix("\n")
            arguments[name] = _typed(text, branches_of(parameters, name))
        else:
            arguments[name] = cursor.value()
        cursor.skip(pairs.separator)
    return arguments


def _typed(text: str, branches: list[Schema]) -> Any:
    """With no quotes, only the schema tells the string 5 from the number."""
    with suppress(ValueError):
        cursor = Cursor(text)
        value = cursor.value()
        if cursor.is_at_end and not isinstance(value, str):
            kinds = _JSON_TYPES[type(value)]
            fits = any(each.get("type") in kinds or value in values_of(each) for each in branches)
            if fits or not any(map(is_text, branches)):
                return value
    return text
