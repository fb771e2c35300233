"""Reading a request's body into fields that are strictly checked."""

import asyncio
import string
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from treadle.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_BYTES_WITH_IMAGES = 64 << 20
MAX_SCHEMA_DEPTH = 32

_BASE64 = f"{string.ascii_letters}{string.digits}+/".encode()

_T = TypeVar("_T")
# Describing each of a million bad items would stall the server.
Items = Annotated[list[_T], Field(fail_fast=True)]


class Body(BaseModel):
    """A JSON object. Unknown fields are ignored, as clients send those of every server."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    max_bytes: ClassVar[int] = MAX_BODY_BYTES  # as the whole body of a request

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
    """Images may make a body large, but not its structure, which is what takes time to check."""
    content, structure = bytearray(), 0
    _check_size(int(request.headers.get("content-length", 0)), kind.max_bytes)
    async for chunk in request.stream():
        content += chunk
        structure += len(chunk.translate(None, _BASE64))
        _check_size(len(content), kind.max_bytes)
        _check_size(structure, MAX_BODY_BYTES, " besides images")
    return await asyncio.to_thread(kind.model_validate_json, content.removeprefix(BOM_UTF8))


def _check_size(size: int, limit: int, of_what: str = "") -> None:
    if size > limit:
        raise ApiError(413, f"the body is too large; send at most {limit} bytes{of_what}")


def also(*names: str, default: Any = None) -> Any:
    """A field that has several names."""
    return Field(default, validation_alias=AliasChoices(*names))


def by_type(kinds: Mapping[str, type[Body]], usual: str | None = None) -> PlainValidator:
    """A validator that reads an object as its `type` says, and refuses other types by name."""

    def validate(data: Any) -> Body:
        if not isinstance(data, dict):
            raise ValueError("this is no object; send one with a type")
        kind = data.get("type") or usual
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"the type {kind!r:.60} is not supported; use {', '.join(kinds)}")
        return kinds[kind].model_validate(data)

    return PlainValidator(validate)


def refused(remedy: str) -> AfterValidator:
    """A validator for a field that cannot be obeyed, unless it is empty or false."""

    def validate(value: Any) -> None:
        if value:
            raise ValueError(f"this is not supported; {remedy}")

    return AfterValidator(validate)


def _shallow(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for each in members for item in each if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"the schema is too deep; nest it at most {MAX_SCHEMA_DEPTH} levels")
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(_shallow)]
