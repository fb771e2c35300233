"""The service that renders chat templates, in the Jinja dialect that they are written in."""

import json
import pickle
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

# A template may write this many characters, and so many more for each byte of its input.
_OWN_CHARACTERS, _GROWTH = 1_000_000, 8


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it per instance)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _OwnList(list[Any]):
    """A list that a template keeps in a namespace, and may change, as Kimi K2's do."""


class _Environment(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own or super().is_safe_attribute(obj, attr, value)


def _namespace(*mappings: Any, **values: Any) -> Namespace:
    own = {key: _OwnList(value) for key, value in values.items() if type(value) is list}
    return Namespace(*mappings, **values | own)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model saw in training.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = _Environment(
        extensions=[loopcontrols, _GenerationTag], lstrip_blocks=True, trim_blocks=True
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        namespace=_namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment.from_string(source)


class TemplateRenderer:
    """Renders the template that it last compiled."""

    def __init__(self, ask_parent: object) -> None:
        """A template has nothing to ask."""

    def compile(self, source: str) -> None:
        self._template = _compiled(source)

    def render(self, context: bytes) -> str:
        """The text is bounded too, as the parent has to tokenize it."""
        text = self._template.render(pickle.loads(context))
        if len(text) > (longest := _OWN_CHARACTERS + _GROWTH * len(context)):
            raise ValueError(f"it wrote {len(text)} characters, where the limit is {longest}")
        return text
