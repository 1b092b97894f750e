"""Asking a running server."""

import http.client
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from client.http.api_keys import API_KEY_VARIABLE, VLLM_KEY_VARIABLE, find_api_keys
from client.http.config import ServerConfig
from engine_wire.errors import LockstepError
from engine_wire.options.fields import about

Answer = TypeVar("Answer")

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

    @property
    def address(self) -> tuple[str, int]:
        return self.host or ServerConfig().host, self.port or ServerConfig().port

    def get(self, path: str, answer: type[Answer]) -> Answer:
        host, port = self.address
        keys = find_api_keys([self.api_key] if self.api_key else None)
        headers = {"Authorization": f"Bearer {keys[0]}".encode()} if keys else {}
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
        if reply.status == 401:
            message = f"The API key is missing or wrong. Give it with --api-key or {API_KEY_VARIABLE}."
        raise LockstepError(message)
