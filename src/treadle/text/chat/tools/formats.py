"""How a model spells its tool calls. Parsing, writing and forcing all follow from this."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from treadle.text.chat.tools.patterns import ID, INDEX, KIND, NAME, tags_in
from treadle.text.chat.tools.schemas import JSON_TYPES

CDATA = "<![CDATA[", "]]>"
MISTRAL_ID = f"[CALL_ID]{ID}"  # which some of its models write though their template does not


class ToolCall(NamedTuple):
    """A function's name, and its parsed arguments."""

    name: str
    arguments: Mapping[str, Any]


class CallDelta(NamedTuple):
    """More of a call that is being written. One call ends before the next begins.

    The `arguments` of a call that ends as "done" join to a JSON object. Those of one that ends as
    "broken" never do, as they lack at least the last brace.
    """

    number: int  # of the call within its reply, from 0; broken ones count
    name: str
    arguments: str
    status: Literal["open", "done", "broken"] = "open"


@dataclass(frozen=True)
class Pairs:
    """Arguments that are spelled one by one: a head, the value and a tail."""

    head: str
    tail: str = ""
    separator: str = ""
    # Around a string that is written as it is; "" if it is bare. With None, strings are escaped.
    quote: str | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)  # the head's word for each JSON type
    has_cdata: bool = False  # a bare string may be in a CDATA section
    is_nested: bool = False  # objects and arrays are pairs too, those of an array named "item"

    def around(self, name: str, json_type: object) -> tuple[str, str]:
        """The head and tail for a parameter."""
        kind = self.kinds.get(str(json_type), self.kinds.get("object", ""))
        return self.head.replace(KIND, kind).replace(NAME, name), self.tail.replace(NAME, name)

    def write(self, name: str, value: Any) -> str:
        is_raw = isinstance(value, str) and self.quote is not None
        head, tail = self.around(name, JSON_TYPES[type(value)][0])
        return head + (f"{self.quote}{value}{self.quote}" if is_raw else to_json(value)) + tail


class Envelope(NamedTuple):
    """A JSON object that holds a call's name and arguments, in any order."""

    before: str  # the rest of the call's head
    after: str  # and of its tail
    name_keys: frozenset[str]
    argument_keys: frozenset[str]
    other_keys: frozenset[str]


@dataclass(frozen=True)
class CallFormat:
    """One spelling of tool calls: an opener, calls with separators between them, and a closer.

    A call is a head, the arguments and a tail. All are patterns, and any may be empty.
    """

    head: str
    tail: str = ""
    pairs: Pairs | None = None  # without them, the arguments are a JSON object
    opener: str = ""
    closer: str = ""
    separator: str | None = ""  # None if a reply has only one call

    @cached_property
    def markup(self) -> str:
        """All that it spells, in which to look for special tokens."""
        parts = [self.opener, self.head, self.tail, self.separator, self.closer]
        if pairs := self.pairs:
            parts += [pairs.head, pairs.tail, pairs.separator, pairs.quote]
        parts += [MISTRAL_ID] if "[ARGS]" in self.head else []
        return "\n".join(filter(None, parts))

    @cached_property
    def tags(self) -> frozenset[str]:
        return tags_in(self.markup)

    @cached_property
    def envelope(self) -> Envelope | None:
        before, brace, inside = self.head.partition("{")
        text = f"{brace}{inside}null{self.tail}".replace(INDEX, "0").replace("'", '"')
        try:
            whole, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            return None
        if not brace or NAME not in whole.values() or None not in whole.values():
            return None

        def keys(value: str | None, *usual: str) -> frozenset[str]:
            return frozenset([*usual, *(key for key in whole if whole[key] == value)])

        names, arguments = keys(NAME, "name"), keys(None, "arguments", "parameters")
        return Envelope(before, text[end:], names, arguments, frozenset(["id", "type", *whole]))

    def before(self, end_tokens: Iterable[str]) -> "CallFormat":
        """The same without a last tag that ends the reply, which a grammar leaves to the engine."""
        tail, closer = self.tail, self.closer
        for token in end_tokens:
            tail, closer = tail if closer else tail.removesuffix(token), closer.removesuffix(token)
        return replace(self, tail=tail if self.separator is None else self.tail, closer=closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        texts = [self._write_call(index, *call) for index, call in enumerate(calls)]
        if self.separator is None:
            return "".join(self.opener + text + self.closer for text in texts)
        return self.opener + self.separator.join(texts) + self.closer

    def _write_call(self, index: int, name: str, arguments: Mapping[str, Any]) -> str:
        def filled(pattern: str) -> str:
            numbered = pattern.replace(ID, f"call{index:05}").replace(INDEX, str(index))
            return numbered.replace(NAME, name)

        if pairs := self.pairs:
            text = pairs.separator.join(pairs.write(*each) for each in arguments.items())
        else:
            text = to_json(arguments)
        return filled(self.head) + text + filled(self.tail)


to_json = json.JSONEncoder(ensure_ascii=False).encode


# Formats are derived from the calls that a template renders. The rest of this file is for the
# templates that render none, or no arguments, and only name their tags.


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}tool {words}{bar}>".replace(" ", "▁")


