"""The HTTP server's routes."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle.errors import TreadleError
from treadle.server.apis.chat import ChatWork
from treadle.server.apis.completions import CompletionBody, CompletionWork
from treadle.server.apis.embeddings import add_embeddings
from treadle.server.apis.infill import InfillBody, InfillWork
from treadle.server.apis.messages.routes import add_messages
from treadle.server.apis.responses.routes import add_responses
from treadle.server.apis.tokens import add_tokens
from treadle.server.bodies.base import read_body
from treadle.server.bodies.chat import ChatBody
from treadle.server.errors import ApiError, as_api_error
from treadle.server.log import CLIENT_LEFT
from treadle.server.responding import WorkResponse
from treadle.server.service import Service

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # its docs pages load from a CDN
    _add_generation(app, service)
    add_responses(app, service)
    add_messages(app, service)
    add_embeddings(app, service)
    add_tokens(app, service)
    _add_status(app, service)
    _add_page(app)

    async def refuse(request: Request, error: Exception) -> Response:
        return service.failed(as_api_error(error)).response(request.scope)

    for kind in (ApiError, TreadleError, ValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=CLIENT_LEFT))
    return app


def _add_generation(app: FastAPI, service: Service) -> None:
    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody)
        return WorkResponse(service, ChatWork(body, *service.choose(body.model)))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody)
        return WorkResponse(service, CompletionWork(body, *service.choose(body.model)))

    @app.post("/infill")
    async def infill(request: Request) -> Response:
        body = await read_body(request, InfillBody)
        return WorkResponse(service, InfillWork(body, *service.choose(body.model)))


def _add_status(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    @app.get("/v1/models")
    async def models() -> Response:
        names = catalog.names
        paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}  # Anthropic's
        return JSONResponse({"object": "list", "data": [*map(catalog.describe, names)], **paging})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(catalog.describe(name))

    @app.get("/health")
    async def health() -> Response:
        if not all(llm.status().is_healthy for llm in service.pool.loaded.values()):
            raise ApiError(503, "the engine's last step failed; see the server's log")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _add_page(app: FastAPI) -> None:
    """Its files are read now, so that no request leads to the disk."""
    contents = {
        file.name: file.read_bytes()
        for file in (files("treadle.server") / "page").iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }

    @app.get("/page/{name}")
    async def part(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @app.get("/")
    async def page() -> Response:
        return await part("index.html")
