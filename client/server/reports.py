"""The bodies of the operator's endpoints and of /v1/models. They cover the whole server, whichever process asks."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from engine_wire.messages.status import Status

from ..supervisor.supervisor import Supervisor
from .messages import Read
from .metrics import Metrics


class Reports:
    def __init__(self, supervisor: Supervisor, model_names: Sequence[str], snapshot: Callable[[], Status]) -> None:
        """`snapshot` returns the supervisor's status, with the server's own children in it."""
        self._supervisor = supervisor
        self._model_names = model_names
        self._snapshot = snapshot
        self._metrics = Metrics(supervisor, model_names[0])
        self._created = int(time.time())

    def body(self, read: Read) -> bytes:
        return self._metrics.render() if read.topic == "metrics" else msgspec.json.encode(self._content(read))

    def _content(self, read: Read) -> object:
        supervisor = self._supervisor
        match read.topic:
            case "status":
                return supervisor.status(self._snapshot())
            case "history":
                return supervisor.telemetry.history.after(read.after)
            case "incidents":
                return [incident.brief() for incident in supervisor.incident_store.all()]
            case "incident":
                return supervisor.incident_store.find(read.incident_id)
            case _:
                return {"object": "list", "data": self._models()}

    def _models(self) -> list[dict[str, Any]]:
        supervisor, base_name = self._supervisor, self._model_names[0]
        max_model_len = supervisor.capacity.max_model_len if supervisor.capacity else None

        def entry(name: str, root: str, parent: str | None, created: int) -> dict[str, Any]:
            common = {"object": "model", "owned_by": "lockstep", "max_model_len": max_model_len}
            return {"id": name, "created": created, "root": root, "parent": parent} | common

        adapters = [
            entry(name, each.path, base_name, each.created) for name, each in supervisor.adapters.by_name.items()
        ]
        return [entry(name, supervisor.config.model, None, self._created) for name in self._model_names] + adapters