def _deepseek_calls(head: str, tail: str, separator: str) -> CallFormat:
    head, tail = _deepseek("call begin") + head, tail + _deepseek("call end")
    return CallFormat(head, tail, None, _deepseek("calls begin"), _deepseek("calls end"), separator)


def _tool_call(head: str, tail: str, pairs: Pairs | None, separator: str = "\n") -> CallFormat:
    return CallFormat(f"<tool_call>{head}", f"{tail}</tool_call>", pairs, separator=separator)


def _glm(gap: str) -> CallFormat:
    pairs = Pairs(f"<arg_key>{NAME}</arg_key>{gap}<arg_value>", f"</arg_value>{gap}", quote="")
    return _tool_call(NAME + gap, "", pairs, gap)


def _json_list(opener: str, closer: str = "") -> CallFormat:
    return CallFormat(_OBJECT, "}", None, f"{opener}[", f"]{closer}", ", ")


_OBJECT = f'{{"name": "{NAME}", "arguments": '

HERMES = _tool_call(f"\n{_OBJECT}", "}\n", None)
QWEN_XML = _tool_call(
    f"\n<function={NAME}>\n",
    "</function>\n",
    Pairs(f"<parameter={NAME}>\n", "\n</parameter>\n", quote=""),
)
# Each message of gpt-oss has a header, which a splitter of its own reads.
HARMONY = CallFormat(
    f"{NAME} <|constrain|>json<|message|>",
    opener="<|channel|>commentary to=functions.",
    separator=None,
)
_GEMMA = CallFormat(
    f"<|tool_call>call:{NAME}{{", "}<tool_call|>", Pairs(f"{NAME}:", "", ",", '<|"|>')
)
_LFM = CallFormat(
    f"{NAME}(", ")", Pairs(f"{NAME}=", "", ", "), "<|tool_call_start|>[", "]<|tool_call_end|>", ", "
)
_KIMI = CallFormat(
    f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    opener="<|tool_calls_section_begin|>",
    closer="<|tool_calls_section_end|>",
)
_LLAMA = CallFormat(f'{{"name": "{NAME}", "parameters": ', "}", separator=None)
_FENCED = f"function{_deepseek('sep')}{NAME}\n```json\n"

_SIGNS = (
    (HARMONY, ["<|channel|>", "<|message|>"]),
    (_GEMMA, ["<|tool_call>"]),
    (QWEN_XML, ["<function=", "<parameter="]),
    (_glm(""), ["</arg_key><arg_value>"]),
    (_glm("\n"), ["<arg_key>"]),
    (CallFormat(f"[TOOL_CALLS]{NAME}[ARGS]"), ["[ARGS]"]),
    (_json_list("[TOOL_CALLS]"), ["[TOOL_CALLS]"]),
    (_json_list("<TOOLCALL>", "</TOOLCALL>"), ["<TOOLCALL>"]),
    (_json_list("<|tool_call|>"), ["<|tool_call|>", "JSON list"]),
    (_deepseek_calls(_FENCED, "\n```", "\n"), [_deepseek("calls begin"), "```json"]),
    (_deepseek_calls(NAME + _deepseek("sep"), "", ""), [_deepseek("calls begin")]),
    (_KIMI, ["<|tool_call_argument_begin|>"]),
    (_LFM, ["<|tool_call_start|>"]),
    (HERMES, ["<tool_call>"]),
    (_LFM, ["List of tools: "]),
    (_LLAMA, ["<|start_header_id|>", '"parameters": ']),
)


def format_named_in(template: str) -> CallFormat | None:
    """The first known format whose signs are all in a template's source."""
    return next((each for each, signs in _SIGNS if all(s in template for s in signs)), None)
