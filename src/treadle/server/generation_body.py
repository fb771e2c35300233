"""The fields that all generating requests share."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import Field

from treadle.engine.sampling.params import Sampling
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
