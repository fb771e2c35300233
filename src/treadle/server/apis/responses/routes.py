"""The routes under /v1/responses."""

import asyncio

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from treadle.llm import LLM
from treadle.server.apis.replies import chat_of
from treadle.server.apis.responses.body import ResponsesBody, Translation
from treadle.server.apis.responses.store import ResponseStore
from treadle.server.apis.responses.work import ResponsesWork
from treadle.server.bodies.base import read_body
from treadle.server.bodies.chat import ChatBody
from treadle.server.errors import ApiError
from treadle.server.responding import WorkResponse, unless_gone
from treadle.server.service import Service


def add_responses(app: FastAPI, service: Service) -> None:
    store = ResponseStore()

    async def translate(request: Request) -> Translation:
        body = await read_body(request, ResponsesBody)
        return await asyncio.to_thread(body.translated, store)

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        translation = await translate(request)
        work = ResponsesWork(translation, *service.choose(translation.chat.model), store)
        return WorkResponse(service, work)

    @app.post("/v1/responses/input_tokens")
    async def count_tokens(request: Request) -> Response:
        translation = await translate(request)
        return await unless_gone(request, service.tokenizing(translation.chat, _count))

    @app.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str, stream: str = "false") -> Response:
        if stream != "false":
            raise ApiError(400, "a stored response has no stream; get it whole", param="stream")
        return Response(store.get(response_id).response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        store.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})


def _count(llm: LLM, chat: ChatBody) -> Response:
    count = len(chat_of(chat, llm).turn.prompt)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": count})
