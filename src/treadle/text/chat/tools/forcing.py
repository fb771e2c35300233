"""A Lark grammar whose sentences are calls of given tools."""

import json
import re
from collections.abc import Mapping
from time import thread_time

from treadle.errors import TreadleError
from treadle.sandbox.limits import LIMITS, check_cancelled
from treadle.text.chat.tools.formats import NAME, CallFormat, Pairs
from treadle.text.chat.tools.parsing import Tools
from treadle.text.chat.tools.schemas import (
    JSON_SPACING,
    Schema,
    branches_of,
    is_text,
    properties_of,
    required_of,
    values_of,
)

_MAX_CHARACTERS = 1_000_000  # as for a grammar that a request sends


def call_grammar(
    format: CallFormat,
    tools: Tools,
    special_tags: Mapping[str, int],
    *,
    is_parallel: bool,
    otherwise: Schema | None = None,
) -> str:
    """A grammar for calls. With a schema for `otherwise`, JSON that fits it may come instead."""
    rules = _Rules(special_tags)
    call = rules.add(" | ".join(rules.call(format, *tool) for tool in tools.items()))
    if is_parallel and format.separator is not None:
        call += f" ({rules.literal(format.separator)} {call})*"
    opener, closer = format.opener + format.inside[0], format.inside[1] + format.closer
    start = block = rules.add(f"{rules.literal(opener)} {call} {rules.literal(closer)}")
    if is_parallel and format.separator is None and format.gap is not None:
        start += f" ({rules.literal(format.gap)} {block})*"
    if otherwise is not None:
        start += f" | {rules.json(otherwise, is_lenient=False)}"
    return "\n".join([f"start: {start}", *rules.lines])


class _Rules:
    """The rules of a grammar. Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, special_tags: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._special = special_tags
        self._characters, self._deadline = 0, thread_time() + LIMITS.seconds
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special_tags)) or '(?!)'})")

    def add(self, expression: str, attribute: str = "") -> str:
        # Each parameter repeats its tool's definitions, so a small schema can make a vast grammar.
        self._check_limits(len(expression))
        self.lines.append(f"{(name := f'r{len(self.lines)}')}{attribute}: {expression}")
        return name

    def literal(self, text: str) -> str:
        parts = filter(None, self._splitter.split(text))
        ids = self._special
        return " ".join(f"<[{ids[p]}]>" if p in ids else _quoted(p) for p in parts) or '""'

    def json(self, schema: Schema, is_lenient: bool = True) -> str:
        """JSON under a schema. If lenient, keywords that no grammar can check are passed over."""
        options = {**JSON_SPACING, "lenient": is_lenient, "coerce_one_of": is_lenient}
        return self.add(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def call(self, format: CallFormat, name: str, parameters: Schema) -> str:
        arguments = self._pairs(format.pairs, parameters) if format.pairs else self.json(parameters)
        head = self.literal(format.head.replace(NAME, name))
        return f"{head} {arguments} {self.literal(format.tail)}"

    def _check_limits(self, characters: int) -> None:
        check_cancelled()
        self._characters += characters
        if self._characters > _MAX_CHARACTERS or thread_time() > self._deadline:
            raise TreadleError(
                f"a grammar for calls of these tools needs more than {_MAX_CHARACTERS} characters "
                f"or {LIMITS.seconds} s; simplify their schemas, or set tool_choice to auto"
            )

    def _pairs(self, pairs: Pairs, parameters: Schema) -> str:
        """In the schema's order. `first` has no separator before it, and `later` has one."""
        first = later = '""'
        required = required_of(parameters)
        for name in reversed(list(properties_of(parameters))):
            values = " | ".join(self._value(pairs, each) for each in branches_of(parameters, name))
            onward = self.add(f"{self.literal(pairs.head.replace(NAME, name))} ({values}) {later}")
            is_optional = name not in required
            first = self.add(onward + f" | {first}" * is_optional)
            later = self.add(
                f"{self.literal(pairs.separator)} {onward}" + f" | {later}" * is_optional
            )
        return first

    def _value(self, pairs: Pairs, branch: Schema) -> str:
        """With the tail of its pair."""
        if pairs.quote is None or not is_text(branch):
            return f"{self.json(branch)} {self.literal(pairs.tail)}"
        end = pairs.quote + pairs.tail
        if values := values_of(branch):
            text = f"{self.add(' | '.join(map(_quoted, values)))} {self.literal(end)}"
        else:
            text = self._text_until(end, branch.get("minLength"), branch.get("maxLength"))
        return f"{self.literal(pairs.quote)} {text}"

    def _text_until(self, end: str, shortest: object, longest: object) -> str:
        low, high = (n if type(n) is int else "" for n in (shortest, longest))
        text = f"/(?s:.){{{low or 0},{high}}}/"
        if self._splitter.match(end):  # no text can be taken for a special token
            return f"{text} {self.literal(end)}"
        return self.add(f"{text} {_quoted(end)}", "[lazy]")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
