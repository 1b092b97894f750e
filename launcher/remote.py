"""The flags of commands that query a running server, and the query."""

import http.client
import os
import ssl
import urllib.parse
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from client.http.addresses import is_loopback
from client.server.api_keys import API_KEY_VARIABLE, VLLM_KEY_VARIABLE, find_api_keys
from client.server.config import ServerConfig
from engine_wire.errors import LockstepError
from engine_wire.options.fields import about
from launcher.http_client import HttpClient

Result = TypeVar("Result")

_TIMEOUT_S = 10


class Remote(Struct, frozen=True, kw_only=True):
    host: Annotated[str | None, about(f"The server's address. By default {ServerConfig().host}.")] = None
    port: Annotated[
        Annotated[int, Meta(ge=1, le=65_535)] | None, about(f"The server's port. By default {ServerConfig().port}.")
    ] = None
    api_key: Annotated[
        str | None,
        about(f"One of the server's API keys. By default ${API_KEY_VARIABLE}, or else ${VLLM_KEY_VARIABLE}."),
    ] = None
    ssl_ca_certs: Annotated[
        str | None,
        about(
            "Insist on TLS, and trust this PEM file. By default TLS is detected, and the system's authorities count."
        ),
    ] = None

    def get(self, path: str, result_type: type[Result]) -> Result:
        host, port = self.host or ServerConfig().host, self.port or ServerConfig().port
        place = f"{host} port {port}"
        keys = find_api_keys([self.api_key] if self.api_key else None)
        try:
            name = urllib.parse.quote(host, safe=":")  # so that no character of it ends the URL's host
            address = f"[{name}]:{port}" if ":" in host else f"{name}:{port}"
            tls = self._tls_context(host) if self.ssl_ca_certs or _wants_tls(address) else None
            url = f"{'https' if tls else 'http'}://{address}"
            status, body = HttpClient(url, _TIMEOUT_S, keys[0] if keys else None, tls).fetch(path)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise LockstepError(
                    f"The certificate at {place} is not trusted ({cause.verify_message}). Give a --host that it names, "
                    "and it or its authority with --ssl-ca-certs."
                ) from None
            raise LockstepError(f"No server answers at {place} ({cause}). Check --host and --port.") from None
        try:
            if status == 200:
                return msgspec.json.decode(body, type=result_type)
            message = msgspec.json.decode(body, type=dict[str, dict[str, Any]])["error"]["message"]
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
            raise LockstepError(f"What answers at {place} is not a Lockstep server.") from None
        if status == 401:
            message = f"The API key is missing or wrong. Give it with --api-key or {API_KEY_VARIABLE}."
        raise LockstepError(message)

    def _tls_context(self, host: str) -> ssl.SSLContext:
        """No network lies between the ends of a loopback connection, and certificates seldom name that address."""
        try:
            context = ssl.create_default_context(cafile=self.ssl_ca_certs and os.path.expanduser(self.ssl_ca_certs))
        except OSError as error:
            raise LockstepError(f"Cannot read --ssl-ca-certs {self.ssl_ca_certs}: {error}") from None
        if is_loopback(host) and not self.ssl_ca_certs:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _wants_tls(address: str) -> bool:
    """Ask in plain text, and so without the key. A TLS port refuses that with a 400."""
    return HttpClient(f"http://{address}", _TIMEOUT_S).fetch("/live", method="HEAD")[0] == 400
