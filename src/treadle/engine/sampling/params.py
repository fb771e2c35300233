"""The sampling parameters. Each field is also a command-line flag and a field of HTTP requests.

To add a sampler, declare its field here. One that changes logits is a `LogitsProcessor`, which
`GenerationFactory._processors` yields. One that filters probabilities goes in `sampler.py`.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal

from treadle.backends.base import MAX_ALTERNATIVES
from treadle.engine.sampling.dry import LONGEST_MATCH
from treadle.errors import TreadleError
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer
from treadle.util.checks import as_strings, check_flag, check_number, check_text, check_whole, plain

# What a field holds. The command line and the server each have a table of how they read these.
ValueKind = Literal[
    "number", "whole", "switch", "strings", "ids", "bias", "text", "grammar", "schema"
]

_TUNABLE = ("temperature", "top_k", "top_p", "min_p")
_CONSTRAINTS = ("json_schema", "regex", "grammar")
_MAX_CHARACTERS = 1_000_000  # in one field


def _field(kind: ValueKind, help: str, check: Callable[[str, Any], Any], default: Any) -> Any:
    """`check` refuses a bad value. It may return a good one in its standard form."""
    return field(default=default, metadata={"kind": kind, "help": help, "check": check})


def _number(help: str, low: float, high: float = math.inf, default: float | None = None) -> Any:
    return _field("number", help, partial(check_number, low=low, high=high), default)


def _whole(help: str, low: float, high: float = math.inf, default: int | None = None) -> Any:
    return _field("whole", help, partial(check_whole, low=low, high=high), default)


def _switch(help: str) -> Any:
    return _field("switch", help, check_flag, False)


def _strings(help: str, default: Sequence[str] = ()) -> Any:
    return _field("strings", help, partial(as_strings, longest=_MAX_CHARACTERS), default)


def _text(help: str, kind: ValueKind = "text") -> Any:
    return _field(kind, help, partial(check_text, longest=_MAX_CHARACTERS), None)


def _ids(help: str) -> Any:
    return _field("ids", help, _checked_ids, ())


def _checked_ids(name: str, ids: Any) -> tuple[int, ...]:
    if isinstance(ids, str) or not isinstance(ids, Collection) or None in ids:
        raise TreadleError(f"{name} is {ids!r:.60}; use a list of token ids")
    for token in ids:
        check_whole(f"a token id in {name}", token, 0)
    return tuple(map(int, ids))


def _checked_bias(name: str, bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping) or None in bias or None in bias.values():
        raise TreadleError(f"{name} is {bias!r:.60}; use a dict from token ids to numbers")
    for token, amount in bias.items():
        check_whole(f"a token id in {name}", token, 0)
        if amount != -math.inf:
            check_number(f"{name}[{token}]", amount, -1e12, 1e12)
    return dict(bias)


def _schema_text(name: str, schema: object) -> str:
    if not isinstance(schema, str | Mapping):
        raise TreadleError(f"{name} is {schema!r:.60}; use a dict, or its JSON text")
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise TreadleError(
            f"{name} is not JSON data ({error}); use only dicts, lists, strings and numbers"
        ) from error
    check_text(name, text, _MAX_CHARACTERS)
    return text


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen, and when to stop. docs/sampling.md explains each field.

    The first five come from the model where they are None. The others are off by default.
    """

    temperature: float | None = _number("0 is greedy (default: the model's)", 0)
    top_k: int | None = _whole("keep the N likeliest tokens", 0)
    top_p: float | None = _number("keep the likeliest that add up to X", 0, 1)
    min_p: float | None = _number("keep those above X times the likeliest", 0, 1)
    repetition_penalty: float | None = _number("scale tokens seen before; 1 is off", 0.01, 100)
    presence_penalty: float = _number("subtract this from each token in the reply", -100, 100, 0)
    frequency_penalty: float = _number("subtract this for each time that it is there", -100, 100, 0)
    penalty_range: int | None = _whole("those three see only the last N tokens", 1)
    dry_multiplier: float = _number("subtract this from a token that extends a repeat", 0, 100, 0)
    dry_base: float = _number("times this for each further token of the repeat", 1, 100, 1.75)
    dry_allowed_length: int = _whole("the longest repeat that is free", 1, LONGEST_MATCH, 2)
    dry_sequence_breakers: str | Sequence[str] = _strings("ends a repeat", ("\n", ":", '"', "*"))
    dry_range: int | None = _whole("seek repeats only in the last N tokens", 1)
    logit_bias: Mapping[int, float] | None = _field("bias", "add X to a logit", _checked_bias, None)
    allowed_token_ids: Sequence[int] = _ids("choose only among these tokens")
    typical_p: float = _number("keep the most typical that add up to X", 0, 1, 1)
    xtc_probability: float = _number("how often to drop the top choices but the last", 0, 1, 0)
    xtc_threshold: float = _number("how likely a top choice is", 0.001, 1, 0.1)
    temperature_last: bool = _switch("apply the temperature after the filters, as rwkv.cpp does")
    seed: int | None = _whole("the same seed gives the same text", -math.inf)
    stop: str | Sequence[str] = _strings("end here")
    stop_token_ids: Sequence[int] = _ids("end at this token")
    include_stop: bool = _switch("keep the stop string in the text")
    ignore_eos: bool = _switch("go on past the model's end tokens")
    min_tokens: int = _whole("allow no end token before this many", 0, default=0)
    banned_strings: str | Sequence[str] = _strings("never write this")
    token_healing: bool = _switch("let the reply complete the prompt's last token")
    json_schema: str | Mapping[str, Any] | None = _field(
        "schema", "answer to this schema", _schema_text, None
    )
    regex: str | None = _text("answer with a match of this")
    grammar: str | None = _text("answer in this Lark or GBNF grammar", "grammar")
    reasoning_budget: int | None = _whole("end the reasoning after N tokens", 0)
    logprobs: int | None = _whole("give log-probabilities and N alternatives", 0, MAX_ALTERNATIVES)

    def __post_init__(self) -> None:
        for each in fields(Sampling):
            value = getattr(self, each.name)
            if value is None:  # the default, as in a request or on a command line
                self._set(each.name, each.default)
            elif value is not each.default:
                standard = each.metadata["check"](each.name, value := plain(value))
                self._set(each.name, value if standard is None else standard)
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise TreadleError(f"{' and '.join(given)} are set together; keep one of them")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    @property
    def constraint(self) -> tuple[str, str] | None:
        """The name and text of the field that constrains the reply."""
        given = ((name, getattr(self, name)) for name in _CONSTRAINTS)
        return next(((name, text) for name, text in given if text is not None), None)

    def text_stream(self, tokenizer: Tokenizer, prompt: list[int], healing: bool) -> TextStream:
        """The reply's detokenizer. Chats and infilling have their own."""
        return TextStream(tokenizer, prompt, self.stop, healing, self.include_stop)

    def completed(self, generation_config: Mapping[str, Any], choices: int = 1) -> "Sampling":
        """A copy with the model's defaults. Unless either side asks for chance, it is greedy."""
        theirs = {k: v for k in _TUNABLE if (v := generation_config.get(k)) is not None}
        ours = {k: v for k in _TUNABLE if (v := getattr(self, k)) is not None}
        asked = ours or self.seed is not None or choices > 1
        asked = asked or self.typical_p < 1 or self.xtc_probability > 0
        settings: dict[str, Any] = {"temperature": 0}
        if asked or generation_config.get("do_sample", bool(theirs)):
            if theirs.get("top_k") == -1:  # another spelling of "off"
                del theirs["top_k"]
            settings = {"temperature": 1.0} | theirs | ours
        if self.repetition_penalty is None:
            settings["repetition_penalty"] = generation_config.get("repetition_penalty")
        try:
            valid = Sampling(**settings)
        except TreadleError as error:
            raise TreadleError(f"in the model's generation config, {error}") from error
        completed = copy(self)  # so that the prompts of a batch share its lists and its bias
        for name in settings:
            completed._set(name, getattr(valid, name))
        return completed


def checked(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TreadleError(f"sampling is {sampling!r:.60}; use a treadle.Sampling")
    return sampling or Sampling()
