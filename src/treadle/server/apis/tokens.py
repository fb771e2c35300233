"""The endpoints /tokenize and /detokenize."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from treadle.llm import LLM
from treadle.server.apis.replies import chat_of
from treadle.server.bodies.base import Body, Items, also, read_body
from treadle.server.bodies.chat import MAX_MESSAGES, Conversation, Message
from treadle.server.errors import ApiError
from treadle.server.responding import unless_gone
from treadle.server.service import Service
from treadle.text.placeholders import vocabulary_ids


class _TokenizeBody(Conversation):
    model: str | None = None
    messages: Items[Message] = Field([], max_length=MAX_MESSAGES)
    prompt: str | None = also("prompt", "text", "content")
    add_bos_token: bool = also("add_bos_token", "add_special_tokens", "add_special", default=True)


class _DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]


def add_tokens(app: FastAPI, service: Service) -> None:
    def encode(llm: LLM, body: _TokenizeBody) -> Response:
        if body.prompt is not None:
            llm.check_size(len(body.prompt))
            tokens = llm.tokenizer.encode(body.prompt, None if body.add_bos_token else False)
            if body.add_bos_token and llm.task != "generate":  # so that they can be embedded
                tokens += llm.tokenizer.framing.after
        elif body.messages:
            tokens = vocabulary_ids(chat_of(body, llm).turn.prompt)
        else:
            raise ApiError(400, "there is nothing to tokenize; send a prompt or messages")
        return JSONResponse({"tokens": tokens, "count": len(tokens)})

    def decode(llm: LLM, body: _DetokenizeBody) -> Response:
        return JSONResponse({"text": llm.tokenizer.decode(body.tokens)})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, _TokenizeBody)
        return await unless_gone(request, service.tokenizing(body, encode))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, _DetokenizeBody)
        return await unless_gone(request, service.tokenizing(body, decode))
