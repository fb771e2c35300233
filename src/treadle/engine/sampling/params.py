"""What users ask of sampling, and the draws that follow from it."""

import json
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from treadle.engine.sampling.dry import LONGEST_MATCH
from treadle.errors import TreadleError
from treadle.util.checks import as_strings, check_flag, check_number, check_text, check_whole, plain

_TUNABLE = ("temperature", "top_k", "top_p", "min_p")
_CONSTRAINTS = ("json_schema", "regex", "grammar")
_MAX_CHARACTERS = 1_000_000  # in one field
_MAX_ALTERNATIVES = 100


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen, and when to stop. docs/sampling.md explains each field.

    The first five come from the model where they are None. The other stages are off by default.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    dry_multiplier: float = 0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: str | Sequence[str] = ("\n", ":", '"', "*")
    logit_bias: Mapping[int, float] | None = None
    typical_p: float = 1
    xtc_probability: float = 0
    xtc_threshold: float = 0.1
    temperature_last: bool = False
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    banned_strings: str | Sequence[str] = ()
    token_healing: bool = False
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            # None is the default, as in a request or on a command line.
            self._set(name, getattr(Sampling, name) if value is None else plain(value))
        self._check_numbers()
        for name in ("temperature_last", "ignore_eos", "token_healing"):
            check_flag(name, getattr(self, name))
        for name in ("stop", "banned_strings", "dry_sequence_breakers"):
            self._set(name, as_strings(name, getattr(self, name), _MAX_CHARACTERS))
        self._set("logit_bias", _checked_bias(self.logit_bias))
        self._set("json_schema", _as_json(self.json_schema))
        for name in _CONSTRAINTS:
            check_text(name, getattr(self, name), _MAX_CHARACTERS)
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise TreadleError(f"{' and '.join(given)} are set together; keep one of them")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_numbers(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0)
        for name in ("top_p", "min_p", "typical_p", "xtc_probability"):
            check_number(name, getattr(self, name), 0, 1)
        check_number("xtc_threshold", self.xtc_threshold, 0.001, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        check_number("dry_multiplier", self.dry_multiplier, 0, 100)
        check_number("dry_base", self.dry_base, 1, 100)
        check_whole("dry_allowed_length", self.dry_allowed_length, 1, LONGEST_MATCH)
        check_whole("seed", self.seed)
        check_whole("min_tokens", self.min_tokens, 0)
        check_whole("logprobs", self.logprobs, 0, _MAX_ALTERNATIVES)

    @property
    def constraint(self) -> tuple[str, str] | None:
        """The name and text of the field that constrains the reply."""
        given = ((name, getattr(self, name)) for name in _CONSTRAINTS)
        return next(((name, text) for name, text in given if text is not None), None)

    def for_chat(self, stops: Sequence[str]) -> "Sampling":
        """With a template's stops. A prompt that ends where a turn begins has no token to heal."""
        return replace(self, stop=(*self.stop, *stops), token_healing=False)

    def completed(self, generation_config: Mapping[str, Any], choices: int = 1) -> "Sampling":
        """With the model's defaults. Unless either side asks for chance, that is greedy."""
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


def _checked_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping) or None in bias or None in bias.values():
        raise TreadleError(f"logit_bias is {bias!r:.60}; use a dict from token ids to numbers")
    for token, amount in bias.items():
        check_whole("a token id in logit_bias", token, 0)
        if amount != -math.inf:
            check_number(f"logit_bias[{token}]", amount, -1e12, 1e12)
    return dict(bias)


def _as_json(schema: object) -> str | None:
    if isinstance(schema, str | None):
        return schema
    if not isinstance(schema, Mapping):
        raise TreadleError(f"json_schema is {schema!r:.60}; use a dict, or its JSON text")
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise TreadleError(
            f"json_schema is not JSON data ({error}); use only dicts, lists, strings and numbers"
        ) from error


def checked(sampling: object) -> Sampling:
    if not isinstance(sampling, Sampling | None):
        raise TreadleError(f"sampling is {sampling!r:.60}; use a treadle.Sampling")
    return sampling or Sampling()
