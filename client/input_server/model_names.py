"""Resolves a request's `model` to the served model or one of its adapters."""

import reprlib
from collections.abc import Sequence

from engine_wire.errors import InvalidRequestError, UnknownModelError
from engine_wire.options.config import EngineConfig

from ..http.apis.aliases import Fields
from ..server.config import ServerConfig


class ModelNames:
    def __init__(self, engine: EngineConfig, server: ServerConfig) -> None:
        self._names = server.model_names(engine)

    def resolve(self, fields: Fields, adapters: Sequence[str]) -> None:
        """Turn `model` into `adapter`, if it names one."""
        name = fields.values.get("model")
        if not name or not isinstance(name, str) or name in self._names:
            return
        if name not in adapters:
            names = " or ".join(map(repr, self._names)) + (" or an adapter that /v1/models lists" if adapters else "")
            raise UnknownModelError(f"There is no model {reprlib.repr(name)}: use {names}.", "model")
        if fields.values.setdefault("adapter", name) != name:
            raise InvalidRequestError("model and adapter name different adapters", "adapter")
        fields.sent_as["adapter"] = "model"
