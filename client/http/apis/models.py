"""/v1/models, resolving a request's `model`, and vLLM's endpoints that load and unload LoRA adapters."""

import reprlib
import time
from typing import Any

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from engine_wire.errors import InvalidRequestError, StartupError, UnknownModelError
from engine_wire.options.fields import convert

from ...background import in_thread
from ...models.hub import close_hub_session
from ...session import Session
from ..bodies import parse_body, read_body
from ..config import ServerConfig
from ..errors import json_response
from .aliases import Fields


class _Unload(Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class Models:
    def __init__(self, session: Session, config: ServerConfig) -> None:
        self.base_name = config.served_model_name or session.config.model
        self._session = session
        self._may_change = config.allow_runtime_lora_updating
        self._created = int(time.time())
        self._num_loading = 0
        if self._may_change and not session.config.enable_lora:
            raise StartupError("--allow-runtime-lora-updating needs --enable-lora.")
        if self.base_name in session.first_adapters:
            raise StartupError(f"--lora-modules names an adapter {self.base_name!r}, which is the model's own name.")

    def resolve(self, fields: Fields) -> None:
        """Turn `model` into `adapter`, if it names one."""
        name = fields.values.get("model")
        if not name or not isinstance(name, str) or name == self.base_name:
            return
        if name not in (adapters := self._session.adapters.by_name):
            names = repr(self.base_name) + (" or an adapter that /v1/models lists" if adapters else "")
            raise UnknownModelError(f"There is no model {reprlib.repr(name)}: use {names}.", "model")
        if fields.values.setdefault("adapter", name) != name:
            raise InvalidRequestError("model and adapter name different adapters", "adapter")
        fields.sent_as["adapter"] = "model"

    async def listing(self, _request: Request) -> Response:
        def entry(name: str, root: str, parent: str | None, created: int) -> dict[str, Any]:
            common = {"object": "model", "owned_by": "lockstep", "max_model_len": self._session.max_model_len}
            return {"id": name, "created": created, "root": root, "parent": parent} | common

        adapters = self._session.adapters.by_name.items()
        entries = [entry(self.base_name, self._session.config.model, None, self._created)]
        entries += [entry(name, adapter.path, self.base_name, adapter.created) for name, adapter in adapters]
        return json_response({"object": "list", "data": entries})

    async def load(self, request: Request) -> Response:
        body = convert(await self._read(request), _Load)
        if body.lora_name == self.base_name:
            raise InvalidRequestError("lora_name is the model's own name", "lora_name")
        self._num_loading += 1
        try:
            await in_thread(lambda: self._session.load_adapter(body.lora_name, body.lora_path, body.load_inplace))
        finally:
            self._num_loading -= 1
            if not self._num_loading:
                close_hub_session()
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload(self, request: Request) -> Response:
        body = convert(await self._read(request), _Unload)
        self._session.adapters.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def _read(self, request: Request) -> dict[str, Any]:
        if not self._may_change:
            raise HTTPException(404, "Adapters are fixed at the start. This takes --allow-runtime-lora-updating.")
        body = await read_body(request)
        return await in_thread(lambda: parse_body(body))
