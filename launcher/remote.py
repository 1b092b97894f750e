"""Asking a running server."""

import http.client
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from client.http.config import ServerConfig
from engine_wire.errors import LockstepError
from engine_wire.fields import about

Answer = TypeVar("Answer")

_TIMEOUT_S = 10


class Remote(Struct, frozen=True, kw_only=True):
    host: Annotated[str | None, about(f"The server's address. By default {ServerConfig().host}.")] = None
    port: Annotated[
        Annotated[int, Meta(ge=1, le=65_535)] | None, about(f"The server's port. By default {ServerConfig().port}.")
    ] = None
    api_key: Annotated[str | None, about("The server's --api-key.")] = None

    @property
    def address(self) -> tuple[str, int]:
        return self.host or ServerConfig().host, self.port or ServerConfig().port

    def get(self, path: str, answer: type[Answer]) -> Answer:
        host, port = self.address
        if self.api_key and not self.api_key.isprintable():
            raise LockstepError("--api-key holds a line break or another control character.")
        headers = {"Authorization": f"Bearer {self.api_key}".encode()} if self.api_key else {}
        try:
            connection = http.client.HTTPConnection(host, port, _TIMEOUT_S)
            try:
                connection.request("GET", path, headers=headers)
                reply = connection.getresponse()
                body = reply.read()
            finally:
                connection.close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise LockstepError(
                f"No server answers at {host} port {port} ({error}). Check --host and --port."
            ) from None
        try:
            if reply.status == 200:
                return msgspec.json.decode(body, type=answer)
            message = msgspec.json.decode(body, type=dict[str, dict[str, Any]])["error"]["message"]
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
            raise LockstepError(f"What answers at {host} port {port} is not a Lockstep server.") from None
        raise LockstepError(f"{message} Give it with --api-key." if reply.status == 401 else message)
