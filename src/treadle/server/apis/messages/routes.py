"""The routes under /v1/messages."""

import asyncio

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from treadle.llm import LLM
from treadle.server.apis.messages.body import MessagesBody, thinking_only_if_asked
from treadle.server.apis.messages.work import MessagesWork
from treadle.server.apis.replies import chat_of
from treadle.server.bodies.base import read_body
from treadle.server.bodies.chat import ChatBody
from treadle.server.responding import WorkResponse, unless_gone
from treadle.server.service import Service


def add_messages(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages")
    async def create(request: Request) -> Response:
        body = await read_body(request, MessagesBody)
        chat = await asyncio.to_thread(body.for_chat)
        work = MessagesWork(chat, *service.choose(chat.model), body.shows_thinking)
        return WorkResponse(service, work)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, MessagesBody)
        chat = await asyncio.to_thread(body.for_chat)
        return await unless_gone(request, service.tokenizing(chat, _count))


def _count(llm: LLM, chat: ChatBody) -> Response:
    prompt = chat_of(thinking_only_if_asked(chat), llm).turn.prompt
    return JSONResponse({"input_tokens": len(prompt)})
