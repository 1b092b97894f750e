"""Calling a server on this host, and waiting for it with a deadline."""

import contextlib
import functools
import itertools
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from client.inputs.canaries import CANARY_TEXTS
from engine_wire.errors import LockstepError

Value = TypeVar("Value")

_POLL_S = 0.01
_WORDS = "A band of carters came by a cabin above the harbour, and each of them told a story about the back roads home."


class NoAnswerError(LockstepError):
    """The server has ended, or is stuck."""


class Endpoint:
    def __init__(self, url: str, timeout_s: float, api_key: str | None = None) -> None:
        self.url = url
        self.timeout_s = timeout_s
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def open(self, path: str, body: dict[str, Any] | bytes | None = None, method: str | None = None) -> Any:
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, self._headers, method=method)
        return self._opener.open(request, timeout=self.timeout_s)

    def json(self, path: str, body: dict[str, Any] | None = None, method: str | None = None) -> Any:
        with self.open(path, body, method) as reply:
            return json.load(reply)

    def is_healthy(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.json("/health"))
        return False

    @functools.cached_property
    def common_tokens(self) -> list[int]:
        """Ids that a prompt may hold, whatever the model."""
        return sorted(set(self.json("/tokenize", {"prompt": _WORDS, "add_special_tokens": False})["tokens"]))

    def unused_token(self, chats: Iterable[list[dict[str, Any]]] = ()) -> int:
        """An id for a poison request. A fault on one that the controls hold would be the server's own."""
        used, text = set(self.common_tokens), "".join(CANARY_TEXTS)
        samples = ([{"role": "user", "content": text}], *chats)
        bodies: list[dict[str, Any]] = [{"prompt": text}, *({"messages": each} for each in samples)]
        for body in bodies:
            with contextlib.suppress(urllib.error.HTTPError):  # the model may have no chat template
                used.update(self.json("/tokenize", body)["tokens"])
        return next(each for each in itertools.count(1) if each not in used)

    def wait_for(self, condition: Callable[[], Value], what: str, every_s: float = _POLL_S) -> Value:
        deadline = time.monotonic() + self.timeout_s
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise NoAnswerError(f"Waited {self.timeout_s:g} s for {what}. If it is only slow, raise --timeout.")
            time.sleep(every_s)
        return value
