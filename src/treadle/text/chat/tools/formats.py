"""How each family spells its tool calls. Parsing, writing and forcing all follow from this."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from treadle.text.chat.tools.cursor import GEMMA_QUOTE

NAME = "NAME"  # stands for the name of a function or a parameter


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
    """Arguments that are spelled one by one."""

    head: str
    tail: str = ""
    separator: str = ""
    # Around a string that is written as it is. Without it, strings are JSON like other values.
    quote: str | None = None

    def write(self, name: str, value: Any) -> str:
        is_raw = isinstance(value, str) and self.quote is not None
        text = f"{self.quote}{value}{self.quote}" if is_raw else _json(value)
        return self.head.replace(NAME, name) + text + self.tail


@dataclass(frozen=True)
class CallFormat:
    """One spelling of tool calls: an opener, the calls within `inside`, and any closer."""

    opener: str
    closer: str
    head: str  # of one call, before its arguments
    tail: str = ""
    pairs: Pairs | None = None  # without them, the arguments are a JSON object
    inside: tuple[str, str] = ("", "")
    separator: str | None = None  # without one, each call has a block of its own
    gap: str | None = ""  # between blocks; None if a reply has only one

    @cached_property
    def tags(self) -> frozenset[str]:
        """All that it spells which may be a special token."""
        parts = [self.opener, self.closer, self.head, self.tail]
        parts += filter(None, astuple(self.pairs)) if self.pairs else []
        parts += ["[CALL_ID]"] if "[ARGS]" in self.head else []
        return frozenset(re.findall(r"<[^<>]+>|\[[A-Z_]+\]", " ".join(parts)))

    def write(self, calls: Sequence[ToolCall]) -> str:
        texts = [self._write_call(*call) for call in calls]
        blocks = texts if self.separator is None else [self.separator.join(texts)]
        start, end = self.opener + self.inside[0], self.inside[1] + self.closer
        return (self.gap or "").join(start + block + end for block in blocks)

    def _write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        if pairs := self.pairs:
            text = pairs.separator.join(pairs.write(*each) for each in arguments.items())
        else:
            text = _json(arguments)
        return self.head.replace(NAME, name) + text + self.tail


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}tool {words}{bar}>".replace(" ", "▁")


_OBJECT = '{"name": "NAME", "arguments": '
_LINES, _LIST = ("\n", "\n"), ("[", "]")

HERMES = CallFormat("<tool_call>", "</tool_call>", _OBJECT, "}", inside=_LINES, gap="\n")
QWEN_XML = replace(
    HERMES,
    head="<function=NAME>\n",
    tail="</function>",
    pairs=Pairs("<parameter=NAME>\n", "\n</parameter>\n", quote=""),
)
GLM = CallFormat(
    "<tool_call>",
    "</tool_call>",
    "NAME\n",
    pairs=Pairs("<arg_key>NAME</arg_key>\n<arg_value>", "</arg_value>\n", quote=""),
    gap="\n",
)
GLM_ONE_LINE = replace(
    GLM,
    head=NAME,
    pairs=Pairs("<arg_key>NAME</arg_key><arg_value>", "</arg_value>", quote=""),
    gap="",
)
GEMMA = CallFormat(
    "<|tool_call>", "<tool_call|>", "call:NAME{", "}", Pairs("NAME:", "", ",", GEMMA_QUOTE)
)
LFM = CallFormat(
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "NAME(",
    ")",
    Pairs("NAME=", separator=", "),
    inside=_LIST,
    separator=", ",
)
LLAMA = CallFormat("", "", '{"name": "NAME", "parameters": ', "}", gap=None)
MISTRAL = CallFormat("[TOOL_CALLS]", "", "NAME[ARGS]", separator="[TOOL_CALLS]")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "", _OBJECT, "}", inside=_LIST, separator=", ")
NEMOTRON = replace(MISTRAL_LIST, opener="<TOOLCALL>", closer="</TOOLCALL>")
DEEPSEEK = CallFormat(
    _deepseek("calls begin"),
    _deepseek("calls end"),
    _deepseek("call begin") + NAME + _deepseek("sep"),
    _deepseek("call end"),
    separator="",
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    head=f"{_deepseek('call begin')}function{_deepseek('sep')}NAME\n```json\n",
    tail="\n```" + DEEPSEEK.tail,
    separator="\n",
)
HARMONY = CallFormat(
    "<|channel|>commentary to=functions.", "", "NAME <|constrain|>json<|message|>", gap=None
)

# The first whose signs are all in a chat template is that model's.
_SIGNS = (
    (HARMONY, ["<|channel|>", "<|message|>"]),
    (GEMMA, [GEMMA.opener]),
    (QWEN_XML, ["<function=", "<parameter="]),
    (GLM_ONE_LINE, ["</arg_key><arg_value>"]),
    (GLM, ["<arg_key>"]),
    (MISTRAL, ["[ARGS]"]),
    (MISTRAL_LIST, [MISTRAL_LIST.opener]),
    (NEMOTRON, [NEMOTRON.opener]),
    (DEEPSEEK_FENCED, [DEEPSEEK.opener, "```json"]),
    (DEEPSEEK, [DEEPSEEK.opener]),
    (LFM, [LFM.opener]),
    (HERMES, [HERMES.opener]),
    (LFM, ["List of tools: "]),
    (LLAMA, ["<|start_header_id|>", '"parameters": ']),
)


def format_of(template: str) -> CallFormat:
    """The format that a template shows. A model with none is asked for the commonest."""
    return next((each for each, signs in _SIGNS if all(s in template for s in signs)), HERMES)
