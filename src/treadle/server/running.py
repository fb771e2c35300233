"""Listening on an address, and serving until a signal comes."""

import signal
import socket
import sys

import uvicorn

from treadle.errors import TreadleError
from treadle.server.app import create_app
from treadle.server.guard import Guard, is_loopback
from treadle.server.service import Service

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


def serve(service: Service, listener: socket.socket, api_key: str | None) -> None:
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        Guard(create_app(service), service.metrics, api_key, is_local=is_loopback(host)),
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
    # Once it has drained, uvicorn raises the signal again, which would otherwise kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Serving {service.names[0]} at {url}", file=sys.stderr, flush=True)
    server.run([listener])
