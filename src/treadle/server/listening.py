"""Listening on an address, and serving there until a signal comes."""

import asyncio
import signal
import socket
import sys
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.app import create_app
from treadle.server.guard import Access, Guard, is_loopback
from treadle.server.log import RequestLog
from treadle.server.responding import running
from treadle.server.service import Service

MAX_STALL_SECONDS = 60
_DRAIN_SECONDS = 60
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed under one


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4 if the name has both
        if not api_key and not is_loopback(str(address[0])):
            raise TreadleError(f"other machines could reach {host}; set --api-key")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise TreadleError(
            f"cannot listen on {host!r}, port {port} ({error}); change --host or --port"
        ) from error
    # asyncio sends small writes at once only on a socket that names its protocol.
    return socket.socket(family, kind, protocol, listener.detach())


def serve(service: Service, listener: socket.socket, access: Access) -> None:
    host, port = listener.getsockname()[:2]
    names = [model.name for model in service.pool.models]
    app: ASGIApp = Guard(create_app(service), access, is_loopback(host), service.failed)
    config = uvicorn.Config(
        RequestLog(_StallLimit(app) if len(names) > 1 else app),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)

    async def run() -> None:
        with running(service.pool.manage()):
            await server.serve([listener])

    # Once it has drained, uvicorn raises the signal again, which would otherwise kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Serving {', '.join(names)} at {url}", file=sys.stderr, flush=True)
    asyncio.run(run())


class _StallLimit:
    """Middleware that drops a client that has stopped reading.

    Its paused generation would keep its model loaded, and others waiting, for ever.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline, now = asyncio.timeout(None), asyncio.get_running_loop().time

        def expire_at(time: float | None) -> None:
            if not deadline.expired():
                deadline.reschedule(time)

        async def send_in_time(message: Message) -> None:
            expire_at(now() + MAX_STALL_SECONDS)
            await send(message)
            expire_at(None)

        with suppress(TimeoutError):
            async with deadline:
                await self._app(scope, receive, send_in_time)
