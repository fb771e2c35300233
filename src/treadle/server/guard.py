"""Who may use the server, and what a browser may do with its answers."""

import re
import secrets
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.errors import ApiError
from treadle.server.metrics import Metrics

_OPEN_PATHS = re.compile(r"/|/health|/page/.*")  # the page has to load before it can ask for a key
_HOST = re.compile(r"(?:\[(?P<v6>[\da-f:]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_BROWSER_RULES = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """Middleware that checks the API key, and refuses foreign web pages."""

    def __init__(self, app: ASGIApp, metrics: Metrics, api_key: str | None, is_local: bool) -> None:
        self._app, self._metrics, self._api_key, self._is_local = app, metrics, api_key, is_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_rules(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_BROWSER_RULES)
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        app = self._metrics.counted(refusal).response(scope) if refusal else self._app
        await app(scope, receive, send_with_rules)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if self._is_local:
            # A web page can make its own name resolve to loopback, but cannot change these.
            host = headers.get("host", "").lower()
            match = _HOST.fullmatch(host)
            if not match or not is_loopback(match["v6"] or match["name"]):
                return ApiError(403, "the Host header is foreign; use localhost or 127.0.0.1")
            if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
                return ApiError(403, "the Origin header is foreign; use the server's own page")
        if self._api_key and not _OPEN_PATHS.fullmatch(path):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode(), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                return ApiError(
                    401,
                    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )
        return None
