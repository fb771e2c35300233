"""Who may use the server, and what a browser may do with its answers."""

import re
import secrets
from collections.abc import Callable, Sequence
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.errors import ApiError

_OPEN_PATHS = re.compile(r"/|/health|/page/.*")  # the page has to load before it can ask for a key
_HOST = re.compile(r"(?:\[(?P<v6>[\da-f:]+)\]|(?P<name>[\w.*-]+))(?::\d+)?")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z\d+.-]*://[\w.*:\[\]-]+")
_IPV4 = re.compile(r"\d+\.[\d.*]+(:.*)?")
_USUAL_PORTS = re.compile(r"(http://.*):80|(https://.*):443")
_BROWSER_RULES = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    """The API key, and the origins and hosts that are allowed besides the server's own."""

    def __init__(
        self, api_key: str | None, origins: Sequence[str] = (), hosts: Sequence[str] = ()
    ) -> None:
        if api_key is not None and not re.fullmatch("[!-~]+", api_key):
            raise TreadleError(
                "the API key is empty or does not fit a header; use ASCII, no spaces"
            )
        self.api_key = api_key
        self.origins = _any_of([_checked_origin(each) for each in origins])
        self._hosts = _any_of([_checked_host(each) for each in hosts])

    def foreign(self, headers: Headers) -> ApiError | None:
        """The refusal of a foreign web page, even one whose name resolves to loopback."""
        host = headers.get("host", "").lower()
        name = _name_in(host)
        is_listed = bool(name and self._hosts and self._hosts.fullmatch(name))
        if not is_listed and not is_loopback(name):
            remedy = "use localhost or 127.0.0.1, or start the server with --allow-host"
            return ApiError(403, f"the Host header is foreign; {remedy}")
        own = [f"http://{host}", f"https://{host}"] if is_listed else [f"http://{host}"]
        origin = headers.get("origin", own[0]).lower()
        if origin not in own and not (self.origins and self.origins.fullmatch(origin)):
            remedy = "use the server's own page, or start it with --allow-origin"
            return ApiError(403, f"the Origin header is foreign; {remedy}")
        return None

    def keyless(self, path: str, headers: Headers) -> ApiError | None:
        """The refusal of a request that has the key in neither OpenAI's header nor Anthropic's."""
        if not self.api_key or _OPEN_PATHS.fullmatch(path):
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if any(secrets.compare_digest(key.strip().encode(), self.api_key.encode()) for key in keys):
            return None
        return ApiError(
            401,
            "the API key is missing or wrong; send 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


class Guard:
    """Middleware that refuses foreign web pages, then answers CORS, and then checks the key.

    So a preflight needs no key, and a page that is allowed can read why its key was refused.
    """

    def __init__(
        self, app: ASGIApp, access: Access, is_local: bool, failed: Callable[[ApiError], ApiError]
    ) -> None:
        self._app, self._access, self._is_local, self._failed = app, access, is_local, failed
        self._inner: ASGIApp = self._check_key
        if access.origins:
            self._inner = CORSMiddleware(
                self._check_key,
                allow_origin_regex=access.origins.pattern,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],  # each SDK sends some of its own
                allow_private_network=True,
                expose_headers=["Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_rules(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_BROWSER_RULES)
            await send(message)

        refusal = self._access.foreign(Headers(scope=scope)) if self._is_local else None
        app = self._failed(refusal).response(scope) if refusal else self._inner
        await app(scope, receive, send_with_rules)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._access.keyless(scope["path"], Headers(scope=scope))
        app = self._failed(refusal).response(scope) if refusal else self._app
        await app(scope, receive, send)


def _name_in(host: str) -> str:
    """A Host header less its port, or "" if it is malformed."""
    match = _HOST.fullmatch(host)
    return match["v6"] or match["name"] if match else ""


def _checked_host(given: str) -> str:
    if not (name := _name_in(given.lower()) or _name_in(f"[{given.lower()}]")):
        raise TreadleError(f"--allow-host is {given!r}; use a name such as host.docker.internal")
    return name


def _checked_origin(given: str) -> str:
    """An origin as browsers spell it."""
    if not _ORIGIN.fullmatch(origin := given.lower().removesuffix("/")):
        raise TreadleError(
            f"--allow-origin is {given!r}; use a scheme and a host, as in http://localhost:3000"
        )
    usual = _USUAL_PORTS.fullmatch(origin)
    return usual[1] or usual[2] if usual else origin


def _any_of(patterns: Sequence[str]) -> re.Pattern[str] | None:
    return re.compile("(?i)" + "|".join(map(_expression, patterns))) if patterns else None


def _expression(pattern: str) -> str:
    """A pattern as a regular expression. `10.0.0.*` must not match a name that anyone can buy."""
    scheme, separator, host = pattern.rpartition("://")
    if host == "*":
        return re.escape(scheme + separator) + ".+"
    label = r"\d+" if _IPV4.fullmatch(host) else r"[\w-]*"
    subdomains = r"([\w-]+\.)*" if host.startswith("*.") else ""
    rest = re.escape(host).replace(r":\*", r"(:\d+)?").replace(r"\*", label)
    return re.escape(scheme + separator) + subdomains + rest
