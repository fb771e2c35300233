"""A Lark grammar whose sentences are calls of given tools."""

import json
import re
from collections.abc import Mapping
from time import thread_time

from treadle.errors import TreadleError
from treadle.sandbox.limits import LIMITS, check_cancelled
from treadle.text.chat.tools.formats import CallFormat, Pairs
from treadle.text.chat.tools.patterns import ID, INDEX, NAME
from treadle.text.chat.tools.schemas import (
    JSON_SPACING,
    JSON_TYPES,
    Schema,
    Tools,
    branches_of,
    is_text,
    properties_of,
    required_of,
    values_of,
)

_MAX_CHARACTERS = 1_000_000  # as for a grammar that a request sends
_MADE_UP = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}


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
    start = f"{rules.literal(format.opener)} {call} {rules.literal(format.closer)}"
    if otherwise is not None:
        start += f" | {rules.json(otherwise, is_lenient=False)}"
    return "\n".join([f"start: {start}", *rules.lines])


class _Rules:
    """The rules of a grammar. Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, special_tags: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._characters, self._deadline = 0, thread_time() + LIMITS.seconds
        self._words = _MADE_UP | {tag: f"<[{token}]>" for tag, token in special_tags.items()}
        longest_first = sorted(self._words, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def add(self, expression: str, attribute: str = "") -> str:
        # Each parameter repeats its tool's definitions, so a small schema can make a vast grammar.
        self._check_limits(len(expression))
        self.lines.append(f"{(name := f'r{len(self.lines)}')}{attribute}: {expression}")
        return name

    def literal(self, text: str) -> str:
        parts = filter(None, self._splitter.split(text))
        return " ".join(self._words.get(part) or _quoted(part) for part in parts) or '""'

    def json(self, schema: Schema, is_lenient: bool = True) -> str:
        """JSON under a schema. If lenient, keywords that no grammar can check are passed over."""
        options = {**JSON_SPACING, "lenient": is_lenient, "coerce_one_of": is_lenient}
        return self.add(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def call(self, format: CallFormat, name: str, parameters: Schema) -> str:
        arguments = self._pairs(format.pairs, parameters) if format.pairs else self.json(parameters)
        head, tail = (self.literal(each.replace(NAME, name)) for each in (format.head, format.tail))
        return f"{head} {arguments} {tail}"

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
            choices = (self._pair(pairs, name, each) for each in branches_of(parameters, name))
            onward = self.add(f"({' | '.join(choices)}) {later}")
            is_optional = name not in required
            first = self.add(onward + f" | {first}" * is_optional)
            later = self.add(
                f"{self.literal(pairs.separator)} {onward}" + f" | {later}" * is_optional
            )
        return first

    def _pair(self, pairs: Pairs, name: str, branch: Schema) -> str:
        values = values_of(branch)
        json_type = JSON_TYPES[type(values[0])][0] if values else branch.get("type")
        head, tail = pairs.around(name, json_type)
        if pairs.quote is None or not is_text(branch):
            return f"{self.literal(head)} {self.json(branch)} {self.literal(tail)}"
        end = pairs.quote + tail
        if values:
            text = f"{self.add(' | '.join(map(_quoted, values)))} {self.literal(end)}"
        else:
            text = self._text_until(end, branch.get("minLength"), branch.get("maxLength"))
        return f"{self.literal(head + pairs.quote)} {text}"

    def _text_until(self, end: str, shortest: object, longest: object) -> str:
        low, high = (n if type(n) is int else "" for n in (shortest, longest))
        text = f"/(?s:.){{{low or 0},{high}}}/"
        plain, *rest = self._splitter.split(end)
        if not rest:
            return self.add(f"{text} {_quoted(end)}", "[lazy]")
        # No text can be taken for a special token. What comes before that joins the text's lexeme.
        self.lines.append(f"{(name := f'T{len(self.lines)}')}: {text} {_quoted(plain)}")
        return f"{name} {self.literal(''.join(rest))}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
