"""Reading a request's body, and the fields that all generating requests share."""

import asyncio
import json
import math
from codecs import BOM_UTF8
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Request
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    model_validator,
)

from treadle.engine.sampling import Sampling
from treadle.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_SCHEMA_DEPTH = 32

_T = TypeVar("_T")
# Describing each of a million bad items would stall the server.
Items = Annotated[list[_T], Field(fail_fast=True)]


class Body(BaseModel):
    """Unknown fields are ignored, as clients send those of every server that they know."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # JSON does not tell 3.0 from 3.
        wholes = {k: int(v) for k, v in data.items() if type(v) is float and v.is_integer()}
        return {k: v for k, v in data.items() if v is not None} | wholes


_B = TypeVar("_B", bound=Body)


async def read_body(request: Request, kind: type[_B]) -> _B:
    content = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        content += chunk
        _check_size(len(content))
    return await asyncio.to_thread(kind.model_validate_json, content.removeprefix(BOM_UTF8))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is too large; send at most {MAX_BODY_BYTES} bytes")


def also(*names: str, default: Any = None) -> Any:
    """A field that has several names."""
    return Field(default, validation_alias=AliasChoices(*names))


def _shallow(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for each in members for item in each if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"the schema is too deep; nest it at most {MAX_SCHEMA_DEPTH} levels")
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(_shallow)]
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


class Samplers(Body):
    """The fields of `Sampling`, which checks their ranges, under TabbyAPI's names too."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = also("typical_p", "typical")
    temperature_last: bool | None = None
    repetition_penalty: float | None = also("repetition_penalty", "rep_pen")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_sequence_breakers: str | Items[str] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    logit_bias: Annotated[dict[TokenId, float], Field(fail_fast=True)] | None = None
    seed: int | None = None
    stop: str | Items[str] | None = also("stop", "stop_sequence")
    ignore_eos: bool | None = also("ignore_eos", "ban_eos_token")
    min_tokens: int | None = also("min_tokens", "min_length")
    banned_strings: str | Items[str] | None = None
    token_healing: bool | None = None
    json_schema: JsonSchema | None = None
    regex: str | None = also("regex", "regex_pattern")
    grammar: str | None = also("grammar", "grammar_string")


class GenerationBody(Samplers):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    banned_tokens: str | Items[int] = also("banned_tokens", "custom_token_bans", default="")

    def sampling(self, logprobs: int | None) -> Sampling:
        settings = {name: getattr(self, name) for name in Samplers.model_fields}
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
