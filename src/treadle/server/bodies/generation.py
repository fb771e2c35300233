"""The fields that all generating requests share."""

import json
import math
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    WrapValidator,
    create_model,
    model_validator,
)

from treadle.engine.sampling.params import Sampling, ValueKind
from treadle.server.bodies.base import Body, Items, JsonSchema, also
from treadle.server.bodies.dialects import DialectBody
from treadle.server.bodies.sampler_order import NO_PENALTIES, in_sampler_order, sampler_names
from treadle.server.errors import ApiError, unsupported

MAX_CHOICES = 128
MAX_ALTERNATIVES = 20

_ANY_OBJECT = {"type": "object"}

TokenId = Annotated[int, Field(strict=False)]  # JSON has only strings for keys
# llama.cpp's clients forbid a token with false.
_Bias = Annotated[float, WrapValidator(lambda x, check: -math.inf if x is False else check(x))]


class NamedSchema(Body):
    definition: JsonSchema = also("schema", default=_ANY_OBJECT)


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: JsonSchema | None = also("schema")  # llama.cpp's place for it

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.bare_schema and not self.json_schema and self.type != "text":
            return self.bare_schema
        if self.type != "json_schema":
            return _ANY_OBJECT if self.type == "json_object" else None
        if not self.json_schema:
            raise ApiError(400, "response_format has no json_schema", param="response_format")
        return self.json_schema.definition


class StreamOptions(Body):
    include_usage: bool = False


_TYPES: dict[ValueKind, Any] = {
    "number": float,
    "whole": int,
    "switch": bool,
    "strings": str | Items[str],
    "ids": str | Items[int],
    "bias": Annotated[dict[TokenId, _Bias], Field(fail_fast=True)],
    "text": str,
    "grammar": str,
    "schema": JsonSchema,
}
_ALIASES = {
    "typical_p": "typical",
    "repetition_penalty": "rep_pen repeat_penalty",
    "penalty_range": "repetition_range repetition_penalty_range rep_pen_range",
    "dry_range": "dry_penalty_last_n",
    "allowed_token_ids": "allowed_tokens",
    "stop": "stop_sequence stop_sequences",
    "include_stop": "include_stop_str_in_output",
    "ignore_eos": "ban_eos_token",
    "min_tokens": "min_length",
    "banned_strings": "bad_words",
    "reasoning_budget": "thinking_token_budget reasoning_budget_tokens thinking_budget_tokens "
    "thinking_budget",
}
# The values with which other servers' clients ask for a field's default.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "seed": (-1, 2**32 - 1),
    "reasoning_budget": (-1,),
    "penalty_range": (-1, 0),
    "dry_range": (-1, 0),
    "dry_base": (0,),
    "dry_allowed_length": (0,),
    "json_schema": ({},),
    "regex": ("",),
    "grammar": ("",),
}
# Those of `Sampling`, which checks their ranges. Each endpoint has its own form of logprobs.
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (_TYPES[field.metadata["kind"]] | None, also(name, *_ALIASES.get(name, "").split()))
    for field in fields(Sampling)
    if (name := field.name) != "logprobs"
}
_SamplingBody = create_model("SamplingBody", __base__=DialectBody, **_SAMPLING_FIELDS)

# llama.cpp and Ollama take -1 for no limit, and -2 for as many as fit.
TokenLimit = Annotated[int | None, AfterValidator(lambda n: None if n in (-1, -2) else n)]
LIMIT_NAMES = "n_predict", "num_predict", "max_completion_tokens", "max_tokens", "max_length"


class GenerationBody(_SamplingBody):  # type: ignore[misc, valid-type]
    """The sampling parameters, and how the response is sent."""

    HAS_INFILL_SAMPLER: ClassVar[bool] = False

    model: str | None = None
    max_tokens: TokenLimit = also(*LIMIT_NAMES)
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    banned_tokens: str | Items[int] = also("banned_tokens", "custom_token_bans", default="")
    repeat_last_n: int | None = None  # `penalty_range`, but 0 turns the penalties off
    samplers: str | Items[str] = ""

    @model_validator(mode="after")
    def _has_one_schema(self) -> Self:
        schema = self.response_format.definition
        # Any schema is also a `json_object`.
        if self.json_schema and schema not in (None, self.json_schema, _ANY_OBJECT):
            raise unsupported("response_format together with another schema", "keep one of them")
        return self

    @model_validator(mode="after")
    def _has_one_range(self) -> Self:
        """Some clients send every server's name for it, and a 0 in the others means all tokens."""
        if self.penalty_range is not None:
            self.repeat_last_n = None
        return self

    def sampling(self, logprobs: int | None) -> Sampling:
        settings = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.repeat_last_n == 0:
            settings |= NO_PENALTIES
        settings["penalty_range"] = self.repeat_last_n or self.penalty_range
        settings |= {name: None for name, values in _DEFAULTS.items() if settings[name] in values}
        if self.top_k == -1:
            settings["top_k"] = 0
        if not self.xtc_probability:
            settings["xtc_threshold"] = None
        schema = self.response_format.definition
        if schema is not None and not (schema == _ANY_OBJECT and self.json_schema):
            settings["json_schema"] = schema
        for name in "dry_sequence_breakers", "allowed_token_ids", "stop_token_ids":
            settings[name] = self._listed(name)
        banned = dict.fromkeys(self._listed("banned_tokens"), -math.inf)
        settings["logit_bias"] = (self.logit_bias or {}) | banned or None
        if names := sampler_names(self.samplers):
            if "infill" in names and not self.HAS_INFILL_SAMPLER:
                raise unsupported("samplers with infill", "use /infill")
            settings = in_sampler_order(settings, names)
        return Sampling(**settings, logprobs=logprobs)

    def _listed(self, name: str) -> Any:
        """TabbyAPI also takes these lists as text, with or without their brackets."""
        if not isinstance(text := getattr(self, name), str):
            return text
        try:
            items = json.loads(text if text.startswith("[") else f"[{text}]")
            if all(isinstance(item, int | str) for item in items):
                return items
        except (ValueError, RecursionError):
            pass
        raise ApiError(400, f"{name} cannot be read; send a list", param=name)
