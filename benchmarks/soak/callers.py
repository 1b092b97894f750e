"""The soak's callers, which finish, stall, hang up or send invalid requests. Valid responses must never change."""

import contextlib
import http.client
import json
import random
import socket
import threading
import time
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.servers import Server
from benchmarks.soak import workload
from benchmarks.soak.workload import Request

_NUM_CALLERS = 10
_BEHAVIOURS = {"finished": 70, "stalled": 6, "hung up": 12, "refused": 12}


class Callers:
    def __init__(self, server: Server, requests: list[Request], misses: list[str]) -> None:
        """Record the expected responses, with no faults."""
        self.counts: Counter[str] = Counter()
        self._server = server
        self._requests = requests
        self._misses = misses
        self._expected = self._ask_all()
        if failures := [output for output in self._expected if "error" in output]:
            raise SystemExit(f"A request failed with no fault injected: {failures[0]}")

    def ask_again(self) -> None:
        if self._ask_all() != self._expected:
            self._misses.append("After the faults, some response differs from the one before them.")

    @contextlib.contextmanager
    def calling(self, seed: int) -> Iterator[None]:
        is_over = threading.Event()
        with ThreadPoolExecutor(_NUM_CALLERS) as pool:
            calls = [pool.submit(self._call, random.Random(f"{seed} {n}"), is_over) for n in range(_NUM_CALLERS)]
            try:
                yield
            finally:
                is_over.set()
        self.counts = sum((each.result() for each in calls), Counter())

    def _ask_all(self) -> list[dict[Any, Any]]:
        with ThreadPoolExecutor(_NUM_CALLERS) as pool:
            return list(pool.map(self._ask, self._requests))

    def _call(self, rng: random.Random, is_over: threading.Event) -> Counter[str]:
        counts: Counter[str] = Counter()
        while not is_over.is_set():
            [behaviour] = rng.choices(list(_BEHAVIOURS), list(_BEHAVIOURS.values()))
            number = rng.randrange(len(self._requests))
            counts[behaviour] += 1
            if behaviour == "hung up":
                with contextlib.closing(self._send(self._requests[number])):
                    time.sleep(rng.expovariate(1))
            elif behaviour == "refused":
                request = workload.invalid(rng)
                if (output := self._ask(request)).get("status") not in (400, 404):
                    self._misses.append(f"{request.body} was not rejected as invalid: {output}")
            else:
                output = self._ask(self._requests[number], rng.uniform(1, 8) * (behaviour == "stalled"))
                if output != self._expected[number]:
                    self._misses.append(f"Request {number} {output.get('error', 'got a different response')}")
        return counts

    def _send(self, request: Request) -> http.client.HTTPConnection:
        tenant = (f"127.0.0.{1 + threading.get_native_id() % 2}", 0)  # the same responses, from two prefix caches
        connection = http.client.HTTPConnection(
            urllib.parse.urlsplit(self._server.url).netloc, timeout=self._server.timeout_s, source_address=tenant
        )
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)  # so that a stall fills it
        connection.request("POST", request.path, json.dumps(request.body))
        return connection

    def _ask(self, request: Request, stall_s: float = 0) -> dict[Any, Any]:
        try:
            with contextlib.closing(self._send(request)) as connection:
                time.sleep(stall_s)
                response = connection.getresponse()
                text = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return {"error": repr(error)}
        if response.status != 200:
            return {"error": text, "status": response.status}
        events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        return _joined(list(map(json.loads, events if request.body.get("stream") else [text])))


def _joined(events: list[dict[str, Any]]) -> dict[Any, Any]:
    """Merge a response's events by choice and field, so that chunking does not matter."""
    whole: dict[Any, Any] = defaultdict(list)
    for event in events:
        if "error" in event:
            return event
        for choice in event["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            fields = {name: choice.get(name) for name in ("text", "finish_reason", "prompt_logprobs")}
            for name, value in (fields | (choice.get("logprobs") or {}) | {"said": message.get("content")}).items():
                whole[choice["index"], name] += value or []
    return dict(whole)
