"""The fields that all generating requests share."""

import json
import math
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from treadle.engine.sampling.params import Sampling, ValueKind
from treadle.server.bodies import Body, Items, JsonSchema, also
from treadle.server.errors import ApiError

MAX_CHOICES = 128
MAX_ALTERNATIVES = 20

TokenId = Annotated[int, Field(strict=False)]  # JSON has only strings for keys


class NamedSchema(Body):
    definition: JsonSchema = also("schema", default={"type": "object"})


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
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
    "ids": Items[int],
    "bias": Annotated[dict[TokenId, float], Field(fail_fast=True)],
    "text": str,
    "grammar": str,
    "schema": JsonSchema,
}
_TABBY_NAMES = {
    "typical_p": "typical",
    "repetition_penalty": "rep_pen",
    "stop": "stop_sequence",
    "ignore_eos": "ban_eos_token",
    "min_tokens": "min_length",
    "regex": "regex_pattern",
    "grammar": "grammar_string",
}
# Those of `Sampling`, which checks their ranges. Each endpoint has its own form of logprobs.
_SAMPLING_FIELDS: dict[str, Any] = {
    name: (_TYPES[field.metadata["kind"]] | None, also(name, _TABBY_NAMES.get(name, name)))
    for field in fields(Sampling)
    if (name := field.name) != "logprobs"
}
_SamplingBody = create_model("SamplingBody", __base__=Body, **_SAMPLING_FIELDS)


class GenerationBody(_SamplingBody):  # type: ignore[misc, valid-type]
    """The sampling parameters, and how the response is sent."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    banned_tokens: str | Items[int] = also("banned_tokens", "custom_token_bans", default="")

    def sampling(self, logprobs: int | None) -> Sampling:
        settings = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        # TabbyAPI's clients send these for a sampler that is off.
        for name in ("dry_base", "dry_allowed_length", "json_schema", "regex", "grammar"):
            settings[name] = settings[name] or None
        if self.top_k == -1:
            settings["top_k"] = 0
        if not self.xtc_probability:
            settings["xtc_threshold"] = None
        if (schema := self.response_format.definition) is not None:
            settings["json_schema"] = schema
        settings["dry_sequence_breakers"] = self._listed("dry_sequence_breakers")
        if banned := self._listed("banned_tokens"):
            settings["logit_bias"] = (self.logit_bias or {}) | dict.fromkeys(banned, -math.inf)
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
