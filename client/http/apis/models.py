"""/v1/models, /version, and vLLM's endpoints that load and unload LoRA adapters."""

import reprlib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from engine_wire.errors import InvalidRequestError, UnknownModelError
from engine_wire.options.fields import convert

from ...server.messages import LoadAdapter, Read, UnloadAdapter
from ...version import version
from ..bodies import read_command
from ..errors import json_response
from ..shared_reads import SharedReads
from ..supervisor_link import SupervisorLink


class _Unload(Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


async def show_version(_request: Request) -> Response:
    return json_response({"version": version()})


class Models:
    def __init__(
        self, link: SupervisorLink, reads: SharedReads, base_names: Collection[str], *, may_change: bool
    ) -> None:
        self._link = link
        self._reads = reads
        self._base_names = base_names
        self._may_change = may_change

    async def listing(self, _request: Request) -> Response:
        return Response(await self._reads.read(Read("models")), media_type="application/json")

    async def retrieve(self, request: Request) -> Response:
        """The path has lost its doubled and trailing slashes, which the id of a folder may have."""
        wanted, listed = request.path_params["id"], msgspec.json.decode(await self._reads.read(Read("models")))["data"]
        matches = [model for model in listed if list(filter(None, model["id"].split("/"))) == wanted.split("/")]
        if not matches:
            raise UnknownModelError(f"There is no model {reprlib.repr(wanted)}. /v1/models lists them.", "model")
        return json_response(min(matches, key=lambda model: model["id"] != wanted))

    async def load(self, request: Request) -> Response:
        body = convert(await self._read(request), _Load)
        if body.lora_name in self._base_names:
            raise InvalidRequestError("lora_name is the model's own name", "lora_name")
        await self._link.ask(LoadAdapter(body.lora_name, body.lora_path, body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, request: Request) -> Response:
        body = convert(await self._read(request), _Unload)
        await self._link.ask(UnloadAdapter(body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def _read(self, request: Request) -> dict[str, Any]:
        if not self._may_change:
            raise HTTPException(404, "Adapters are fixed at the start. This takes --allow-runtime-lora-updating.")
        return await read_command(request)
