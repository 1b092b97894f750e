"""Access-control middleware: checks a request's Host header, Origin header and API key."""

import fnmatch
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .addresses import host_name, is_loopback, parse_ip
from .errors import respond_to_error

_OPEN_PATHS = frozenset(["/", "/health", "/live", "/metrics", "/version"])
_MAX_QUOTED_CHARS = 300
_EMBEDDED = "Another site's page cannot embed this address. It can call it with CORS, if it is in --allowed-origins."


class _Check(ABC):
    def __init__(self, app: ASGIApp, allowed: Collection[str]) -> None:
        self._app = app
        self._allowed = allowed

    @abstractmethod
    def check(self, scope: Scope, headers: Headers) -> HTTPException | None:
        """Return the error to respond with, or None to pass the request on."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.check(scope, Headers(scope=scope))
        respond = await respond_to_error(Request(scope), error) if error else self._app
        await respond(scope, receive, send)


class HostCheck(_Check):
    """Stops DNS rebinding, in which a web page points its own name at this server and so passes as same-origin."""

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str]) -> None:
        super().__init__(app, [name for host in allowed_hosts if (name := host_name(host))])

    def check(self, scope: Scope, headers: Headers) -> HTTPException | None:
        if "host" not in headers:  # HTTP/1.0, which no browser speaks
            return None
        name = host_name(headers["host"])
        is_own = is_loopback(name) or parse_ip(name) == parse_ip(scope["server"][0])
        if is_own or any(fnmatch.fnmatchcase(name, pattern) for pattern in self._allowed):
            return None
        return _not_allowed("Host", headers["host"], "add its name to --allowed-hosts")


class OriginCheck(_Check):
    """Rejects cross-site requests. CORS only hides the response: a plain POST would still run."""

    def check(self, scope: Scope, headers: Headers) -> HTTPException | None:
        origin = headers.get("origin")
        if "*" in self._allowed:
            return None
        if origin is None:
            return HTTPException(403, _EMBEDDED) if _is_embedded_elsewhere(headers) else None
        if origin in self._allowed or _is_same_origin(origin, headers):
            return None
        return _not_allowed("Origin", origin, "add it to --allowed-origins")


class KeyCheck(_Check):
    """Requires one of the keys, and stores it in `scope["auth"]`. A route is guarded unless it is listed as open."""

    def check(self, scope: Scope, headers: Headers) -> HTTPException | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send x-api-key, and may send a bearer token beside it.
        tokens = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        sent = [each.encode("latin-1") for each in tokens if each]
        if matches := [key for each in sent for key in self._allowed if secrets.compare_digest(each, key.encode())]:
            scope["auth"] = matches[0]
        elif scope["path"] not in _OPEN_PATHS:
            message = "The API key is missing or wrong. Send the server's --api-key as a bearer token, or in x-api-key."
            return HTTPException(401, message, {"www-authenticate": "Bearer"})
        return None


def _not_allowed(header: str, value: str, hint: str) -> HTTPException:
    return HTTPException(403, f"The {header} {value[:_MAX_QUOTED_CHARS]!r} is not allowed. To serve it, {hint}.")


def _is_embedded_elsewhere(headers: Headers) -> bool:
    """Detect a cross-site GET by an image, script or frame, which has no Origin. A followed link is allowed."""
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_foreign and headers.get("sec-fetch-dest") != "document"


def _is_same_origin(origin: str, headers: Headers) -> bool:
    """Trust Sec-Fetch-Site if present: no page can set it, and it survives a proxy that rewrites Host.

    Browsers send it only to HTTPS and to loopback. Without it, Origin must name the Host. Either scheme will do, since
    a proxy may have terminated TLS.
    """
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin" and origin != "null"
    host = headers.get("host", "").lower()
    return origin.lower() in (f"http://{host.removesuffix(':80')}", f"https://{host.removesuffix(':443')}")
