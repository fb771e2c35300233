"""The endpoints /v1/embeddings, as OpenAI has it, and /v1/rerank, as llama.cpp and vLLM do."""

from base64 import b64encode
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import Response
from pydantic import Field, PlainValidator, TypeAdapter
from pydantic_core import to_json

from treadle.embedder import Embedder
from treadle.server.bodies.base import Body, Items, also, read_body, refused
from treadle.server.responding import unless_gone
from treadle.server.service import Service
from treadle.server.work import Json, new_id

MAX_TEXTS = 2048  # in a request, as OpenAI has it


_INPUTS: dict[type, TypeAdapter[Any]] = {  # by the type of the first item
    str: TypeAdapter(Items[str]),
    int: TypeAdapter(Items[int]),
    list: TypeAdapter(Items[Items[int]]),
}


def _input(given: Any) -> list[Any]:
    """The texts, each a string or token ids. Unlike a union, this blames the item at fault."""
    items = given if isinstance(given, list) else [given]
    kind = type(items[0]) if items else str
    if kind not in _INPUTS or not isinstance(given, str | list):
        raise ValueError("this is no text; send a string, a list of strings, or token ids")
    items = _INPUTS[kind].validate_python(items, strict=True)
    texts = [items] if kind is int else items
    if not 0 < len(texts) <= MAX_TEXTS:
        raise ValueError(f"there are {len(texts)} texts; send from 1 to {MAX_TEXTS}")
    return texts


class _PoolingBody(Body):
    model: str | None = None
    prompt: str | None = also("prompt", "instruction")
    prompt_name: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to say so

    @property
    def truncates(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


class _EmbeddingsBody(_PoolingBody):
    input: Annotated[list[Any], PlainValidator(_input)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None


class _Document(Body):
    text: str


class _RerankBody(_PoolingBody):
    query: str
    documents: Items[str | _Document] = Field(max_length=MAX_TEXTS)
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = False
    rank_fields: Annotated[Any, refused("send each document as one text")] = None


def add_embeddings(app: FastAPI, service: Service) -> None:
    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, _EmbeddingsBody)
        work = service.pooling(body.model, "embed", partial(_embed, body))
        return await unless_gone(request, work)

    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    @app.post("/rerank")
    async def rerank(request: Request) -> Response:
        body = await read_body(request, _RerankBody)
        work = service.pooling(body.model, "rerank", partial(_rerank, body))
        return await unless_gone(request, work)


def _embed(body: _EmbeddingsBody, embedder: Embedder, model: str) -> tuple[Response, int]:
    vectors, tokens = embedder.embed(
        body.input, body.prompt, body.prompt_name, body.dimensions, body.normalize, body.truncates
    )
    is_base64 = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": b64encode(row.astype("<f4")).decode() if is_base64 else row.tolist(),
        }
        for index, row in enumerate(vectors)
    ]
    return _response({"object": "list", "data": data}, model, tokens)


def _rerank(body: _RerankBody, embedder: Embedder, model: str) -> tuple[Response, int]:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    scores, tokens = embedder.rerank(
        body.query, texts, body.prompt, body.prompt_name, body.truncates
    )
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-scores, stable=True)[: body.top_n or None].tolist()
    ]
    return _response({"id": new_id("rerank-"), "object": "list", "results": results}, model, tokens)


def _response(content: Json, model: str, tokens: int) -> tuple[Response, int]:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    encoded = to_json(content | {"model": model, "usage": usage})  # json is slow with floats
    return Response(encoded, media_type="application/json"), tokens
