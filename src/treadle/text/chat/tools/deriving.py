"""Deriving a format of calls from the text that a template renders for known calls.

Two calls with the same arguments show what a call has of its own, and what surrounds them all.
Several arguments show the same for an argument.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from treadle.text.chat.tools.cursor import QUOTES
from treadle.text.chat.tools.formats import CDATA, CallFormat, Pairs, ToolCall
from treadle.text.chat.tools.patterns import ID, INDEX, KIND, NAME, is_tag, split

# Keys are in alphabetical order, as some templates sort them.
_ARGUMENTS = {"zqa": 7301, "zqb": 7302, "zqc": "zqtext", "zqd": 7304}
PROBES = [ToolCall("zqfirst", _ARGUMENTS), ToolCall("zqsecond", _ARGUMENTS)]
PROBE_IDS = ["zqid00001", "zqid00002"]  # as long as Mistral wants them
# Calls that a derived format has to read back.
CHECKS = [
    ToolCall("zqfirst", {"zqc": "a <b> & é\nc", "zqe": {"zqf": ["x", 2]}, "zqg": True}),
    ToolCall("zqsecond", {}),
]
_OTHER_TYPES = {"array": [1], "boolean": True, "null": None, "number": 0.5, "object": {"zqf": 1}}
_OBJECT = re.compile(r"""("?)\{\s*\\?["']zqa\\?["']\s*:.*?7304\s*\}\1""", re.DOTALL)
_PAIRS = re.compile(
    r"zqa(?>(?P<number>.*?)7301)(?>(?P<between>.*?)zqb)(?P=number)7302"
    r"(?>(?P<text>.*?)zqtext).*?7304",
    re.DOTALL,
)


def common_start(*texts: str) -> str:
    """The longest start of them all that cuts no tag or word in two."""
    return "".join(_shared(split(text) for text in texts))


def common_end(*texts: str) -> str:
    return "".join(reversed(_shared(split(text)[::-1] for text in texts)))


def _shared(lists: Iterable[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def derive_calls(
    text: str, ending: str, render: Callable[[list[ToolCall]], str]
) -> CallFormat | None:
    """The format of a reply that makes the `PROBES`, or the first of them, if it can be told.

    `ending` follows an answer. `render` gives the reply that makes other calls.
    """
    for name, identifier in zip((call.name for call in PROBES), PROBE_IDS, strict=True):
        text = text.replace(name, NAME).replace(identifier, ID)
    pairs = None
    if _OBJECT.search(text):
        around = _OBJECT.split(text)[::2]
    elif found := _pairs_in(text):
        pairs, around = _completed(found[0], render), found[1]
    else:
        return None
    if len(around) == 2:
        head, tail = around[0], _without(ending, around[1])
        format = CallFormat(head.lstrip(), tail.rstrip(), pairs, separator=None)
    elif len(around) == 3:
        format = _parallel(_numbered(around), ending, pairs)
    else:
        return None
    return format if NAME in format.head + format.tail else None


def _parallel(around: list[str], ending: str, pairs: Pairs | None) -> CallFormat:
    before, between, after = around
    tail = common_start(between, after)
    head = common_end(before, between.removeprefix(tail))
    opener = before.removesuffix(head).lstrip()
    separator = between.removeprefix(tail).removesuffix(head)
    closer = _without(ending, after.removeprefix(tail)).rstrip()
    if not opener:  # whitespace at either end is then between calls
        separator = tail[len(tail.rstrip()) :] + separator + head[: -len(head.lstrip()) or None]
        # And a tag after the last call ends the turn.
        head, tail, closer = head.lstrip(), tail.rstrip(), ""
    return CallFormat(head, tail, pairs, opener, closer, separator)


def _without(ending: str, text: str) -> str:
    """The text before the end of the turn."""
    text = text.removesuffix(common_end(text, ending))
    last_tags = [atom for atom in split(ending) if is_tag(atom)][-1:]
    return text.partition(last_tags[0])[0] if last_tags else text


def _numbered(around: list[str]) -> list[str]:
    """The same with a placeholder for each number that counts the calls."""
    atoms = [split(text) for text in around]
    numbers = [atom for each in atoms for atom in each if atom in ("0", "1", "2")]
    if numbers not in (["0", "1"], ["1", "2"]):
        return around
    return ["".join(INDEX if atom in numbers else atom for atom in each) for each in atoms]


def _pairs_in(text: str) -> tuple[Pairs, list[str]] | None:
    """How arguments are spelled one by one, and the text around those of each call."""
    if not (matches := list(_PAIRS.finditer(text))):
        return None
    first, last = matches[0], matches[-1]
    between = first["between"].replace("zqa", NAME)
    tail = common_start(between, text[last.end() :].replace("zqd", NAME))
    lead = common_end(text[: first.start()], between.removeprefix(tail))
    separator = between.removeprefix(tail).removesuffix(lead)
    pairs = Pairs(lead + NAME + first["number"], tail, separator)
    string_head = first["text"].replace("zqb", NAME).replace("zqc", NAME)
    if not (spelled := _with_strings(pairs, string_head.removeprefix(tail + separator))):
        return None
    starts = [0, *(match.end() + len(tail.replace(NAME, "zqd")) for match in matches)]
    ends = [*(match.start() - len(lead) for match in matches), len(text)]
    return spelled, [text[start:end] for start, end in zip(starts, ends, strict=True)]


def _with_strings(pairs: Pairs, string_head: str) -> Pairs | None:
    """What comes before a string but not before a number is a quote, or a word for its type."""
    if string_head.startswith(pairs.head):
        quote = string_head.removeprefix(pairs.head)
        if quote in QUOTES:
            return pairs
        pairs = replace(pairs, quote="" if quote == CDATA[0] else quote)
    else:
        start, end = common_start(pairs.head, string_head), common_end(pairs.head, string_head)
        integer, string = (h[len(start) : len(h) - len(end)] for h in (pairs.head, string_head))
        if not (integer.isidentifier() and string.isidentifier()):
            return None
        kinds = {"integer": integer, "string": string}
        pairs = replace(pairs, head=start + KIND + end, quote="", kinds=kinds)
    return pairs if pairs.quote or pairs.tail.strip() else None  # else nothing ends a string


def _completed(pairs: Pairs, render: Callable[[list[ToolCall]], str]) -> Pairs:
    """The same with what bare values of other types show."""
    if pairs.quote != "":
        return pairs
    arguments: Mapping[str, Any] = {"zqc": "<&\n", **_OTHER_TYPES}
    text, kinds = render([ToolCall(PROBES[0].name, arguments)]), dict(pairs.kinds)

    def find(name: str) -> re.Match[str] | None:
        return re.search(re.escape(pairs.head.replace(NAME, name)).replace(KIND, r"(\w+)"), text)

    if kinds:
        kinds |= {name: match[1] for name in _OTHER_TYPES if (match := find(name))}
    return replace(pairs, kinds=kinds, has_cdata=CDATA[0] in text, is_nested=bool(find("zqf")))
